// RoPE, which is one pass, and RoPE fused with the store, which is a pass each for Q, K and V.
#include "tokens/passes.h"

namespace npo {

template <typename T>
using Rope = TokenPasses<T, Rotation<T>>;

}  // namespace npo

extern "C" __global__ __aicore__ void npo_rope(NpoTokenArgs args) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    AscendC::InitSocState();
    npo::RunFloating<npo::Rope>(args.pass[0].source.dtype, args);
    AscendC::PipeBarrier<PIPE_ALL>();
}
