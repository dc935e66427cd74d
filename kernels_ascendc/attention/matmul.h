// Matrix products on a cube core: from L1 through L0 to global memory.
#pragma once

#include "l1.h"

namespace npo {

// Builds one product of at most 128 rows at a time in L0C. L0A, L0B and L0C each have ping-pong buffers.
template <typename T>
class Multiplier {
public:
    __aicore__ inline Multiplier()
        : l0a_(TPosition::A2),
          l0c_(TPosition::CO1),
          operands_(l0a_, 2, kOperandBytes),
          results_(l0c_, 2, kResultBytes) {
        if constexpr (sizeof(T) == sizeof(float)) {
            AscendC::SetHF32Mode(false);
        }
    }

    // The most that n can be: 128, or 256 where `a` has few rows and narrow panels.
    __aicore__ static inline uint32_t MostCols(const LeftMatrix<T>& a) {
        return a.height <= kMaxTileRows / 2 && a.panelCols * sizeof(T) < kPanelBytes ? 256 : 128;
    }

    __aicore__ inline void Begin(uint32_t m, uint32_t n) {
        m_ = m;
        n_ = n;
        empty_ = true;
        result_ = results_.Acquire();
    }

    // Adds a b[:, bCol : bCol + a.width]^T, where `b` has n rows and is ByColumns: that is L0B's order.
    __aicore__ inline void AddTransposed(const LeftMatrix<T>& a, const L1Matrix<T>& b, uint32_t bCol) {
        for (uint32_t done = 0; done < a.width; done += a.panelCols) {
            const uint32_t depth = Least(a.panelCols, a.width - done);
            const uint32_t slot = LoadLeft(a, done, depth);
            LoadFractals(Right(slot), b.At(0, bCol + done), DivUp(depth, kWidth) * b.colStep, 1, false);
            Multiply(slot, depth);
        }
    }

    // Adds a[:, aCols] b[:aCols.count, bCol : bCol + n], where `aCols` are whole panels. Floats must be ByRows.
    __aicore__ inline void Add(const LeftMatrix<T>& a, const Range& aCols, const L1Matrix<T>& b, uint32_t bCol) {
        const uint32_t across = DivUp(n_, kCubeSide);
        for (uint32_t done = 0; done < aCols.count; done += a.panelCols) {
            const uint32_t depth = Least(a.panelCols, aCols.count - done);
            const uint32_t slot = LoadLeft(a, aCols.first + done, depth);
            for (uint32_t row = 0, rows = kCubeSide; row < depth; row += rows) {
                const LocalTensor<T> dst = Right(slot)[row * across * kCubeSide];
                if constexpr (sizeof(T) == sizeof(float)) {
                    AscendC::LoadData2dTransposeParams params;  // 16 x 16 squares, each two fractals deep in L0B
                    params.repeatTimes = across;
                    params.srcStride = 1;
                    params.dstFracGap = across - 1;
                    AscendC::LoadDataWithTranspose(dst, b.At(done + row, bCol), params);
                } else {
                    rows = b.rowStep == across * b.colStep ? depth : kCubeSide;  // evenly spaced, all go at once
                    LoadFractals(dst, b.At(done + row, bCol), DivUp(rows, kCubeSide) * across, b.colStep, true);
                }
            }
            Multiply(slot, depth);
        }
    }

    // Writes some rows of the product to the same rows of `dst`, in whole groups of 16 columns.
    __aicore__ inline void End(const GlobalTensor<float>& dst, const Range& rows, uint32_t pitch) {
        Fence<HardEvent::M_FIX>();
        AscendC::FixpipeParamsV220 params;
        params.nSize = PadTo(n_, kCubeSide);
        params.mSize = rows.count;
        params.srcStride = PadTo(m_, kCubeSide);
        params.dstStride = pitch;
        params.deqScalar = 0;
        AscendC::Fixpipe(dst[rows.first * pitch], results_.template At<float>(result_)[rows.first * kCubeSide], params);
        results_.Release(result_);
    }

    __aicore__ inline void Close() {
        operands_.Close();
        results_.Close();
    }

private:
    static constexpr uint32_t kOperandBytes = kMaxTileRows * kPanelBytes;
    static constexpr uint32_t kResultBytes = 64 * 1024;
    static constexpr uint32_t kWidth = L1Matrix<T>::kWidth;

    __aicore__ inline void LoadFractals(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint32_t count,
                                        uint32_t step, bool transposed) {
        AscendC::LoadData2DParams params;
        params.repeatTimes = count;
        params.srcStride = step;
        params.ifTranspose = transposed;
        AscendC::LoadData(dst, src, params);
    }

    // A slot of L0B is free whenever the same slot of L0A is.
    __aicore__ inline LocalTensor<T> Right(uint32_t slot) const {
        return LocalTensor<T>(TPosition::B2, slot * kOperandBytes, kOperandBytes / sizeof(T));
    }

    __aicore__ inline uint32_t LoadLeft(const LeftMatrix<T>& a, uint32_t col, uint32_t depth) {
        const uint32_t slot = operands_.Acquire();
        const uint32_t fractals = DivUp(m_, kCubeSide) * DivUp(depth, kWidth);
        LoadFractals(operands_.template At<T>(slot), a.Panel(col).data, fractals, 1, false);
        return slot;
    }

    __aicore__ inline void Multiply(uint32_t slot, uint32_t depth) {
        Fence<HardEvent::MTE1_M>();
        if (!empty_ && (m_ / kCubeSide) * (n_ / kCubeSide) < 10) {  // only larger products are ordered by the hardware
            AscendC::PipeBarrier<PIPE_M>();
        }
        AscendC::MmadParams params;
        params.m = m_;
        params.n = n_;
        params.k = depth;
        params.cmatrixInitVal = empty_;
        AscendC::Mmad(results_.template At<float>(result_), operands_.template At<T>(slot), Right(slot), params);
        operands_.Release(slot);
        empty_ = false;
    }

    Arena l0a_;
    Arena l0c_;
    Ring<HardEvent::M_MTE1> operands_;
    Ring<HardEvent::FIX_M> results_;
    uint32_t m_ = 0;
    uint32_t n_ = 0;
    uint32_t result_ = 0;
    bool empty_ = true;
};

}  // namespace npo
