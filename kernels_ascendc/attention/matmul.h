// Matrix products on a cube core: from global memory through L1 and L0, and back.
#pragma once

#include "../common/base.h"

namespace npo {

constexpr uint32_t kFractalBytes = 512;
constexpr uint32_t kMaxProductSide = 128;  // two such squares of floats fill L0C

// A matrix in L1, as fractals of 16 rows by 32 bytes.
template <typename T>
struct L1Matrix {
    static constexpr uint32_t kWidth = kDataBlockBytes / sizeof(T);  // columns of a fractal
    static constexpr uint32_t kFractal = kFractalBytes / sizeof(T);

    LocalTensor<T> data;
    uint32_t rowStep;  // fractals from one to the one below it
    uint32_t colStep;  // and to the one on its right

    // Fractals run down the columns (NZ), so any run of rows is loaded by one instruction.
    __aicore__ static inline L1Matrix ByColumns(const LocalTensor<T>& data, uint32_t rows) {
        return {data, 1, DivUp(rows, kCubeSide)};
    }

    // Fractals run along the rows (ZZ), which is the only order that floats can be transposed from.
    __aicore__ static inline L1Matrix ByRows(const LocalTensor<T>& data, uint32_t cols) {
        return {data, cols / kWidth, 1};
    }

    // `col` starts a fractal.
    __aicore__ inline LocalTensor<T> At(uint32_t row, uint32_t col) const {
        return data[(row / kCubeSide * rowStep + col / kWidth * colStep) * kFractal + row % kCubeSide * kWidth];
    }

    // Fills `rows` rows from (row, col) on, each `spacing` after the last. The final fractal is padded with zeros.
    __aicore__ inline void Load(uint32_t row, uint32_t col, uint32_t rows, uint32_t cols, const GlobalTensor<T>& source,
                                int64_t offset, int64_t stride, uint32_t spacing = 1) const {
        constexpr int64_t kMaxStride = 65535;
        const bool strided = stride >= cols && stride <= kMaxStride;
        AscendC::Nd2NzParams params;
        params.ndNum = 1;
        params.dValue = cols;
        params.srcDValue = strided ? stride : cols;
        params.dstNzC0Stride = colStep * kCubeSide;
        params.dstNzNStride = spacing;
        for (uint32_t done = 0, run = 0; done < rows; done += run) {
            const uint32_t at = row + done * spacing;
            run = strided ? rows - done : 1;
            if (rowStep != 1) {
                run = Least(run, kCubeSide - at % kCubeSide);
            }
            params.nValue = run;
            AscendC::DataCopy(At(at, col), source[offset + done * stride], params);
        }
    }
};

// Builds one product of at most 128 x 128 at a time in L0C. L0A, L0B and L0C each have ping-pong buffers.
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

    __aicore__ inline void Begin(uint32_t m, uint32_t n) {
        m_ = m;
        n_ = n;
        empty_ = true;
        result_ = results_.Acquire();
    }

    // Adds a[:, :k] b[:n, :k]^T.
    __aicore__ inline void AddTransposed(const L1Matrix<T>& a, const L1Matrix<T>& b, uint32_t k) {
        const uint32_t across = DivUp(n_, kCubeSide);
        for (uint32_t done = 0; done < k; done += kDepth) {
            const uint32_t depth = Least(kDepth, k - done);
            const uint32_t slot = LoadLeft(a, done, depth);
            const uint32_t deep = DivUp(depth, kWidth);
            if (b.rowStep == 1 && b.colStep == across) {  // L1 already has L0B's order
                LoadFractals(Right(slot), b.At(0, done), deep * across, 1, false);
            } else {
                for (uint32_t i = 0; i < deep; ++i) {
                    LoadFractals(Right(slot)[i * across * kFractal], b.At(0, done + i * kWidth), across, b.rowStep,
                                 false);
                }
            }
            Multiply(slot, depth);
        }
    }

    // Adds a[:, aCol : aCol + k] b[:k, bCol : bCol + n].
    __aicore__ inline void Add(const L1Matrix<T>& a, uint32_t aCol, const L1Matrix<T>& b, uint32_t bCol, uint32_t k) {
        const uint32_t across = DivUp(n_, kCubeSide);
        for (uint32_t done = 0; done < k; done += kDepth) {
            const uint32_t depth = Least(kDepth, k - done);
            const uint32_t slot = LoadLeft(a, aCol + done, depth);
            for (uint32_t row = 0; row < depth; row += kCubeSide) {
                const LocalTensor<T> dst = Right(slot)[row * across * kCubeSide];
                if constexpr (sizeof(T) == sizeof(float)) {
                    AscendC::LoadData2dTransposeParams params;  // 16 x 16 squares, each two fractals deep in L0B
                    params.repeatTimes = across;
                    params.srcStride = 1;
                    params.dstFracGap = across - 1;
                    AscendC::LoadDataWithTranspose(dst, b.At(done + row, bCol), params);
                } else {
                    LoadFractals(dst, b.At(done + row, bCol), across, b.colStep, true);
                }
            }
            Multiply(slot, depth);
        }
    }

    // Writes whole groups of 16 columns.
    __aicore__ inline void End(const GlobalTensor<float>& dst, uint32_t rows, uint32_t pitch) {
        Fence<HardEvent::M_FIX>();
        AscendC::FixpipeParamsV220 params;
        params.nSize = PadTo(n_, kCubeSide);
        params.mSize = rows;
        params.srcStride = PadTo(m_, kCubeSide);
        params.dstStride = pitch;
        params.deqScalar = 0;
        AscendC::Fixpipe(dst, results_.template At<float>(result_), params);
        results_.Release(result_);
    }

    __aicore__ inline void Close() {
        operands_.Close();
        results_.Close();
    }

private:
    static constexpr uint32_t kOperandBytes = 32 * 1024;
    static constexpr uint32_t kResultBytes = 64 * 1024;
    static constexpr uint32_t kDepth = kOperandBytes / kMaxProductSide / sizeof(T);
    static constexpr uint32_t kWidth = L1Matrix<T>::kWidth;
    static constexpr uint32_t kFractal = L1Matrix<T>::kFractal;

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

    __aicore__ inline uint32_t LoadLeft(const L1Matrix<T>& a, uint32_t col, uint32_t depth) {
        const uint32_t slot = operands_.Acquire();
        const uint32_t deep = DivUp(depth, kWidth);
        for (uint32_t row = 0; row < m_; row += kCubeSide) {
            LoadFractals(operands_.template At<T>(slot)[row * deep * kWidth], a.At(row, col), deep, a.colStep, false);
        }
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
