// Brings keys and values from a paged cache, or from unpaged rows, into L1. Only this and lists.h know where a key is.
#pragma once

#include "../common/rows.h"
#include "keys.h"
#include "l1.h"

namespace npo {

// Where a key's rope part starts, in MLA. The zeros that pad the latent up to there add nothing to a score.
template <typename T>
__aicore__ inline uint32_t RopeColumn(const NpoAttentionArgs& args) {
    return PadTo(args.keySize, L1Matrix<T>::kWidth);
}

// Keys that lie together in one page.
struct Run {
    uint32_t page;
    uint32_t row;  // in the page
    uint32_t count;
    uint32_t done;  // keys in the runs before it
};

template <typename T>
__aicore__ inline void LoadRun(const L1Matrix<T>& dst, uint32_t col, const NpoTensor& cache, int64_t block,
                               const Run& run, uint32_t kvHead, const Range& cols) {
    const Place place = PlaceInPage(cache, block, run.row, kvHead, cols.first);
    dst.Load(run.done, col, run.count, cols.count, Global<T>(cache), place.offset, place.tokenStride);
}

template <typename T>
__aicore__ inline void LoadKeyRun(const NpoAttentionArgs& args, const L1Matrix<T>& dst, int64_t block, const Run& run,
                                  const Range& kvHeads) {
    LoadRun(dst, 0, args.keyCache, block, run, kvHeads.first, {0, kvHeads.count * args.keySize});
    if (Given(args.ropeCache)) {
        LoadRun(dst, RopeColumn<T>(args), args.ropeCache, block, run, 0, {0, args.ropeSize});
    }
}

// A row of `dst` gets one of `keys`, with the tile's KV heads side by side. Only those rows are read, so page tails
// never reach the chip. A bad id reads some other block.
template <typename T>
class PagedLoader {
public:
    __aicore__ inline explicit PagedLoader(const NpoAttentionArgs& args)
        : source(args), args_(args), keyTable_(args.keyTable), valueTable_(args.valueTable) {}

    __aicore__ inline void LoadKeys(const L1Matrix<T>& dst, const Step& step, const Range& keys) const {
        for (Run run = FirstRun(step, keys); run.count > 0; run = NextRun(run, keys)) {
            const int64_t block = BlockOf(keyTable_, args_.keyBlocks, step, run);
            LoadKeyRun(args_, dst, block, run, step.kvHeads);
        }
    }

    // Only the channels `cols` of such a row.
    __aicore__ inline void LoadValues(const L1Matrix<T>& dst, const Step& step, const Range& keys,
                                      const Range& cols) const {
        for (Run run = FirstRun(step, keys); run.count > 0; run = NextRun(run, keys)) {
            const int64_t block = BlockOf(valueTable_, args_.valueBlocks, step, run);
            LoadRun(dst, 0, args_.valueCache, block, run, step.kvHeads.first, cols);
        }
    }

    VisibleKeys source;

private:
    __aicore__ inline int64_t BlockOf(const Indices& table, int64_t blocks, const Step& step, const Run& run) const {
        return Given(args_.keyStarts) ? 0 : Within<int64_t>(table.At(step.seq, run.page), 0, blocks - 1);
    }

    __aicore__ inline Run FirstRun(const Step& step, const Range& keys) const {
        if (Given(args_.keyStarts)) {
            return {0, static_cast<uint32_t>(Indices(args_.keyStarts).At(step.seq)) + keys.first, keys.count, 0};
        }
        const uint32_t page = keys.first / args_.pageSize;
        const uint32_t row = keys.first - page * args_.pageSize;
        return {page, row, Least<uint32_t>(keys.count, args_.pageSize - row), 0};
    }

    __aicore__ inline Run NextRun(const Run& run, const Range& keys) const {
        const uint32_t done = run.done + run.count;
        return {run.page + 1, 0, Least<uint32_t>(keys.count - done, args_.pageSize), done};
    }

    const NpoAttentionArgs& args_;
    Indices keyTable_;
    Indices valueTable_;
};

}  // namespace npo
