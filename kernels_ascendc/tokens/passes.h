// The pipeline behind cache store, RoPE and their fusion. Each core takes an equal share of the tokens through every
// pass: load a buffer, rotate and divide it in place, write it out in runs.
#pragma once

#include "rotation.h"

namespace npo {

// For kernels and types that rotate nothing.
struct NoRotation {
    __aicore__ inline NoRotation(const NpoTokenArgs&, Arena&, const LocalTensor<float>&) {}
    __aicore__ inline void Prepare(const Span&, uint32_t) {}
    __aicore__ inline void Fetch(const Range&) {}
    template <typename T>
    __aicore__ inline void Rotate(const Rows<T>&) {}
    __aicore__ inline void Close() {}
};

template <typename T, typename Rotator>
class TokenPasses {
public:
    __aicore__ inline explicit TokenPasses(const NpoTokenArgs& args)
        : args_(args),
          slots_(args.slots),
          positions_(args.positions),
          ub_(TPosition::VECCALC),
          ring_(ub_, 3, kTokenSlotBytes),
          work_(ub_.Take<float>(2 * kValues)),
          rotation_(args, ub_, work_) {}

    __aicore__ inline void Run() {
        const Range tokens = OwnPart(args_.tokens);
        for (uint32_t i = 0, passes = AxesAreValid() ? args_.passes : 0; i < passes; ++i) {
            RunPass(args_.pass[i], tokens);
        }
        rotation_.Close();
        ring_.Close();
    }

private:
    static constexpr uint32_t kValues = kTokenSlotBytes / sizeof(T);

    __aicore__ inline bool AxesAreValid() const {
        const Indices axes(args_.axes);
        for (uint32_t pair = 0; Given(args_.axes) && pair < args_.pairs; ++pair) {
            if (static_cast<uint64_t>(axes.At(pair)) >= args_.axisCount) {
                return false;
            }
        }
        return true;
    }

    __aicore__ inline void RunPass(const NpoTokenPass& pass, const Range& tokens) {
        const uint32_t most = pass.chunk.cols;
        const uint32_t pairs = pass.rotated ? args_.pairs : 0;
        if (pass.size <= most) {
            RunSpan(pass, Span{0, pass.size, {0, pairs}, pairs, false}, tokens);
            return;
        }
        for (uint32_t pair = 0; pair < pairs; pair += most / 2) {
            const uint32_t count = Least(most / 2, pairs - pair);
            const uint32_t apart = PitchOf<T>(count);
            const Span gptj{2 * pair, 2 * count, {pair, count}, 0, false};
            const Span neox{pair, apart + count, {pair, count}, apart, true};
            RunSpan(pass, args_.interleaved ? gptj : neox, tokens);
        }
        for (uint32_t col = 2 * pairs; col < pass.size; col += most) {
            RunSpan(pass, Span{col, Least(most, pass.size - col), {0, 0}, 0, false}, tokens);
        }
    }

    __aicore__ inline void RunSpan(const NpoTokenPass& pass, const Span& span, const Range& tokens) {
        const NpoChunk& most = pass.chunk;
        if (span.pairs.count > 0) {
            rotation_.Prepare(span, Least(most.tokens, tokens.count) * most.heads);
        }
        for (uint32_t done = 0; done < tokens.count; done += most.tokens) {
            const Range some{tokens.first + done, Least(most.tokens, tokens.count - done)};
            for (uint32_t head = 0; head < pass.heads; head += most.heads) {
                RunBuffer(pass, span, some, Range{head, Least(most.heads, pass.heads - head)});
            }
        }
    }

    __aicore__ inline void RunBuffer(const NpoTokenPass& pass, const Span& span, const Range& tokens,
                                     const Range& heads) {
        const uint32_t slot = ring_.Acquire();
        const Rows<T> x{ring_.template At<T>(slot), tokens.count * heads.count, span.cols, PitchOf<T>(span.cols)};
        Move<Way::kIn>(x, span, heads.count, pass.source, PlaceOf(pass.source, tokens.first, heads.first, span.col));
        const bool rotates = span.pairs.count > 0;
        if (rotates) {
            rotation_.Fetch(tokens);
        }
        if (rotates || pass.scaled) {
            Fence<HardEvent::MTE2_V>();
            if (rotates) {
                rotation_.Rotate(x);
            }
            if constexpr (sizeof(T) > 1) {
                if (pass.scaled) {
                    Divide(pass, span, x, heads);
                }
            }
            Fence<HardEvent::V_MTE3>();
        } else {
            Fence<HardEvent::MTE2_MTE3>();
        }
        WriteRuns(pass, span, x, tokens, heads);
        ring_.Release(slot);
    }

    template <Way way>
    __aicore__ inline void Move(const Rows<T>& x, const Span& span, uint32_t heads, const NpoTensor& tensor,
                                Place place) {
        const GlobalTensor<T> global = Global<T>(tensor);
        MoveTokens<way>(span.twoRuns ? x.Columns(0, span.pairs.count) : x, heads, global, place);
        if (span.twoRuns) {
            place.offset += args_.pairs;
            MoveTokens<way>(x.Columns(span.apart, span.pairs.count), heads, global, place);
        }
    }

    __aicore__ inline void Divide(const NpoTokenPass& pass, const Span& span, const Rows<T>& x, const Range& heads) {
        const PerRow<float> divisors{work_[kValues]};
        if (Given(pass.scale)) {
            for (uint32_t h = 0; h < heads.count; ++h) {
                Fill({divisors.From(h).data, x.rows / heads.count, kDataBlockFloats, heads.count * kDataBlockFloats},
                     ReadFloat(pass.scale, heads.first + h));
            }
        } else {
            Fill(Vector(divisors.data, x.rows * kDataBlockFloats), pass.divisor);
        }
        for (uint32_t run = 0; run < (span.twoRuns ? 2 : 1); ++run) {
            const Rows<T> part = span.twoRuns ? x.Columns(run * span.apart, span.pairs.count) : x;
            const Rows<float> wide = part.In(work_);
            Convert(wide, part);
            Update<Op::kDiv>(wide, divisors);
            Convert(part, wide);
        }
    }

    // A token's slot, or its row of a dense target. Negative for a token that is not written.
    __aicore__ inline int64_t Destination(const NpoTokenPass& pass, uint32_t token) const {
        for (uint32_t axis = 0; axis < args_.axisCount; ++axis) {
            const int64_t position = positions_.At(token, axis);
            if (position < 0 || position >= args_.tableRows) {
                return -1;
            }
        }
        if (!pass.paged) {
            return token;
        }
        const int64_t slot = slots_.At(token);
        return slot < args_.slotCount ? slot : -1;
    }

    // Tokens that go to consecutive rows of one page leave together.
    __aicore__ inline void WriteRuns(const NpoTokenPass& pass, const Span& span, const Rows<T>& x, const Range& tokens,
                                     const Range& heads) {
        for (uint32_t done = 0, run = 0; done < tokens.count; done += run) {
            const int64_t first = Destination(pass, tokens.first + done);
            run = 1;
            if (first < 0) {
                continue;
            }
            int64_t room = tokens.count - done;
            Place place = PlaceOf(pass.target, first, heads.first, span.col);
            if (pass.paged) {
                const int64_t block = first / args_.pageSize;
                const int64_t row = first - block * args_.pageSize;
                room = Least(room, args_.pageSize - row);
                place = PlaceInPage(pass.target, block, row, heads.first, span.col);
            }
            while (run < room && Destination(pass, tokens.first + done + run) == first + run) {
                ++run;
            }
            Move<Way::kOut>(x.Slice(done * heads.count, run * heads.count), span, heads.count, pass.target, place);
        }
    }

    const NpoTokenArgs& args_;
    Indices slots_;
    Indices positions_;
    Arena ub_;
    Ring<HardEvent::MTE3_MTE2> ring_;
    LocalTensor<float> work_;
    Rotator rotation_;
};

}  // namespace npo
