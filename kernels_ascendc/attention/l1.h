// Matrices in a cube core's L1, and DMA into them.
#pragma once

#include "../common/base.h"

namespace npo {

constexpr uint32_t kFractalBytes = 512;

// A matrix as fractals of 16 rows by 32 bytes.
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

    // Fractals run along the rows (ZZ). That is L0A's order, and the only one that floats can be transposed from.
    __aicore__ static inline L1Matrix ByRows(const LocalTensor<T>& data, uint32_t cols) {
        return {data, DivUp(cols, kWidth), 1};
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
        params.dValue = cols;
        params.srcDValue = strided ? stride : cols;
        params.dstNzC0Stride = colStep * kCubeSide;
        params.dstNzNStride = spacing;
        for (uint32_t done = 0; done < rows;) {
            const uint32_t at = row + done * spacing;
            uint32_t run = strided ? rows - done : 1;
            uint32_t runs = 1;
            if (rowStep != 1 && run > 1) {  // a run ends with its row of fractals, but like runs go together
                run = Least(run, DivUp(kCubeSide - at % kCubeSide, spacing));
                runs = run * spacing == kCubeSide && run * stride <= kMaxStride ? (rows - done) / run : 1;
            }
            params.nValue = run;
            params.ndNum = runs;
            params.srcNdMatrixStride = runs > 1 ? run * stride : 0;
            params.dstNzMatrixStride = runs > 1 ? rowStep * kFractal : 0;
            AscendC::DataCopy(At(at, col), source[offset + done * stride], params);
            done += runs * run;
        }
    }
};

// A product's left operand, as panels of columns. Each is in L0A's order, so that one instruction takes it there.
template <typename T>
struct LeftMatrix {
    LocalTensor<T> data;
    uint32_t height;
    uint32_t width;
    uint32_t panelCols;

    // `col` starts a panel.
    __aicore__ inline L1Matrix<T> Panel(uint32_t col) const {
        return L1Matrix<T>::ByRows(data[PadTo(height, kCubeSide) * col], Least(panelCols, width - col));
    }

    // As L1Matrix's.
    __aicore__ inline void Load(uint32_t row, uint32_t col, uint32_t rows, uint32_t cols, const GlobalTensor<T>& source,
                                int64_t offset, int64_t stride, uint32_t spacing = 1) const {
        if (height <= kCubeSide) {  // the panels are then one row of fractals
            L1Matrix<T>::ByColumns(data, height).Load(row, col, rows, cols, source, offset, stride, spacing);
            return;
        }
        for (uint32_t done = 0, run = 0; done < cols; done += run) {
            const uint32_t within = (col + done) % panelCols;
            run = Least(cols - done, panelCols - within);
            Panel(col + done - within).Load(row, within, rows, run, source, offset + done, stride, spacing);
        }
    }
};

}  // namespace npo
