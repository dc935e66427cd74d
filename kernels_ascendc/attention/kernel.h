// Decode, prefill and MLA. For each step, which is a query tile and a key tile of at most 512 keys:
//
//   cube core      scores = Q K^T                    products = weights V
//   vector cores                   weights = exp(...)                     result = decay * result + products
//
// The two kinds of core hand matrices over through rings of buffers in the workspace, which fits in L2.
#pragma once

#include "cube.h"
#include "softmax.h"

namespace npo {

template <typename T>
using PagedCube = CubeStages<T, PagedLoader<T>>;

template <template <typename> class Cube, template <typename> class Softmax>
__aicore__ inline void Attend(const NpoAttentionArgs& args) {
    AscendC::InitSocState();
    if ASCEND_IS_AIC {
        RunFloating<Cube>(args.query.dtype, args);
    }
    if ASCEND_IS_AIV {
        RunFloating<Softmax>(args.query.dtype, args);
    }
    AscendC::PipeBarrier<PIPE_ALL>();
}

}  // namespace npo
