// Sparse attention: a query's keys are those that its list names, and they are gathered into L1 one by one.
#pragma once

#include "pages.h"

namespace npo {

// As VisibleKeys, for tiles of one token. What is shared out and cut is the list's entries, but a step has only those
// that name a key, closed up and counted from 0. So the others cost no product, and no score needs a mask.
class ListedKeys {
public:
    __aicore__ inline explicit ListedKeys(const NpoAttentionArgs& args)
        : args_(args), lists_(args.lists), table_(args.keyTable) {}

    __aicore__ inline Range Of(const Queries& queries) const { return {0, queries.position < 0 ? 0 : args_.listSize}; }

    // It stops only at a key, so no step is empty unless its whole piece is.
    __aicore__ inline Range Take(const Step& step, Range& left) {
        uint32_t count = 0;
        for (; left.count > 0; left = {left.first + 1, left.count - 1}) {
            const int64_t key = lists_.At(step.tile.tokens.first, left.first);
            if (key < 0 || key > step.position) {
                continue;
            }
            if (count == args_.tiling.kvTile) {
                break;
            }
            if ASCEND_IS_AIC {
                slots_[step.buffer][count] = SlotOf(step.seq, key);
            }
            ++count;
        }
        return {0, count};
    }

    // The cache's slot for each of the step's keys. A cube core keeps them, since it may load each key five times.
    __aicore__ inline const uint32_t* Slots(const Step& step) const { return slots_[step.buffer]; }

private:
    // In a sorted list, most keys are in the page of the one before.
    __aicore__ inline uint32_t SlotOf(int32_t seq, uint32_t key) {
        if (seq != seq_ || key - pageKey_ >= static_cast<uint32_t>(args_.pageSize)) {
            const uint32_t page = key / args_.pageSize;
            seq_ = seq;
            pageKey_ = page * args_.pageSize;
            pageSlot_ = Within<int64_t>(table_.At(seq, page), 0, args_.keyBlocks - 1) * args_.pageSize;
        }
        return pageSlot_ + key - pageKey_;
    }

    const NpoAttentionArgs& args_;
    Indices lists_;
    Indices table_;
    int32_t seq_ = -1;  // of the last page that was looked up
    uint32_t pageKey_ = 0;
    uint32_t pageSlot_ = 0;
    uint32_t slots_[kMaxBuffers][kMaxKvTile];
};

// As PagedLoader, for MLA. Keys that follow each other in both the list and a page go together.
template <typename T>
class GatheringLoader {
public:
    __aicore__ inline explicit GatheringLoader(const NpoAttentionArgs& args) : source(args), args_(args) {}

    __aicore__ inline void LoadKeys(const L1Matrix<T>& dst, const Step& step, const Range& keys) const {
        for (Run run = RunAt(step, keys, 0); run.count > 0; run = RunAt(step, keys, run.done + run.count)) {
            LoadKeyRun(args_, dst, run.page, run, step.kvHeads);
        }
    }

    __aicore__ inline void LoadValues(const L1Matrix<T>& dst, const Step& step, const Range& keys,
                                      const Range& cols) const {
        for (Run run = RunAt(step, keys, 0); run.count > 0; run = RunAt(step, keys, run.done + run.count)) {
            LoadRun(dst, 0, args_.valueCache, run.page, run, 0, cols);
        }
    }

    ListedKeys source;

private:
    // Its `page` counts in the cache, so it is the block.
    __aicore__ inline Run RunAt(const Step& step, const Range& keys, uint32_t done) const {
        if (done == keys.count) {
            return {};
        }
        const uint32_t* slots = source.Slots(step) + keys.first + done;
        const uint32_t block = slots[0] / args_.pageSize;
        Run run{block, slots[0] - block * args_.pageSize, 1, done};
        const uint32_t most = Least<uint32_t>(keys.count - done, args_.pageSize - run.row);
        while (run.count < most && slots[run.count] == slots[0] + run.count) {
            ++run.count;
        }
        return run;
    }

    const NpoAttentionArgs& args_;
};

}  // namespace npo
