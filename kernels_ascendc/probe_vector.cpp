// Shows that CANN has loaded the kernels for vector cores alone.
#include "common/probe.h"

extern "C" __global__ __aicore__ void npo_probe_vector(NpoProbeArgs args) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    AscendC::InitSocState();
    npo::MarkWord(args, 0);
    AscendC::PipeBarrier<PIPE_ALL>();
}
