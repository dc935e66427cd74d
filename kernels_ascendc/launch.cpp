// Host code, and the one seam between the kernels and whatever runs them: `ascendc_library` generates these headers.
#include "launch.h"

#include "aclrtlaunch_npo_attention.h"
#include "aclrtlaunch_npo_attention_combine.h"
#include "aclrtlaunch_npo_attention_options.h"
#include "aclrtlaunch_npo_attention_sparse.h"
#include "aclrtlaunch_npo_cache_load.h"
#include "aclrtlaunch_npo_cache_store.h"
#include "aclrtlaunch_npo_merge.h"
#include "aclrtlaunch_npo_probe_mixed.h"
#include "aclrtlaunch_npo_probe_vector.h"
#include "aclrtlaunch_npo_rope.h"

namespace npo {

int LaunchCacheLoad(uint32_t cores, void* stream, NpoLoadArgs args) {
    return ACLRT_LAUNCH_KERNEL(npo_cache_load)(cores, stream, &args);
}

int LaunchCacheStore(uint32_t cores, void* stream, NpoTokenArgs args) {
    return ACLRT_LAUNCH_KERNEL(npo_cache_store)(cores, stream, &args);
}

int LaunchRope(uint32_t cores, void* stream, NpoTokenArgs args) {
    return ACLRT_LAUNCH_KERNEL(npo_rope)(cores, stream, &args);
}

int LaunchMerge(uint32_t cores, void* stream, NpoMergeArgs args) {
    return ACLRT_LAUNCH_KERNEL(npo_merge)(cores, stream, &args);
}

int LaunchProbes(void* stream, NpoProbeArgs args) {
    const int status = ACLRT_LAUNCH_KERNEL(npo_probe_vector)(1, stream, &args);
    return status != 0 ? status : ACLRT_LAUNCH_KERNEL(npo_probe_mixed)(1, stream, &args);
}

int LaunchAttention(void* stream, NpoAttentionArgs args, bool scoreOptions) {
    const uint32_t cores = args.tiling.cores;
    int status = 0;
    if (args.lists.dtype != kAbsent) {
        status = ACLRT_LAUNCH_KERNEL(npo_attention_sparse)(cores, stream, &args);
    } else if (scoreOptions) {
        status = ACLRT_LAUNCH_KERNEL(npo_attention_options)(cores, stream, &args);
    } else {
        status = ACLRT_LAUNCH_KERNEL(npo_attention)(cores, stream, &args);
    }
    if (status != 0 || !args.tiling.splitKv) {
        return status;
    }
    return ACLRT_LAUNCH_KERNEL(npo_attention_combine)(2 * cores, stream, &args);
}

}  // namespace npo
