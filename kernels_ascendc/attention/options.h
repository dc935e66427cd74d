// The soft cap, ALiBi and the bias, which change scaled scores in that order.
#pragma once

#include "../common/vector.h"
#include "keys.h"

namespace npo {

template <typename T>
class ScoreOptions {
public:
    static constexpr uint32_t kScratchChunks = 3;  // tiling halves the chunks to make room

    __aicore__ inline ScoreOptions(const NpoAttentionArgs& args, Arena& ub, const LocalTensor<float>& scratch)
        : args_(args),
          scratch_(scratch),
          columns_(ub.Take<float>(kMaxKvTile)),
          slopes_(ub.Take<float>(kMaxCoreRows)),
          tokens_(ub.Take<float>(kMaxCoreRows)) {
        if (Given(args.slopes)) {
            for (int32_t i = 0; i < static_cast<int32_t>(kDataBlockFloats); ++i) {
                columns_.SetValue(i, static_cast<float>(i));
            }
            Fence<HardEvent::S_V>();
            Progress<float>({columns_, kMaxKvTile / kDataBlockFloats, kDataBlockFloats, kDataBlockFloats}, 8.0f);
        }
    }

    // `part` is this core's part of the step's tile.
    __aicore__ inline void Prepare(const Step& step, const Tile& part) {
        part_ = part;
        keys_ = step.keys;
        position_ = step.PositionOf(part);
        if (step.first && Given(args_.slopes)) {
            Fence<HardEvent::V_S>();
            for (int32_t t = 0, row = 0; t < static_cast<int32_t>(part.tokens.count); ++t) {
                for (uint32_t h = 0; h < part.heads.count; ++h, ++row) {
                    slopes_.SetValue(row, ReadFloat(args_.slopes, part.heads.first + h));
                    tokens_.SetValue(row, static_cast<float>(t));
                }
            }
            Fence<HardEvent::S_V>();
        }
    }

    // `s` holds the part's rows from `row` on. `perRow` is scratch for Spread.
    __aicore__ inline void Adjust(const Rows<float>& s, uint32_t row, const LocalTensor<float>& perRow) {
        if (args_.softcap > 0.0f) {
            Cap(s);
        }
        if (Given(args_.slopes)) {
            SubtractDistances(s, row, perRow);
        }
        if (Given(args_.bias)) {
            AddBias(s, row);
        }
    }

private:
    __aicore__ inline Rows<float> Temporary(const Rows<float>& like, uint32_t index) const {
        return like.In(scratch_[index * args_.tiling.chunkValues]);
    }

    // tanh 2x = 2t / (1 + t^2), where t = tanh x = x n / d is Pade's [7/6] approximant. With x = s / (2 cap), the
    // capped score is s n d / (d^2 + x^2 n^2). Unlike a formula in exp(x), this keeps its relative accuracy near 0,
    // even where a large cap makes x underflow. Beyond 9, tanh is 1 in float32.
    __aicore__ inline void Cap(const Rows<float>& s) {
        const Rows<float> square = Temporary(s, 0);
        const Rows<float> n = Temporary(s, 1);
        const Rows<float> d = Temporary(s, 2);
        Update<Op::kMin>(s, 9.0f * args_.softcap);
        Update<Op::kMax>(s, -9.0f * args_.softcap);
        Apply<Op::kMul>(square, s, 0.5f / args_.softcap);
        Update<Op::kMul>(square, square);
        Apply<Op::kAdd>(n, square, 378.0f);
        FinishCubic(n, square, 17325.0f);
        Apply<Op::kMul>(d, square, 28.0f);
        Update<Op::kAdd>(d, 3150.0f);
        FinishCubic(d, square, 62370.0f);
        Update<Op::kMul>(square, n);
        Update<Op::kMul>(square, n);
        Update<Op::kMul>(n, d);
        Update<Op::kMul>(d, d);
        Update<Op::kAdd>(d, square);
        Update<Op::kDiv>(n, d);
        Update<Op::kMul>(s, n);
    }

    // y = y x^2 + c x + 135135
    __aicore__ inline void FinishCubic(const Rows<float>& y, const Rows<float>& x, float c) {
        Update<Op::kMul>(y, x);
        Update<Op::kAdd>(y, c);
        Update<Op::kMul>(y, x);
        Update<Op::kAdd>(y, 135135.0f);
    }

    __aicore__ inline void SubtractDistances(const Rows<float>& s, uint32_t row, const LocalTensor<float>& perRow) {
        const Rows<float> distance = Temporary(s, 0);
        const Rows<float> columns{columns_, s.rows, s.cols, 0};
        Apply<Op::kSub>(distance, columns, Spread(perRow, Vector(tokens_[row], s.rows)));
        Update<Op::kAdd>(distance, static_cast<float>(static_cast<int32_t>(keys_.first - position_)));
        Update<Op::kAbs>(distance);
        Update<Op::kMul>(distance, Spread(perRow, Vector(slopes_[row], s.rows)));
        Update<Op::kSub>(s, distance);
    }

    __aicore__ inline void AddBias(const Rows<float>& s, uint32_t row) {
        const Rows<float> bias = Temporary(s, 0);
        if (args_.bias.dtype == kFloat32) {
            LoadBias(bias, row);
        } else {
            const Rows<T> narrow = s.In(Temporary(s, 1).data.template ReinterpretCast<T>());
            LoadBias(narrow, row);
            Convert(bias, narrow);
        }
        Update<Op::kAdd>(s, bias);
    }

    // Whole tokens go together; a chunk may also begin and end inside one.
    template <typename U>
    __aicore__ inline void LoadBias(const Rows<U>& dst, uint32_t row) {
        const uint32_t heads = part_.heads.count;
        Fence<HardEvent::V_MTE2>();
        for (uint32_t done = 0, rows = 0; done < dst.rows; done += rows) {
            const uint32_t token = (row + done) / heads;
            const uint32_t head = row + done - token * heads;
            const uint32_t run = Least(heads - head, dst.rows - done);
            rows = run == heads ? (dst.rows - done) / heads * heads : run;
            MoveTokens<Way::kIn>(
                dst.Slice(done, rows), run, Global<U>(args_.bias),
                PlaceOf(args_.bias, part_.tokens.first + token, part_.heads.first + head, keys_.first));
        }
        Fence<HardEvent::MTE2_V>();
    }

    const NpoAttentionArgs& args_;
    LocalTensor<float> scratch_;
    LocalTensor<float> columns_;  // 0, 1, 2, ...
    LocalTensor<float> slopes_;   // of each row of the part
    LocalTensor<float> tokens_;   // and its token, counted from the part's first
    Tile part_{};
    Range keys_{};
    int64_t position_ = 0;  // of the part's first token
};

}  // namespace npo
