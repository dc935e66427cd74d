// Our kernels for the access patterns of programs whose times on a 910B are published. They are only ever run dry: they
// have those programs' instructions, sizes and synchronization, and compute nothing.
#pragma once

#include "kernel_operator.h"

namespace calibration {

using namespace AscendC;

constexpr uint64_t kTensors = uint64_t{1} << 40;  // addresses that nothing follows
constexpr uint64_t kWorkspace = uint64_t{2} << 40;
constexpr uint64_t kWorkspaceBytes = 16 << 20;

// A matrix of 12288 rows of halves, read in tiles by all cores of a kind.
struct Copy {
    bool toL1;
    uint32_t width;
    uint32_t tileRows;
    uint32_t tileCols;
    uint32_t strips = 1;  // of columns, each of which is read `passes` times before the next
    uint32_t passes = 1;
};

void CopyKernel(const Copy& copy);

// 8192 x 8192 x 8192 on 24 cube cores, each of which takes `rounds` blocks of the result.
void MatmulKernel(uint32_t rounds);

// 128 queries of size 128 on each cube core and its vector cores, with `keys` keys that are in L2.
void FlashKernel(uint32_t keys);

template <typename T>
GlobalTensor<T> At(uint64_t address, uint64_t bytes) {
    GlobalTensor<T> x;
    x.SetGlobalBuffer(reinterpret_cast<T*>(address), bytes / sizeof(T));
    return x;
}

template <HardEvent event>
void Fence() {
    SetFlag<event>(5);
    WaitFlag<event>(5);
}

// Two buffers, whose events have the ids `firstId` and the next.
template <HardEvent freed, typename T>
class PingPong {
public:
    PingPong(TPosition position, uint32_t address, uint32_t count, int32_t firstId = 0)
        : both_(position, address, 2 * count), count_(count), firstId_(firstId) {
        SetFlag<freed>(firstId);
        SetFlag<freed>(firstId + 1);
    }

    ~PingPong() {
        Acquire();
        Acquire();
    }

    LocalTensor<T> Acquire() {
        WaitFlag<freed>(firstId_ + (side_ ^= 1));
        return both_[side_ * count_];
    }

    void Release() { SetFlag<freed>(firstId_ + side_); }

private:
    LocalTensor<T> both_;
    uint32_t count_;
    int32_t firstId_;
    int32_t side_ = 1;
};

inline void ToL1(const LocalTensor<half>& dst, const GlobalTensor<half>& src, uint32_t rows, uint32_t cols,
                 uint32_t stride) {
    Nd2NzParams params;
    params.ndNum = params.dstNzNStride = 1;
    params.nValue = params.dstNzC0Stride = rows;
    params.dValue = cols;
    params.srcDValue = stride;
    DataCopy(dst, src, params);
}

}  // namespace calibration
