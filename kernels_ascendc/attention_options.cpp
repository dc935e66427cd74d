// Attention with a soft cap, ALiBi or a bias. Their code would crowd the usual kernel's out of the instruction cache.
#include "attention/kernel.h"
#include "attention/options.h"

namespace npo {

template <typename T>
using SoftmaxWithOptions = VectorStages<T, ScoreOptions<T>>;

}  // namespace npo

extern "C" __global__ __aicore__ void npo_attention_options(NpoAttentionArgs args) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
    npo::Attend<npo::PagedCube, npo::SoftmaxWithOptions>(args);
}
