// What every operator needs of torch_npu: its tensors as kernel arguments, the core counts, and the task queue.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <functional>
#include <optional>

#include "launch.h"
#include "tiling.h"

namespace npo {

using MaybeTensor = std::optional<at::Tensor>;

// An axis of size 1 gets stride 0, which is how a single scale or one head of a bias broadcasts.
NpoTensor Describe(const char* name, const at::Tensor& x);
NpoTensor Describe(const char* name, const MaybeTensor& x);

// Kernels count tokens, heads and channels in 32 bits. Only offsets have 64.
uint32_t Count(const char* what, int64_t count);

// The tokens that a row of a block table holds.
int32_t Capacity(const at::Tensor& table, const at::Tensor& cache);

// Makes a tensor's device the current one for as long as it lives.
class Device {
public:
    explicit Device(const at::Tensor& x);

    uint32_t CubeCores() const;
    uint32_t VectorCores() const;

    // `launch` gets the current stream. It runs later, on the queue's thread, and is kept until it has.
    void Enqueue(const char* name, std::function<int(void*)> launch) const;

private:
    c10::DeviceGuard guard_;
    c10::DeviceIndex index_;
};

}  // namespace npo
