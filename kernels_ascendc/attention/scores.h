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
        hidesOlder_ = Visible(args_, position_ + part.tokens.count - 1, keys_).lo > 0;
        hidesNewer_ = Visible(args_, position_, keys_).hi < keys_.count;
        if (step.first) {
            factor_ =
                args_.scoreFactor * (Given(args_.keyScale) ? ReadFloat(args_.keyScale, step.kvHeads.first) : 1.0f);
        }
    }

    __aicore__ inline void Scale(const Rows<float>& s) const { Update<Op::kMul>(s, factor_); }

    // Overwrites hidden scores, so they may be anything, and also all up to the pitch. Most steps hide none. `s` holds
    // the part's rows from `row` on.
    __aicore__ inline void Mask(const Rows<float>& s, uint32_t row) const {
        if (!hidesOlder_ && !hidesNewer_) {
            if (s.cols < s.pitch) {
                Hide(s.Bits<int32_t>(), s.cols, s.pitch);
                AscendC::PipeBarrier<PIPE_V>();
            }
            return;
        }
        for (uint32_t done = 0, token = row / heads_, run = 0; done < s.rows; done += run, ++token) {
            run = Least((token + 1) * heads_ - row, s.rows) - done;
            const Rows<int32_t> rows = s.Slice(done, run).Bits<int32_t>();
            const Interval seen = Visible(args_, position_ + token, keys_);
            Hide(rows, seen.hi, s.pitch);
            if (hidesOlder_) {
                AscendC::PipeBarrier<PIPE_V>();
                Hide(rows, 0, seen.lo);
            }
        }
        AscendC::PipeBarrier<PIPE_V>();
    }

private:
    __aicore__ static inline void Hide(const Rows<int32_t>& rows, uint32_t start, uint32_t stop) {
        const int32_t hidden = kMinusInfinityBits;
        while (start < stop) {
            const uint32_t base = start / kDataBlockFloats * kDataBlockFloats;
            const uint32_t end = Least(stop, base + kLanes);
            uint64_t mask[2] = {~0ull >> (kLanes - (end - start)) << (start - base), 0};
            AscendC::Duplicate(rows.data[base], hidden, mask, rows.rows, 1, rows.pitch / kDataBlockFloats);
            start = end;
        }
    }

    const NpoAttentionArgs& args_;
    uint32_t heads_ = 0;
    Range keys_{};
    int64_t position_ = 0;  // of the part's first token
    bool hidesOlder_ = false;
    bool hidesNewer_ = false;
    float factor_ = 0.0f;
};

}  // namespace npo
