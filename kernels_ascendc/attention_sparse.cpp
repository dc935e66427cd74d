// MLA over the keys that each query lists.
#include "attention/kernel.h"
#include "attention/lists.h"

namespace npo {

template <typename T>
using GatheringCube = CubeStages<T, GatheringLoader<T>>;

template <typename T>
using SoftmaxOfListed = VectorStages<T, NoOptions, ListedKeys>;

}  // namespace npo

extern "C" __global__ __aicore__ void npo_attention_sparse(NpoAttentionArgs args) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
    npo::Attend<npo::GatheringCube, npo::SoftmaxOfListed>(args);
}
