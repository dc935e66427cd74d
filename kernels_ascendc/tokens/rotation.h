// Rotates heads that are in UB, in place.
#pragma once

#include "neighbours.h"

namespace npo {

// Some channels of a head, as one row of UB holds them.
struct Span {
    uint32_t col;
    uint32_t cols;
    Range pairs;     // columns of cos and sin; those channels come first in the row
    uint32_t apart;  // where the row holds the second halves of "neox" pairs
    bool twoRuns;    // those halves are not next to the first ones in global memory
};

template <typename T>
class Rotation {
public:
    __aicore__ inline Rotation(const NpoTokenArgs& args, Arena& ub, const LocalTensor<float>& work)
        : args_(args),
          positions_(args.positions),
          work_(work),
          tables_(ub, 2, 2 * kTableSlotValues * sizeof(float)),
          wideTables_(ub.Take<float>(2 * kTableSlotValues)),
          axes_(ub.Take<float>(kMaxVectorCols / 2)),
          sorted_(ub.Take<T>(kTokenSlotBytes / sizeof(T))),
          sortOffsets_(ub.Take<int32_t>(kOffsets)),
          unsortOffsets_(ub.Take<int32_t>(kOffsets)) {}

    // The vector unit needs both halves of the pairs in runs that start on a DataBlock. Where a row does not have them
    // so, Gather sorts it into [first halves | second halves | the rest] and back.
    __aicore__ inline void Prepare(const Span& span, uint32_t mostRows) {
        span_ = span;
        const uint32_t pairs = span.pairs.count;
        half_ = PitchOf<T>(pairs);
        if (Given(args_.axes)) {
            ReadAxes();
        }
        if (Swaps()) {
            Neighbours().Prepare();
            return;
        }
        sorts_ = args_.interleaved || span.apart != half_;
        if (!sorts_) {
            return;
        }
        const uint32_t pitch = PitchOf<T>(span.cols);
        sortedPitch_ = PitchOf<T>(2 * half_ + span.cols - 2 * pairs);
        gatherRows_ = Least(kOffsets / sortedPitch_, mostRows);
        Fill(Vector(sortOffsets_, sortedPitch_), 0);
        Fill(Vector(unsortOffsets_, pitch), 0);
        Fence<HardEvent::V_S>();
        for (uint32_t col = 0; col < span.cols; ++col) {
            const uint32_t place = SortedPlace(col);
            sortOffsets_.SetValue(place, static_cast<int32_t>(col * sizeof(T)));
            unsortOffsets_.SetValue(col, static_cast<int32_t>(place * sizeof(T)));
        }
        Fence<HardEvent::S_V>();
        Progress<int32_t>({sortOffsets_, gatherRows_, sortedPitch_, sortedPitch_}, pitch * sizeof(T));
        Progress<int32_t>({unsortOffsets_, gatherRows_, pitch, pitch}, sortedPitch_ * sizeof(T));
    }

    // Starts loading the rows of cos and sin for the next Rotate.
    __aicore__ inline void Fetch(const Range& tokens) {
        tokens_ = tokens;
        FetchAxis(0);
    }

    __aicore__ inline void Rotate(const Rows<T>& x) {
        const bool blends = args_.axisCount > 1;
        if (blends) {
            Blend();
        }
        const Rows<float> cos = blends ? Wide(wideTables_, 0) : Table(wideTables_, 0);
        const Rows<float> sin = blends ? Wide(wideTables_, kTableSlotValues) : Table(wideTables_, kTableSlotValues);
        if (!Swaps()) {
            RotateHalves(x, cos, sin);
        } else if constexpr (sizeof(T) == 2) {
            Neighbours().Rotate(x, cos, sin);
        }
        tables_.Release(slot_);
    }

    __aicore__ inline void Close() { tables_.Close(); }

private:
    static constexpr uint32_t kOffsets = NeighbourRotation::kTableValues;

    __aicore__ inline bool Swaps() const { return sizeof(T) == 2 && args_.interleaved; }

    // It sorts nothing, so it has those buffers.
    __aicore__ inline NeighbourRotation Neighbours() const {
        return {work_, sorted_.template ReinterpretCast<float>(), sortOffsets_,
                unsortOffsets_.template ReinterpretCast<float>()};
    }

    __aicore__ inline void RotateHalves(const Rows<T>& x, const Rows<float>& cos, const Rows<float>& sin) {
        const Rows<T> sorted{sorted_, x.rows, sortedPitch_, sortedPitch_};
        if (sorts_) {
            Permute(sorted, x, sortOffsets_);
        }
        const Rows<T>& source = sorts_ ? sorted : x;
        const uint32_t pairs = span_.pairs.count;
        const uint32_t values = x.rows * half_;
        const Rows<float> a{work_, x.rows, pairs, half_};
        const Rows<float> b = a.In(work_[values]);
        const Rows<float> aCos = a.In(work_[2 * values]);
        const Rows<float> bSin = a.In(work_[3 * values]);
        Convert(a, source.Columns(0, pairs));
        Convert(b, source.Columns(half_, pairs));

        const uint32_t heads = x.rows / cos.rows;
        const uint32_t step = heads == 1 ? x.rows : heads;  // rows that one instruction can take
        for (uint32_t row = 0, token = 0; row < x.rows; row += step, ++token) {
            const Rows<float> c = heads == 1 ? cos : cos.Repeated(token, step);
            const Rows<float> s = heads == 1 ? sin : sin.Repeated(token, step);
            Apply<Op::kMul>(aCos.Slice(row, step), a.Slice(row, step), c);
            Apply<Op::kMul>(bSin.Slice(row, step), b.Slice(row, step), s);
            Update<Op::kMul>(a.Slice(row, step), s);
            Update<Op::kMul>(b.Slice(row, step), c);
        }
        Update<Op::kSub>(aCos, bSin);
        Update<Op::kAdd>(b, a);
        Convert(source.Columns(0, pairs), aCos);
        Convert(source.Columns(half_, pairs), b);
        if (sorts_) {
            Permute(x, sorted, unsortOffsets_);
        }
    }

    __aicore__ inline uint32_t SortedPlace(uint32_t col) const {
        const uint32_t pairs = span_.pairs.count;
        if (col >= 2 * pairs) {
            return 2 * half_ + col - 2 * pairs;
        }
        if (args_.interleaved) {
            return col % 2 * half_ + col / 2;
        }
        return col < pairs ? col : half_ + col - pairs;
    }

    __aicore__ inline void Permute(const Rows<T>& dst, const Rows<T>& src, const LocalTensor<int32_t>& offsets) {
        for (uint32_t row = 0; row < dst.rows; row += gatherRows_) {
            const uint32_t count = Least(gatherRows_, dst.rows - row) * dst.pitch;
            AscendC::Gather(dst.data[row * dst.pitch], src.data[row * src.pitch],
                            offsets.template ReinterpretCast<uint32_t>(), 0u, count);
        }
        AscendC::PipeBarrier<PIPE_V>();
    }

    // A token with a bad position is never written, so any row will do for it.
    __aicore__ inline int64_t TableRow(uint32_t token, uint32_t axis) const {
        return Within<int64_t>(positions_.At(token, axis), 0, args_.tableRows - 1);
    }

    __aicore__ inline void ReadAxes() {
        const Indices axes(args_.axes);
        Fence<HardEvent::V_S>();
        for (uint32_t pair = 0; pair < span_.pairs.count; ++pair) {
            axes_.SetValue(pair, static_cast<float>(static_cast<int32_t>(axes.At(span_.pairs.first + pair))));
        }
        Fence<HardEvent::S_V>();
    }

    // M-RoPE's tables, into `wideTables_`: the sum of each axis's rows, times 1 in its own columns and 0 in the others.
    __aicore__ inline void Blend() {
        const Rows<float> own = Vector(work_[2 * kTableSlotValues], span_.pairs.count);
        for (int32_t axis = 0; axis < static_cast<int32_t>(args_.axisCount); ++axis) {
            if (axis > 0) {
                tables_.Release(slot_);
                FetchAxis(axis);
                Fence<HardEvent::MTE2_V>();
            }
            Apply<Op::kAdd>(own, own.In(axes_), static_cast<float>(-axis));
            Update<Op::kAbs>(own);
            Update<Op::kMul>(own, -1.0f);
            Update<Op::kAdd>(own, 1.0f);
            Update<Op::kMax>(own, 0.0f);
            for (uint32_t offset = 0; offset <= kTableSlotValues; offset += kTableSlotValues) {
                const Rows<float> sum = Wide(wideTables_, offset);
                const Rows<float> term = axis == 0 ? sum : Wide(work_, offset);
                Apply<Op::kMul>(term, Table(work_, offset), own.Repeated(0, sum.rows));
                if (axis > 0) {
                    Update<Op::kAdd>(sum, term);
                }
            }
        }
    }

    __aicore__ inline void FetchAxis(uint32_t axis) {
        slot_ = tables_.Acquire();
        if (args_.cos.dtype == kFloat32) {
            FetchAs<float>(tokens_, axis);
        } else {
            FetchAs<T>(tokens_, axis);
        }
    }

    template <typename U>
    __aicore__ inline void FetchAs(const Range& tokens, uint32_t axis) {
        const Rows<U> cos{tables_.template At<U>(slot_), tokens.count, span_.pairs.count, half_};
        const Rows<U> sin = cos.In(cos.data[kTableSlotValues]);
        for (uint32_t done = 0, run = 0; done < tokens.count; done += run) {
            const int64_t row = TableRow(tokens.first + done, axis);
            run = 1;
            while (done + run < tokens.count && TableRow(tokens.first + done + run, axis) == row + run) {
                ++run;
            }
            FetchRun(cos.Slice(done, run), args_.cos, row);
            FetchRun(sin.Slice(done, run), args_.sin, row);
        }
    }

    template <typename U>
    __aicore__ inline void FetchRun(const Rows<U>& dst, const NpoTensor& table, int64_t row) {
        MoveRows<Way::kIn>(dst, Global<U>(table), row * table.stride[0] + span_.pairs.first, table.stride[0]);
    }

    __aicore__ inline Rows<float> Wide(const LocalTensor<float>& room, uint32_t offset) const {
        return {room[offset], tokens_.count, span_.pairs.count, half_};
    }

    // The fetched rows of cos or sin as floats, in `room` if they were not.
    __aicore__ inline Rows<float> Table(const LocalTensor<float>& room, uint32_t offset) {
        const Rows<float> wide = Wide(room, offset);
        if (args_.cos.dtype == kFloat32) {
            return wide.In(tables_.template At<float>(slot_)[offset]);
        }
        Convert(wide, wide.In(tables_.template At<T>(slot_)[offset]));
        return wide;
    }

    const NpoTokenArgs& args_;
    Indices positions_;
    LocalTensor<float> work_;
    Ring<HardEvent::V_MTE2> tables_;
    LocalTensor<float> wideTables_;
    LocalTensor<float> axes_;  // of the span's pairs
    LocalTensor<T> sorted_;
    LocalTensor<int32_t> sortOffsets_;
    LocalTensor<int32_t> unsortOffsets_;
    Span span_{};
    Range tokens_{};
    bool sorts_ = false;
    uint32_t half_ = 0;  // the pairs of a row, padded
    uint32_t sortedPitch_ = 0;
    uint32_t gatherRows_ = 0;
    uint32_t slot_ = 0;
};

}  // namespace npo
