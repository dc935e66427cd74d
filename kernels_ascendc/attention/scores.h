// What every call does to q.k before the softmax: the scale first, and the masks last.
#pragma once

#include "../common/vector.h"
#include "keys.h"

namespace npo {

// For the kernel that has nothing between the two.
struct NoOptions {
    static constexpr uint32_t kScratchChunks = 0;

    __aicore__ inline NoOptions(const NpoAttentionArgs&, Arena&, const LocalTensor<float>&) {}
    __aicore__ inline void Prepare(const Step&, const Tile&) {}
    __aicore__ inline void Adjust(const Rows<float>&, uint32_t, const LocalTensor<float>&) {}
};

class ScoreRules {
public:
    __aicore__ inline explicit ScoreRules(const NpoAttentionArgs& args) : args_(args) {}

    // `part` is this core's part of the step's tile.
    __aicore__ inline void Prepare(const Step& step, const Tile& part) {
        heads_ = part.heads.count;
        keys_ = step.keys;
        position_ = step.PositionOf(part);
        token_ = part.tokens.first;
        root_ = static_cast<int64_t>(step.length) - step.queries - keys_.first;
        hidesBranches_ = step.queries <= args_.treeSize && root_ < keys_.count;
        hidesOlder_ = Given(args_.keyRanges) || Seen(static_cast<int32_t>(part.tokens.count) - 1).lo > 0;
        hidesSome_ = hidesBranches_ || hidesOlder_ || Seen(0).hi < keys_.count;
        if (step.first) {
            factor_ =
                args_.scoreFactor * (Given(args_.keyScale) ? ReadFloat(args_.keyScale, step.kvHeads.first) : 1.0f);
        }
    }

    __aicore__ inline void Scale(const Rows<float>& s) const { Update<Op::kMul>(s, factor_); }

    // Overwrites hidden scores, so they may be anything, and also all up to the pitch. Most steps hide none. `s` holds
    // the part's rows from `row` on.
    __aicore__ inline void Mask(const Rows<float>& s, uint32_t row) const {
        if (!hidesSome_) {
            if (s.cols < s.pitch) {
                Hide(s.Bits<int32_t>(), s.cols, s.pitch);
                AscendC::PipeBarrier<PIPE_V>();
            }
            return;
        }
        for (uint32_t done = 0, token = row / heads_, run = 0; done < s.rows; done += run, ++token) {
            run = Least((token + 1) * heads_ - row, s.rows) - done;
            const Rows<int32_t> rows = s.Slice(done, run).Bits<int32_t>();
            const Interval seen = Seen(token);
            Hide(rows, seen.hi, s.pitch);
            if (hidesOlder_) {
                AscendC::PipeBarrier<PIPE_V>();
                Hide(rows, 0, seen.lo);
            }
            if (hidesBranches_) {
                AscendC::PipeBarrier<PIPE_V>();
                HideBranches(rows, token, seen);
            }
        }
        AscendC::PipeBarrier<PIPE_V>();
    }

private:
    // `token` counts from the part's first.
    __aicore__ inline Interval Seen(int32_t token) const {
        return Visible(args_, token_ + token, position_ + token, keys_);
    }

    __aicore__ inline void HideBranches(const Rows<int32_t>& rows, uint32_t token, const Interval& seen) const {
        const GlobalTensor<int8_t> shown = Global<int8_t>(args_.treeMask);
        const int64_t row = (token_ + token) * args_.treeMask.stride[0];
        for (uint32_t key = Most<int64_t>(root_, seen.lo); key < seen.hi;) {
            const uint32_t base = key / kLanes * kLanes;
            uint64_t lanes = 0;
            for (; key < Least(seen.hi, base + kLanes); ++key) {
                lanes |= shown.GetValue(row + (key - root_) * args_.treeMask.stride[1]) ? 0 : 1ull << (key - base);
            }
            if (lanes != 0) {
                HideLanes(rows, base, lanes);
            }
        }
    }

    __aicore__ static inline void HideLanes(const Rows<int32_t>& rows, uint32_t base, uint64_t lanes) {
        const int32_t hidden = kMinusInfinityBits;
        uint64_t mask[2] = {lanes, 0};
        AscendC::Duplicate(rows.data[base], hidden, mask, rows.rows, 1, rows.pitch / kDataBlockFloats);
    }

    __aicore__ static inline void Hide(const Rows<int32_t>& rows, uint32_t start, uint32_t stop) {
        while (start < stop) {
            const uint32_t base = start / kDataBlockFloats * kDataBlockFloats;
            const uint32_t end = Least(stop, base + kLanes);
            HideLanes(rows, base, ~0ull >> (kLanes - (end - start)) << (start - base));
            start = end;
        }
    }

    const NpoAttentionArgs& args_;
    uint32_t heads_ = 0;
    Range keys_{};
    uint32_t token_ = 0;    // the part's first
    int64_t position_ = 0;  // of that
    int64_t root_ = 0;      // the key of a tree mask's first column, counted from the step's first
    bool hidesOlder_ = false;
    bool hidesBranches_ = false;
    bool hidesSome_ = false;
    float factor_ = 0.0f;
};

}  // namespace npo
