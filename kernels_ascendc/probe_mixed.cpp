// Shows that CANN has loaded the kernels for both kinds of core, which are a binary of their own.
#include "common/probe.h"

extern "C" __global__ __aicore__ void npo_probe_mixed(NpoProbeArgs args) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
    AscendC::InitSocState();
    if ASCEND_IS_AIV {
        if (AscendC::GetBlockIdx() == 0) {
            npo::MarkWord(args, 1);
        }
    }
    AscendC::PipeBarrier<PIPE_ALL>();
}
