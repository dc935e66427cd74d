#include "passes.h"

#include <utility>

namespace npo {

Passes::Passes(const at::Tensor& tokens) : device_(tokens) {
    args_.tokens = Count("the token count", tokens.size(0));
}

void Passes::UseTables(const at::Tensor& positions, const at::Tensor& cos, const at::Tensor& sin,
                       const MaybeTensor& axes, bool interleaved) {
    args_.positions = Describe("positions", positions);
    args_.axes = Describe("axes", axes);
    args_.axisCount = axes ? Count("the axes of positions", positions.size(0)) : 1;
    if (axes) {
        std::swap(args_.positions.stride[0], args_.positions.stride[1]);
    }
    args_.cos = Describe("cos", cos);
    args_.sin = Describe("sin", sin);
    args_.tableRows = cos.size(0);
    args_.pairs = Count("the width of cos", cos.size(1));
    args_.interleaved = interleaved;
}

void Passes::UseSlots(const at::Tensor& slots, const at::Tensor& cache) {
    args_.slots = Describe("slot_mapping", slots);
    args_.pageSize = cache.size(1);
    args_.slotCount = cache.size(0) * cache.size(1);
}

void Passes::Rotate(const char* name, const at::Tensor& x, const char* outName, const at::Tensor& out) {
    NpoTokenPass pass{};
    pass.source = Describe(name, x);
    pass.target = Describe(outName, out);
    pass.rotated = true;
    const bool inPlace = pass.source.address == pass.target.address && x.strides() == out.strides();
    Add(pass, x, inPlace ? 2 * args_.pairs : x.size(2));  // in place, the other channels need not move
}

void Passes::Store(const char* name, const at::Tensor& x, const char* cacheName, const at::Tensor& cache,
                   const MaybeTensor& scale, std::optional<double> divisor, bool rotated) {
    NpoTokenPass pass{};
    pass.source = Describe(name, x);
    pass.target = Describe(cacheName, cache);
    pass.scale = Describe("a scale", scale);
    pass.divisor = divisor.value_or(1.0);
    pass.scaled = scale || divisor;
    pass.rotated = rotated;
    pass.paged = true;
    Add(pass, x, x.size(2));
}

void Passes::Add(NpoTokenPass pass, const at::Tensor& x, int64_t size) {
    pass.heads = Count("the head count", x.size(1));
    pass.size = Count("the head size", size);
    if (pass.heads > 0 && pass.size > 0) {
        pass.chunk = ChunkTokens(pass.heads, pass.size, x.element_size(), pass.rotated ? args_.pairs : 0, pass.scaled);
        args_.pass[args_.passes++] = pass;
        tokenBytes_ += x.size(1) * size * x.element_size();
    }
}

void Passes::Enqueue(const char* name, int (*launch)(uint32_t, void*, NpoTokenArgs)) const {
    const bool everyPositionIsBad = args_.positions.dtype != kAbsent && args_.tableRows == 0;
    if (args_.tokens > 0 && args_.passes > 0 && !everyPositionIsBad) {
        const uint32_t cores = CoresForTokens(args_.tokens, tokenBytes_, device_.VectorCores());
        device_.Enqueue(name, [launch, cores, args = args_](void* stream) { return launch(cores, stream, args); });
    }
}

}  // namespace npo
