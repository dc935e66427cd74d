// What the generated aclrtlaunch_* functions call: runs one of our kernels on the host model, and keeps its counts.
#pragma once

#include "../../kernels_ascendc/arguments.h"
#include "../model/launch.h"

namespace npu_sim {

// What the model cannot see in the instructions: which memory is workspace, and where writes may collide.
void Annotate(Launch& launch, const NpoAttentionArgs& args);
void Annotate(Launch& launch, const NpoTokenArgs& args);

template <typename Args>
void Annotate(Launch&, const Args&) {}

uint32_t Enqueue(void* stream, std::function<Launch()> prepare);

template <typename Args>
uint32_t LaunchKernel(const char* name, KernelType type, uint32_t blocks, void* stream, void (*kernel)(Args),
                      const Args& args) {
    return Enqueue(stream, [=] {
        Launch launch{name, type, blocks, [=] { kernel(args); }, nullptr, {}, nullptr};
        Annotate(launch, args);
        return launch;
    });
}

}  // namespace npu_sim
