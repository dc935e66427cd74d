// Arithmetic, arguments as tensors, and on-chip buffers.
//
// The kernels place their own buffers and set their own events (AscendC's "static tensor" style), and they rely on no
// synchronization that the compiler might add.
#pragma once

#include "../arguments.h"
#include "kernel_operator.h"

namespace npo {

using AscendC::GlobalTensor;
using AscendC::HardEvent;
using AscendC::LocalTensor;
using AscendC::TPosition;

template <typename T>
__aicore__ inline T Least(T a, T b) {
    return a < b ? a : b;
}

template <typename T>
__aicore__ inline T Most(T a, T b) {
    return a < b ? b : a;
}

template <typename T>
__aicore__ inline T Within(T x, T low, T high) {
    return Least(Most(x, low), high);
}

template <typename T>
__aicore__ inline T DivUp(T a, T b) {
    return (a + b - 1) / b;
}

__aicore__ inline uint32_t PadTo(uint32_t a, uint32_t multiple) {
    return DivUp(a, multiple) * multiple;
}

// Items first..first+count-1.
struct Range {
    uint32_t first;
    uint32_t count;
};

// Part `index` of `parts` nearly equal ones. Earlier parts are the larger.
__aicore__ inline Range EvenPart(uint32_t items, uint32_t index, uint32_t parts) {
    const uint32_t each = items / parts;
    const uint32_t extra = items % parts;
    return {index * each + Least(index, extra), each + (index < extra ? 1 : 0)};
}

__aicore__ inline Range OwnPart(uint32_t items) {
    return EvenPart(items, AscendC::GetBlockIdx(), AscendC::GetBlockNum());
}

__aicore__ inline bool Given(const NpoTensor& x) {
    return x.dtype != kAbsent;
}

template <typename T>
__aicore__ inline GlobalTensor<T> Global(const NpoTensor& x) {
    GlobalTensor<T> tensor;
    tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(x.address), x.span / sizeof(T));
    return tensor;
}

// One of the few floats that steer a kernel: a scale, a slope or a sink.
__aicore__ inline float ReadFloat(const NpoTensor& x, int64_t index) {
    return Global<float>(x).GetValue(index * x.stride[0]);
}

// A table, or lengths, slots or positions. They are read through the scalar cache, because cube cores have no UB.
// That is safe: no kernel writes them.
class Indices {
public:
    __aicore__ inline explicit Indices(const NpoTensor& x)
        : narrow_(Global<int32_t>(x)), wide_(Global<int64_t>(x)), x_(x) {}

    __aicore__ inline int64_t At(int64_t row, int64_t col = 0) const {
        const int64_t offset = row * x_.stride[0] + col * x_.stride[1];
        if (x_.dtype == kInt64) {
            return wide_.GetValue(offset);
        }
        const int32_t value = narrow_.GetValue(offset);
        return x_.dtype == kInt32 ? static_cast<int64_t>(value) : static_cast<int64_t>(static_cast<uint32_t>(value));
    }

    // The rows between two offsets, or none if those go backwards, start before `taken` or pass `rows`.
    __aicore__ inline Range Between(int64_t index, uint32_t taken, uint32_t rows) const {
        const int64_t start = At(index);
        const int64_t stop = At(index + 1);
        if (start < taken || stop < start || stop > rows) {
            return {taken, 0};
        }
        return {static_cast<uint32_t>(start), static_cast<uint32_t>(stop - start)};
    }

private:
    GlobalTensor<int32_t> narrow_;
    GlobalTensor<int64_t> wide_;
    const NpoTensor& x_;
};

// What the event's second pipe does from here on waits for all that its first pipe was given so far.
template <HardEvent event>
__aicore__ inline void Fence() {
    constexpr int32_t kFenceId = 5;
    AscendC::SetFlag<event>(kFenceId);
    AscendC::WaitFlag<event>(kFenceId);
}

// Hands out one on-chip memory from its start.
class Arena {
public:
    __aicore__ inline explicit Arena(TPosition position) : position_(position) {}

    template <typename T>
    __aicore__ inline LocalTensor<T> Take(uint32_t count) {
        return LocalTensor<T>(position_, Reserve(count * sizeof(T)), count);
    }

    __aicore__ inline uint32_t Reserve(uint32_t bytes) {
        const uint32_t address = used_;
        used_ += PadTo(bytes, kDataBlockBytes);
        return address;
    }

    __aicore__ inline TPosition Position() const { return position_; }

private:
    TPosition position_;
    uint32_t used_ = 0;
};

// Buffers that are filled in turn. `freed` leads from the pipe that reads a slot last to the pipe that refills it,
// and slot i has that event's id firstId + i.
template <HardEvent freed>
class Ring {
public:
    __aicore__ inline Ring(Arena& arena, uint32_t slots, uint32_t slotBytes, uint32_t firstId = 0)
        : position_(arena.Position()),
          base_(arena.Reserve(slots * slotBytes)),
          slots_(slots),
          slotBytes_(slotBytes),
          firstId_(firstId) {
        for (uint32_t slot = 0; slot < slots_; ++slot) {
            Release(slot);
        }
    }

    __aicore__ inline uint32_t Acquire() {
        const uint32_t slot = next_;
        next_ = next_ + 1 == slots_ ? 0 : next_ + 1;
        AscendC::WaitFlag<freed>(firstId_ + slot);
        return slot;
    }

    template <typename T>
    __aicore__ inline LocalTensor<T> At(uint32_t slot) const {
        return LocalTensor<T>(position_, base_ + slot * slotBytes_, slotBytes_ / sizeof(T));
    }

    __aicore__ inline void Release(uint32_t slot) { AscendC::SetFlag<freed>(firstId_ + slot); }

    // An event that is still set when the kernel ends would reach the next kernel.
    __aicore__ inline void Close() {
        for (uint32_t slot = 0; slot < slots_; ++slot) {
            Acquire();
        }
    }

private:
    TPosition position_;
    uint32_t base_;
    uint32_t slots_;
    uint32_t slotBytes_;
    uint32_t firstId_;
    uint32_t next_ = 0;
};

// Runs Kernel<T> for the floating type that `dtype` names.
template <template <typename> class Kernel, typename Args>
__aicore__ inline void RunFloating(int64_t dtype, const Args& args) {
    if (dtype == kFloat16) {
        Kernel<half>(args).Run();
    } else if (dtype == kBFloat16) {
        Kernel<bfloat16_t>(args).Run();
    } else {
        Kernel<float>(args).Run();
    }
}

}  // namespace npo
