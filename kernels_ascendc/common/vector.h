// Vector arithmetic on Rows. Each function but Start ends with a barrier, so the next may use its result.
#pragma once

#include "rows.h"

namespace npo {

constexpr uint32_t kLanes = 64;  // 32-bit values in one repeat
constexpr uint32_t kMaxRepeats = 255;
constexpr uint32_t kDataBlockFloats = kDataBlockBytes / sizeof(float);
constexpr float kLowest = -3.402823466e+38f;
constexpr float kTiny = 1.175494351e-38f;
constexpr int32_t kMinusInfinityBits = -0x800000;

// A binary operation also takes a number as its second operand, except Sub and Div. A shift takes only that.
enum class Op { kAdd, kSub, kMul, kDiv, kMax, kMin, kShiftLeft, kShiftRight, kExp, kLn, kAbs, kCast, kFill };

// A DataBlock for each row of a matrix, which holds that row's number eight times.
template <typename T>
struct PerRow {
    LocalTensor<T> data;

    __aicore__ inline PerRow From(uint32_t row) const { return {data[row * kDataBlockFloats]}; }
};

namespace detail {

struct NoOperand {};

// What one instruction covers: `repeats` runs of `lanes` values from (row, col) on.
struct Strip {
    uint32_t row;
    uint32_t col;
    uint32_t repeats;
    uint32_t lanes;
    bool flat;  // the runs follow each other; otherwise each is in a row of its own

    template <typename T>
    __aicore__ inline LocalTensor<T> Start(const Rows<T>& x) const {
        return x.data[row * x.pitch + col];
    }

    template <typename T>
    __aicore__ inline uint32_t Stride(const Rows<T>& x) const {
        return (flat ? kLanes : x.pitch) * sizeof(T) / kDataBlockBytes;
    }

    template <typename D, typename S>
    __aicore__ inline AscendC::UnaryRepeatParams Unary(const Rows<D>& dst, const Rows<S>& src) const {
        AscendC::UnaryRepeatParams params;
        params.dstRepStride = Stride(dst);
        params.srcRepStride = Stride(src);
        return params;
    }
};

template <Op op, typename T>
__aicore__ inline void IssueBinary(const Strip& s, const Rows<T>& dst, const Rows<T>& a, const LocalTensor<T>& b,
                                   uint32_t dataBlockStride, uint32_t repeatStride) {
    AscendC::BinaryRepeatParams params;
    params.dstRepStride = s.Stride(dst);
    params.src0RepStride = s.Stride(a);
    params.src1RepStride = repeatStride;
    params.src1BlkStride = dataBlockStride;
    const uint64_t mask = s.lanes;
    if constexpr (op == Op::kAdd) {
        AscendC::Add(s.Start(dst), s.Start(a), b, mask, s.repeats, params);
    } else if constexpr (op == Op::kSub) {
        AscendC::Sub(s.Start(dst), s.Start(a), b, mask, s.repeats, params);
    } else if constexpr (op == Op::kMul) {
        AscendC::Mul(s.Start(dst), s.Start(a), b, mask, s.repeats, params);
    } else if constexpr (op == Op::kDiv) {
        AscendC::Div(s.Start(dst), s.Start(a), b, mask, s.repeats, params);
    } else {
        static_assert(op == Op::kMax);
        AscendC::Max(s.Start(dst), s.Start(a), b, mask, s.repeats, params);
    }
}

template <Op op, typename T>
__aicore__ inline void Issue(const Strip& s, const Rows<T>& dst, const Rows<T>& a, const Rows<T>& b) {
    IssueBinary<op>(s, dst, a, s.Start(b), 1, s.Stride(b));
}

template <Op op, typename T>
__aicore__ inline void Issue(const Strip& s, const Rows<T>& dst, const Rows<T>& a, const PerRow<T>& b) {
    IssueBinary<op>(s, dst, a, b.From(s.row).data, 0, 1);
}

template <Op op, typename T>
__aicore__ inline void Issue(const Strip& s, const Rows<T>& dst, const Rows<T>& a, const T& number) {
    const uint64_t mask = s.lanes;
    if constexpr (op == Op::kAdd) {
        AscendC::Adds(s.Start(dst), s.Start(a), number, mask, s.repeats, s.Unary(dst, a));
    } else if constexpr (op == Op::kMul) {
        AscendC::Muls(s.Start(dst), s.Start(a), number, mask, s.repeats, s.Unary(dst, a));
    } else if constexpr (op == Op::kMax) {
        AscendC::Maxs(s.Start(dst), s.Start(a), number, mask, s.repeats, s.Unary(dst, a));
    } else if constexpr (op == Op::kMin) {
        AscendC::Mins(s.Start(dst), s.Start(a), number, mask, s.repeats, s.Unary(dst, a));
    } else if constexpr (op == Op::kShiftLeft) {
        AscendC::ShiftLeft(s.Start(dst), s.Start(a), number, mask, s.repeats, s.Unary(dst, a));
    } else if constexpr (op == Op::kShiftRight) {
        AscendC::ShiftRight(s.Start(dst), s.Start(a), number, mask, s.repeats, s.Unary(dst, a));
    } else {
        static_assert(op == Op::kFill);
        AscendC::Duplicate(s.Start(dst), number, mask, s.repeats, 1, s.Stride(dst));
    }
}

template <Op op, typename D, typename S>
__aicore__ inline void Issue(const Strip& s, const Rows<D>& dst, const Rows<S>& a, const NoOperand&) {
    const uint64_t mask = s.lanes;
    if constexpr (op == Op::kExp) {
        AscendC::Exp(s.Start(dst), s.Start(a), mask, s.repeats, s.Unary(dst, a));
    } else if constexpr (op == Op::kLn) {
        AscendC::Ln(s.Start(dst), s.Start(a), mask, s.repeats, s.Unary(dst, a));
    } else if constexpr (op == Op::kAbs) {
        AscendC::Abs(s.Start(dst), s.Start(a), mask, s.repeats, s.Unary(dst, a));
    } else {
        static_assert(op == Op::kCast);
        const auto rounding = sizeof(D) > sizeof(S) ? AscendC::RoundMode::CAST_NONE : AscendC::RoundMode::CAST_RINT;
        AscendC::Cast(s.Start(dst), s.Start(a), rounding, mask, s.repeats, s.Unary(dst, a));
    }
}

template <typename T>
__aicore__ inline bool Flattens(const Rows<T>& x) {
    return x.Dense();
}

template <typename T>
__aicore__ inline bool Flattens(const PerRow<T>&) {
    return false;
}

template <typename T>
__aicore__ inline bool Flattens(const T&) {
    return true;
}

}  // namespace detail

// As Apply, for a result that the next instruction does not touch.
template <Op op, typename D, typename S, typename Operand>
__aicore__ inline void Start(const Rows<D>& dst, const Rows<S>& a, const Operand& b) {
    if (dst.Dense() && a.Dense() && detail::Flattens(b)) {
        const uint32_t count = dst.rows * dst.cols;
        for (uint32_t done = 0; done < count;) {
            const uint32_t lanes = Least(count - done, kLanes);
            const uint32_t repeats = Within((count - done) / kLanes, 1u, kMaxRepeats);
            detail::Issue<op>(detail::Strip{0, done, repeats, lanes, true}, dst, a, b);
            done += repeats * lanes;
        }
    } else {
        for (uint32_t row = 0; row < dst.rows; row += kMaxRepeats) {
            const uint32_t repeats = Least(dst.rows - row, kMaxRepeats);
            for (uint32_t col = 0; col < dst.cols; col += kLanes) {
                detail::Issue<op>(detail::Strip{row, col, repeats, Least(dst.cols - col, kLanes), false}, dst, a, b);
            }
        }
    }
}

// dst = a `op` b, where b is Rows, PerRow or a number. `dst` may be `a`.
template <Op op, typename D, typename S, typename Operand>
__aicore__ inline void Apply(const Rows<D>& dst, const Rows<S>& a, const Operand& b) {
    Start<op>(dst, a, b);
    AscendC::PipeBarrier<PIPE_V>();
}

// x = x `op` b
template <Op op, typename T, typename Operand>
__aicore__ inline void Update(const Rows<T>& x, const Operand& b) {
    Apply<op>(x, x, b);
}

// x = op(x)
template <Op op>
__aicore__ inline void Update(const Rows<float>& x) {
    Apply<op>(x, x, detail::NoOperand{});
}

template <typename T>
__aicore__ inline void Fill(const Rows<T>& dst, T value) {
    Apply<Op::kFill>(dst, dst, value);
}

// Between float and any floating type.
template <typename D, typename S>
__aicore__ inline void Convert(const Rows<D>& dst, const Rows<S>& src) {
    if constexpr (sizeof(D) == sizeof(S)) {
        Apply<Op::kMul>(dst, src, 1.0f);
    } else {
        Apply<Op::kCast>(dst, src, detail::NoOperand{});
    }
}

// `perRow` needs room for the vector's length rounded up to 8, in DataBlocks.
template <typename T>
__aicore__ inline PerRow<T> Spread(const LocalTensor<T>& perRow, const Rows<T>& vector) {
    AscendC::Brcb(perRow, vector.data, DivUp(vector.cols, kDataBlockFloats), AscendC::BrcbRepeatParams(1, 8));
    AscendC::PipeBarrier<PIPE_V>();
    return {perRow};
}

// The maximum or the sum of each row, where a row is at most one repeat.
template <Op op>
__aicore__ inline void ReduceNarrow(const Rows<float>& vector, const Rows<float>& x) {
    const int32_t mask = x.cols;
    const int32_t stride = x.pitch / kDataBlockFloats;
    if constexpr (op == Op::kMax) {
        AscendC::WholeReduceMax(vector.data, x.data, mask, x.rows, 1, 1, stride,
                                AscendC::ReduceOrder::ORDER_ONLY_VALUE);
    } else {
        static_assert(op == Op::kAdd);
        AscendC::WholeReduceSum(vector.data, x.data, mask, x.rows, 1, 1, stride);
    }
    AscendC::PipeBarrier<PIPE_V>();
}

// Of each DataBlock of `count` floats, which fill whole repeats.
template <Op op>
__aicore__ inline void ReduceBlocks(const LocalTensor<float>& dst, const LocalTensor<float>& src, uint32_t count) {
    if constexpr (op == Op::kMax) {
        AscendC::BlockReduceMax(dst, src, count / kLanes, kLanes, 1, 1, kLanes / kDataBlockFloats);
    } else {
        static_assert(op == Op::kAdd);
        AscendC::BlockReduceSum(dst, src, count / kLanes, kLanes, 1, 1, kLanes / kDataBlockFloats);
    }
    AscendC::PipeBarrier<PIPE_V>();
}

// Of each row. `x` is dense, and its rows are 1 to 8 whole repeats. `scratch` needs 9/64 of its
// size. Both ways add in the same binary tree, but a whole repeat takes seven times as long as its DataBlocks do.
template <Op op>
__aicore__ inline void Reduce(const Rows<float>& vector, const Rows<float>& x, const LocalTensor<float>& scratch) {
    const uint32_t cols = x.cols / kDataBlockFloats;
    ReduceBlocks<op>(scratch, x.data, x.rows * x.cols);
    if (cols == kLanes && x.rows % kDataBlockFloats == 0) {
        const LocalTensor<float> blocks = scratch[x.rows * kLanes];
        ReduceBlocks<op>(blocks, scratch, x.rows * kLanes);
        ReduceBlocks<op>(vector.data, blocks, x.rows * kDataBlockFloats);
        return;
    }
    ReduceNarrow<op>(vector, Rows<float>{scratch, x.rows, cols, cols});
}

// Given its first row, makes every row of `x` the one before it plus `step`.
template <typename T>
__aicore__ inline void Progress(const Rows<T>& x, T step) {
    for (uint32_t done = 1; done < x.rows; done *= 2, step += step) {
        const uint32_t count = Least(done, x.rows - done);
        Apply<Op::kAdd>(x.Slice(done, count), x.Slice(0, count), step);
    }
}

}  // namespace npo
