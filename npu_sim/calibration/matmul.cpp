// The pattern of asc-devkit's matmul_basic_api_high_performance example: tiles of 128 x 256, 64 deep at a time, with
// 512 columns of A and 256 of B in each L1 buffer.
//
// The model lacks three things that it uses. A plain load of as many bytes stands for its 3D load of A, the result
// leaves as floats and not as halves, and an event stands for the unit flag between the cube and Fixpipe.
#include <algorithm>

#include "examples.h"

namespace calibration {
namespace {

constexpr uint32_t kSide = 8192;
constexpr uint32_t kRows = 128;
constexpr uint32_t kCols = 256;
constexpr uint32_t kDepth = 64;
constexpr uint32_t kLeftDepth = 512;
constexpr uint32_t kRightDepth = 256;
constexpr uint64_t kMatrixBytes = 2 * kSide * kSide;

struct Matmul {
    PingPong<HardEvent::MTE1_MTE2, half> left{TPosition::A1, 0, kRows* kLeftDepth};
    PingPong<HardEvent::MTE1_MTE2, half> right{TPosition::A1, 255 << 10, kCols* kRightDepth, 2};
    PingPong<HardEvent::M_MTE1, half> operands{TPosition::A2, 0, 16384};
    LocalTensor<half> l0b{TPosition::B2, 0, kCols* kDepth};
    LocalTensor<float> sums{TPosition::CO1, 0, kRows* kCols};

    void Tile(uint32_t row, uint32_t col) {
        LocalTensor<half> a, b;
        for (uint32_t k = 0; k < kSide; k += kDepth) {
            if (k % kLeftDepth == 0) {
                a = left.Acquire();
                ToL1(a, At<half>(kTensors, kMatrixBytes)[row * kSide + k], kRows, kLeftDepth, kSide);
            }
            if (k % kRightDepth == 0) {
                b = right.Acquire();
                ToL1(b, At<half>(kTensors + kMatrixBytes, kMatrixBytes)[col * kSide + k], kCols, kRightDepth, kSide);
                Fence<HardEvent::MTE2_MTE1>();
            }
            const LocalTensor<half> l0a = operands.Acquire();
            LoadData(l0a, a, {kRows * kDepth / 256, 1});
            for (uint32_t i = 0; i < kDepth / 16; ++i) {
                LoadData(l0b, b, {kCols / 16, 1});
            }
            if ((k + kDepth) % kLeftDepth == 0) {
                left.Release();
            }
            if ((k + kDepth) % kRightDepth == 0) {
                right.Release();
            }
            Fence<HardEvent::MTE1_M>();
            Mmad(sums, l0a, l0b, {kRows, kCols, kDepth, k == 0});
            operands.Release();
        }
        Fence<HardEvent::M_FIX>();
        const auto result = At<float>(kTensors + 2 * kMatrixBytes, 2 * kMatrixBytes);
        Fixpipe(result[row * kSide + col], sums, {kCols, kRows, kRows, kSide});
        Fence<HardEvent::FIX_M>();
    }
};

}  // namespace

// The cores form a grid of 4 x 6, whose last column has a third of the others' work.
void MatmulKernel(uint32_t rounds) {
    if ASCEND_IS_AIV {
        return;
    }
    Matmul matmul;
    const uint32_t ownRows = kSide / 4 / rounds;
    const uint32_t firstCol = GetBlockIdx() / 4 * 1536;
    for (uint32_t round = 0; round < rounds; ++round) {
        for (uint32_t col = firstCol; col < std::min(firstCol + 1536, kSide); col += kCols) {
            for (uint32_t row = 0; row < ownRows; row += kRows) {
                matmul.Tile((4 * round + GetBlockIdx() % 4) * ownRows + row, col);
            }
        }
    }
}

}  // namespace calibration
