// The arguments of the kernels that take tokens through passes: cache store and RoPE.
#pragma once

#include "device.h"

namespace npo {

class Passes {
public:
    explicit Passes(const at::Tensor& tokens);

    // Must come before the passes that rotate.
    void UseTables(const at::Tensor& positions, const at::Tensor& cos, const at::Tensor& sin, const MaybeTensor& axes,
                   bool interleaved);
    void UseSlots(const at::Tensor& slots, const at::Tensor& cache);

    void Rotate(const char* name, const at::Tensor& x, const char* outName, const at::Tensor& out);
    void Store(const char* name, const at::Tensor& x, const char* cacheName, const at::Tensor& cache,
               const MaybeTensor& scale, std::optional<double> divisor, bool rotated);

    void Enqueue(const char* name, int (*launch)(uint32_t, void*, NpoTokenArgs)) const;

private:
    void Add(NpoTokenPass pass, const at::Tensor& x, int64_t size);

    Device device_;
    NpoTokenArgs args_{};
    uint64_t tokenBytes_ = 0;
};

}  // namespace npo
