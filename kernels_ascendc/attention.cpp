// Attention with no soft cap, ALiBi or bias.
#include "attention/kernel.h"

namespace npo {

template <typename T>
using PlainSoftmax = VectorStages<T, NoOptions>;

}  // namespace npo

extern "C" __global__ __aicore__ void npo_attention(NpoAttentionArgs args) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
    npo::Attend<npo::PagedCube, npo::PlainSoftmax>(args);
}
