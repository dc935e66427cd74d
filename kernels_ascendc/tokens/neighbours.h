// Rotates "gptj" pairs of a 16-bit type where they lie: x cos + swapped(x) (-sin, sin).
//
// A pair is one 32-bit word, so two shifts swap it. Sorting the pairs into halves would take two Gathers of every
// value, and Gather moves only five a cycle. Here it spreads just the tables.
#pragma once

#include "../common/vector.h"

namespace npo {

struct NeighbourRotation {
    static constexpr uint32_t kTableValues = 2 * kTableSlotValues;

    LocalTensor<float> work;       // twice the values of a buffer of tokens
    LocalTensor<float> tables;     // 2 x kTableValues
    LocalTensor<int32_t> offsets;  // kTableValues
    LocalTensor<float> signs;      // kMaxVectorCols

    __aicore__ inline void Prepare() const {
        Fence<HardEvent::V_S>();
        for (uint32_t i = 0; i < kDataBlockFloats; ++i) {
            offsets.SetValue(i, static_cast<int32_t>(i / 2 * sizeof(float)));
            signs.SetValue(i, i % 2 == 0 ? -1.0f : 1.0f);
        }
        Fence<HardEvent::S_V>();
        Progress<int32_t>({offsets, kTableValues / kDataBlockFloats, kDataBlockFloats, kDataBlockFloats},
                          kDataBlockBytes / 2);
        Progress<float>({signs, kMaxVectorCols / kDataBlockFloats, kDataBlockFloats, kDataBlockFloats}, 0.0f);
    }

    // `cos` and `sin` have a row for each token, and a column for each pair.
    template <typename T>
    __aicore__ inline void Rotate(const Rows<T>& x, const Rows<float>& cos, const Rows<float>& sin) const {
        const Rows<float> straight{work, x.rows, 2 * cos.cols, 2 * cos.pitch};
        const Rows<float> swapped = straight.In(work[x.rows * straight.pitch]);
        const Rows<uint32_t> words{x.data.template ReinterpretCast<uint32_t>(), x.rows, cos.cols, x.pitch / 2};
        const Rows<uint32_t> high{work.ReinterpretCast<uint32_t>(), x.rows, cos.cols, cos.pitch};
        const Rows<uint32_t> low = high.In(high.data[x.rows * high.pitch]);
        const Rows<float> c = Doubled(tables, cos);
        const Rows<float> s = Doubled(tables[kTableValues], sin);
        Start<Op::kShiftLeft>(high, words, 16u);
        Apply<Op::kShiftRight>(low, words, 16u);
        Start<Op::kMul>(s, s, Vector(signs, s.cols).Repeated(0, s.rows));
        Update<Op::kAdd>(high.Bits<int32_t>(), low.Bits<int32_t>());
        Convert(swapped, straight.In(high.data.ReinterpretCast<T>()));
        Convert(straight, x.Columns(0, straight.cols));

        const uint32_t heads = x.rows / cos.rows;
        const uint32_t step = heads == 1 ? x.rows : heads;  // rows that one instruction can take
        for (uint32_t row = 0, token = 0; row < x.rows; row += step, ++token) {
            Start<Op::kMul>(straight.Slice(row, step), straight.Slice(row, step),
                            heads == 1 ? c : c.Repeated(token, step));
            Start<Op::kMul>(swapped.Slice(row, step), swapped.Slice(row, step),
                            heads == 1 ? s : s.Repeated(token, step));
        }
        AscendC::PipeBarrier<PIPE_V>();
        Update<Op::kAdd>(straight, swapped);
        Convert(x.Columns(0, straight.cols), straight);
    }

    // Each column twice. Like Start, it ends with no barrier.
    __aicore__ inline Rows<float> Doubled(const LocalTensor<float>& dst, const Rows<float>& table) const {
        AscendC::Gather(dst, table.data, offsets.ReinterpretCast<uint32_t>(), 0u, 2 * table.rows * table.pitch);
        return {dst, table.rows, 2 * table.cols, 2 * table.pitch};
    }
};

}  // namespace npo
