// Decode, prefill and MLA. For each step, which is a query tile and a key tile of at most 512 keys:
//
//   cube core      scores = Q K^T                    products = weights V
//   vector cores                   weights = exp(...)                     result = decay * result + products
//
// The two kinds of core hand matrices over through ping-pong buffers in the workspace, which fits in L2.
#include "attention/cube.h"
#include "attention/softmax.h"

extern "C" __global__ __aicore__ void npo_attention(NpoAttentionArgs args) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
    AscendC::InitSocState();
    if ASCEND_IS_AIC {
        npo::RunFloating<npo::CubeStages>(args.query.dtype, args);
    }
    if ASCEND_IS_AIV {
        npo::RunFloating<npo::VectorStages>(args.query.dtype, args);
    }
    AscendC::PipeBarrier<PIPE_ALL>();
}
