// The simulated devices, as the kernel launcher and the aten kernels see them. runtime/acl.cpp implements this.
#pragma once

#include <functional>

#include "../model/launch.h"

namespace npu_sim {

Chip CurrentChip();

// CANN 8.5 and 9.0 load kernels only on the chips that they list.
bool KernelsLoad();

// Whether the stream's device has [begin, end) in one allocation.
bool Allocated(void* stream, uint64_t begin, uint64_t end);

bool Capturing(void* stream);

// Runs `task` now, or records it if the stream is being captured. Returns ACL's status; a Fault becomes an error.
int Submit(void* stream, const std::function<void()>& task);

}  // namespace npu_sim
