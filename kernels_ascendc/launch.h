// The kernels as host functions. Each queues one kernel on an aclrtStream and returns ACL's status.
#pragma once

#include "arguments.h"

namespace npo {

// `cores` counts vector cores.
int LaunchCacheLoad(uint32_t cores, void* stream, NpoLoadArgs args);
int LaunchCacheStore(uint32_t cores, void* stream, NpoTokenArgs args);
int LaunchRope(uint32_t cores, void* stream, NpoTokenArgs args);
int LaunchMerge(uint32_t cores, void* stream, NpoMergeArgs args);

// Queues two kernels, each of which sets one word to 1.
int LaunchProbes(void* stream, NpoProbeArgs args);

// Queues a second kernel where tiles may be cut.
int LaunchAttention(void* stream, NpoAttentionArgs args, bool scoreOptions);

}  // namespace npo
