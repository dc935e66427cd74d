// A vector core's rows of the result: summed in UB, then normalized and written.
#pragma once

#include "../common/vector.h"
#include "keys.h"

namespace npo {

// A key's weight is exp(score - peak) times this. Without it, float16 would round the weights under 2^-25 to 0, and a
// long context has enough of them to matter. Totals and products both carry it, so it cancels in their quotient.
template <typename T>
inline constexpr float kWeightGain = 1.0f;

template <>
inline constexpr float kWeightGain<half> = 32768.0f;

// From score - peak. Subtracting the gain's logarithm from the peak instead would be free, but a large peak rounds it
// away, or up until the weights overflow.
template <typename T>
__aicore__ inline void Weigh(const Rows<float>& x) {
    constexpr float gain = kWeightGain<T>;
    Update<Op::kExp>(x);
    if constexpr (gain != 1.0f) {
        Update<Op::kMul>(x, gain);
    }
}

// Of each row's scores so far. The peak is never below kLowest, so a row with no visible key has total 0, not NaN.
struct RowStats {
    Rows<float> peak;   // the greatest
    Rows<float> total;  // of the weights
};

// Owns the buffers through which all of a vector core's matrices come and go.
template <typename T>
class Result {
public:
    __aicore__ inline Result(const NpoAttentionArgs& args, Arena& ub, uint32_t mostRows)
        : in(ub, args.tiling.chunkSlots, args.tiling.chunkValues * sizeof(float)),
          out(ub, 2, args.tiling.chunkValues * sizeof(T)),
          perRow(ub.Take<float>(kMaxCoreRows * kDataBlockFloats)),
          args_(args),
          values_(ub.Take<float>(mostRows * args.tiling.valuePitch)),
          scratch_(ub.Take<float>(3 * kMaxCoreRows)),
          chunkRows_(args.tiling.chunkValues / args.tiling.valuePitch) {}

    __aicore__ inline Rows<float> Values(uint32_t rows) const {
        return {values_, rows, args_.valueSize, args_.tiling.valuePitch};
    }

    __aicore__ inline void Scale(const Rows<float>& factors) {
        Update<Op::kMul>(Values(factors.cols), Spread(perRow, factors));
    }

    enum class Mode { kReplace, kAdd, kAddWeighted };  // the weights are in `perRow`

    // Takes in [rows, valuePitch] from global memory.
    __aicore__ inline void Take(const GlobalTensor<float>& source, uint32_t rows, Mode mode) {
        for (uint32_t row = 0; row < rows; row += chunkRows_) {
            const Rows<float> values = Values(rows).Slice(row, Least(chunkRows_, rows - row));
            const uint32_t slot = in.Acquire();
            const Rows<float> chunk = values.In(in.template At<float>(slot));
            MoveRows<Way::kIn>(chunk, source, row * chunk.pitch, chunk.pitch);
            Fence<HardEvent::MTE2_V>();
            if (mode == Mode::kAddWeighted) {
                Update<Op::kMul>(chunk, PerRow<float>{perRow}.From(row));
            }
            if (mode == Mode::kReplace) {
                Convert(values, chunk);
            } else {
                Update<Op::kAdd>(values, chunk);
            }
            in.Release(slot);
        }
    }

    // Spoils `stats`.
    __aicore__ inline void Write(const Tile& tile, const RowStats& stats) {
        const uint32_t rows = tile.RowCount();
        if (Given(args_.sinks)) {
            AddSinks(tile, stats);
        }
        if (Given(args_.lse)) {
            WriteLse(tile, stats);
        }
        const Rows<float> values = Values(rows);
        Update<Op::kMax>(stats.total, kTiny);
        Update<Op::kDiv>(values, Spread(perRow, stats.total));
        if (Given(args_.valueScale)) {
            Update<Op::kMul>(values, args_.valueFactor * ReadFloat(args_.valueScale, tile.heads.first / args_.group));
        } else if (args_.valueFactor != 1.0f) {
            Update<Op::kMul>(values, args_.valueFactor);
        }

        const uint32_t headStep = Least(tile.heads.count, chunkRows_);
        const uint32_t tokenStep = chunkRows_ / headStep;
        for (uint32_t token = 0; token < tile.tokens.count; token += tokenStep) {
            for (uint32_t head = 0; head < tile.heads.count; head += headStep) {
                const uint32_t heads = Least(headStep, tile.heads.count - head);
                const uint32_t tokens = Least(tokenStep, tile.tokens.count - token);
                const Rows<float> chunk = values.Slice(token * tile.heads.count + head, tokens * heads);
                const uint32_t slot = out.Acquire();
                const Rows<T> narrow = chunk.In(out.template At<T>(slot));
                Convert(narrow, chunk);
                Fence<HardEvent::V_MTE3>();
                MoveTokens<Way::kOut>(narrow, heads, Global<T>(args_.out),
                                      PlaceOf(args_.out, tile.tokens.first + token, tile.heads.first + head));
                out.Release(slot);
            }
        }
    }

    __aicore__ inline void Close() {
        in.Close();
        out.Close();
    }

    Ring<HardEvent::V_MTE2> in;
    Ring<HardEvent::MTE3_V> out;
    LocalTensor<float> perRow;  // scratch for Spread

private:
    __aicore__ inline Rows<float> Temporary(uint32_t index, uint32_t rows) const {
        return Vector(scratch_[index * kMaxCoreRows], rows);
    }

    // A sink is one more score, whose value is 0.
    __aicore__ inline void AddSinks(const Tile& tile, const RowStats& stats) {
        const uint32_t rows = tile.RowCount();
        const Rows<float> sinks = Temporary(0, rows);
        const Rows<float> peak = Temporary(1, rows);
        const Rows<float> decay = Temporary(2, rows);
        Fence<HardEvent::V_S>();
        for (uint32_t h = 0; h < tile.heads.count; ++h) {
            const float sink = ReadFloat(args_.sinks, tile.heads.first + h);
            for (uint32_t row = h; row < rows; row += tile.heads.count) {
                sinks.data.SetValue(row, sink);
            }
        }
        Fence<HardEvent::S_V>();
        Apply<Op::kMax>(peak, stats.peak, sinks);
        Apply<Op::kSub>(decay, stats.peak, peak);
        Update<Op::kExp>(decay);
        Update<Op::kSub>(sinks, peak);
        Weigh<T>(sinks);
        Update<Op::kMul>(stats.total, decay);
        Update<Op::kAdd>(stats.total, sinks);
        Convert(stats.peak, peak);
        Scale(decay);
    }

    __aicore__ inline void WriteLse(const Tile& tile, const RowStats& stats) {
        const Rows<float> lse = Temporary(1, tile.RowCount());
        Apply<Op::kMul>(lse, stats.total, 1.0f / kWeightGain<T>);
        Update<Op::kLn>(lse);
        Update<Op::kAdd>(lse, stats.peak);
        const uint32_t slot = out.Acquire();
        const Rows<float> spread{Spread(out.template At<float>(slot), lse).data, lse.cols, 1, kDataBlockFloats};
        Fence<HardEvent::V_MTE3>();
        MoveTokens<Way::kOut>(spread, tile.heads.count, Global<float>(args_.lse),
                              PlaceOf(args_.lse, tile.tokens.first, tile.heads.first));
        out.Release(slot);
    }

    const NpoAttentionArgs& args_;
    LocalTensor<float> values_;
    LocalTensor<float> scratch_;
    uint32_t chunkRows_;
};

}  // namespace npo
