// Cache store: a pass for K and a pass for V.
#include "tokens/passes.h"

namespace npo {

template <typename T>
using CacheStore = TokenPasses<T, NoRotation>;

}  // namespace npo

extern "C" __global__ __aicore__ void npo_cache_store(NpoTokenArgs args) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    AscendC::InitSocState();
    if (args.pass[0].source.dtype == npo::kInt8) {
        npo::CacheStore<int8_t>(args).Run();
    } else {
        npo::RunFloating<npo::CacheStore>(args.pass[0].source.dtype, args);
    }
    AscendC::PipeBarrier<PIPE_ALL>();
}
