// As much of ACL as torch_npu needs for two `npu` devices in host memory. A stream does its work when given it, so
// events are always complete; torch_npu's own task queue is what makes calls asynchronous.
#include <acl/acl.h>
#include <acl/acl_op_compiler.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "device.h"

namespace npu_sim {
namespace {

constexpr int32_t kDevices = 2;
constexpr size_t kMemoryBytes = size_t{64} << 30;

using Graph = std::vector<std::function<void()>>;

struct Stream {
    int32_t device;
    int32_t id;
    std::atomic<Graph*> capture{nullptr};
};

struct Allocation {
    size_t bytes;
    int32_t device;
};

// Never destroyed: torch_npu still calls in while the process exits.
struct State {
    std::mutex mutex;
    std::map<uint64_t, Allocation> allocations;
    std::atomic<int32_t> streams{0};
}& state = *new State;

int32_t contexts[kDevices] = {0, 1};
thread_local int32_t currentDevice = -1;
thread_local char recentError[1024];

const char* SocName() {
    const char* name = std::getenv("NPU_SIM_SOC");
    return name && *name ? name : "Ascend910B1";
}

aclError Report(aclError status, const char* message) {
    std::snprintf(recentError, sizeof(recentError), "npu-sim: %s", message);
    std::fprintf(stderr, "%s\n", recentError);
    return status;
}

aclError Synchronize(aclrtStream stream) {
    return Capturing(stream) ? Report(ACL_ERROR_RT_STREAM_CAPTURED, "a stream under capture was synchronized")
                             : ACL_SUCCESS;
}

template <typename T, typename Value>
aclError Give(T* place, Value value) {
    *place = value;
    return ACL_SUCCESS;
}

}  // namespace

Chip CurrentChip() {
    const bool fewer = std::strcmp(SocName(), "Ascend910B3") == 0 || std::strcmp(SocName(), "Ascend910B4") == 0;
    return {fewer ? 20u : 24u};
}

bool KernelsLoad() {
    return std::strcmp(SocName(), "Ascend910_9363") != 0;
}

bool Allocated(void* stream, uint64_t begin, uint64_t end) {
    const std::lock_guard<std::mutex> lock(state.mutex);
    auto found = state.allocations.upper_bound(begin);
    if (found == state.allocations.begin()) {
        return false;
    }
    --found;
    return end <= found->first + found->second.bytes && found->second.device == static_cast<Stream*>(stream)->device;
}

bool Capturing(void* stream) {
    return stream && static_cast<Stream*>(stream)->capture;
}

int Submit(void* handle, const std::function<void()>& task) {
    const Stream* stream = static_cast<Stream*>(handle);
    if (stream && stream->device != currentDevice) {
        return Report(ACL_ERROR_RT_STREAM_CONTEXT, "the stream does not belong to the current device");
    }
    if (Graph* graph = stream ? stream->capture.load() : nullptr) {
        graph->push_back(task);
        return ACL_SUCCESS;
    }
    try {
        task();
    } catch (const Fault& fault) {
        return Report(ACL_ERROR_RT_AICORE_EXCEPTION, fault.what());
    }
    return ACL_SUCCESS;
}

}  // namespace npu_sim

using namespace npu_sim;

#define ACL_DOES_NOTHING(name, ...) \
    aclError name(__VA_ARGS__) {    \
        return ACL_SUCCESS;         \
    }

extern "C" {

ACL_DOES_NOTHING(aclInit, const char*)
ACL_DOES_NOTHING(aclFinalize, void)
ACL_DOES_NOTHING(aclSetCompileopt, aclCompileOpt, const char*)
ACL_DOES_NOTHING(aclrtResetDevice, int32_t)
ACL_DOES_NOTHING(aclrtSetDeviceSatMode, aclrtFloatOverflowMode)
ACL_DOES_NOTHING(aclrtSetSysParamOpt, aclSysParamOpt, int64_t)
ACL_DOES_NOTHING(aclrtCtxSetSysParamOpt, aclSysParamOpt, int64_t)
ACL_DOES_NOTHING(aclrtSetOpExecuteTimeOut, uint32_t)
ACL_DOES_NOTHING(aclrtSetOpWaitTimeout, uint32_t)
ACL_DOES_NOTHING(aclrtSetStreamFailureMode, aclrtStream, uint64_t)
ACL_DOES_NOTHING(aclrtDestroyStream, aclrtStream)
ACL_DOES_NOTHING(aclrtDestroyStreamForce, aclrtStream)
ACL_DOES_NOTHING(aclrtSynchronizeDevice, void)
ACL_DOES_NOTHING(aclrtSynchronizeDeviceWithTimeout, int32_t)
ACL_DOES_NOTHING(aclrtRecordEvent, aclrtEvent, aclrtStream)
ACL_DOES_NOTHING(aclrtResetEvent, aclrtEvent, aclrtStream)
ACL_DOES_NOTHING(aclrtSynchronizeEvent, aclrtEvent)
ACL_DOES_NOTHING(aclrtStreamWaitEvent, aclrtStream, aclrtEvent)
ACL_DOES_NOTHING(aclrtSetStreamOverflowSwitch, aclrtStream, uint32_t)
ACL_DOES_NOTHING(aclrtDeviceEnablePeerAccess, int32_t, uint32_t)
ACL_DOES_NOTHING(aclmdlRICaptureThreadExchangeMode, aclmdlRICaptureMode*)

const char* aclGetRecentErrMsg() {
    return recentError;
}

const char* aclrtGetSocName() {
    return SocName();
}

aclError aclGetDeviceCapability(uint32_t, aclDeviceInfo info, int64_t* value) {
    const int64_t cubeCores = CurrentChip().cubeCores;
    if (info == ACL_DEVICE_INFO_L2_SIZE) {
        return Give(value, 192 << 20);
    }
    return Give(value, info == ACL_DEVICE_INFO_AI_CORE_NUM ? cubeCores : 2 * cubeCores);
}

aclError aclrtGetSysParamOpt(aclSysParamOpt, int64_t* value) {
    return Give(value, 0);
}

aclError aclrtGetDeviceCount(uint32_t* count) {
    return Give(count, kDevices);
}

aclError aclrtSetDevice(int32_t device) {
    return device >= 0 && device < kDevices ? Give(&currentDevice, device) : ACL_ERROR_RT_INVALID_DEVICEID;
}

aclError aclrtGetDevice(int32_t* device) {
    return currentDevice < 0 ? ACL_ERROR_RT_CONTEXT_NULL : Give(device, currentDevice);
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
    return currentDevice < 0 ? ACL_ERROR_RT_CONTEXT_NULL : Give(context, &contexts[currentDevice]);
}

aclError aclrtSetCurrentContext(aclrtContext context) {
    return context ? Give(&currentDevice, *static_cast<int32_t*>(context)) : ACL_ERROR_RT_CONTEXT_NULL;
}

aclError aclrtDeviceCanAccessPeer(int32_t* can, int32_t, int32_t) {
    return Give(can, 1);
}

// Pages cost nothing until they are touched, so a test can have a cache of many gigabytes.
aclError aclrtMalloc(void** pointer, size_t bytes, aclrtMemMallocPolicy) {
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) {
        return ACL_ERROR_RT_MEMORY_ALLOCATION;
    }
    const std::lock_guard<std::mutex> lock(state.mutex);
    state.allocations[reinterpret_cast<uint64_t>(memory)] = {bytes, currentDevice};
    return Give(pointer, memory);
}

aclError aclrtMallocAlign32(void** pointer, size_t bytes, aclrtMemMallocPolicy policy) {
    return aclrtMalloc(pointer, bytes, policy);
}

aclError aclrtFree(void* pointer) {
    const std::lock_guard<std::mutex> lock(state.mutex);
    const auto node = state.allocations.extract(reinterpret_cast<uint64_t>(pointer));
    return node && munmap(pointer, node.mapped().bytes) == 0 ? ACL_SUCCESS : ACL_ERROR_INVALID_PARAM;
}

aclError aclrtMallocHost(void** pointer, size_t bytes) {
    return Give(pointer, std::malloc(bytes));
}

aclError aclrtFreeHost(void* pointer) {
    std::free(pointer);
    return ACL_SUCCESS;
}

aclError aclrtGetMemInfo(aclrtMemAttr, size_t* free, size_t* total) {
    *free = kMemoryBytes;
    return Give(total, kMemoryBytes);
}

aclError aclrtMemcpy(void* dst, size_t room, const void* src, size_t bytes, aclrtMemcpyKind) {
    if (bytes > room) {
        return ACL_ERROR_INVALID_PARAM;
    }
    std::memmove(dst, src, bytes);
    return ACL_SUCCESS;
}

aclError aclrtMemcpyAsync(void* dst, size_t room, const void* src, size_t bytes, aclrtMemcpyKind, aclrtStream stream) {
    return bytes > room ? ACL_ERROR_INVALID_PARAM : Submit(stream, [=] { std::memmove(dst, src, bytes); });
}

aclError aclrtMemset(void* dst, size_t room, int32_t value, size_t bytes) {
    if (bytes > room) {
        return ACL_ERROR_INVALID_PARAM;
    }
    std::memset(dst, value, bytes);
    return ACL_SUCCESS;
}

aclError aclrtCreateStream(aclrtStream* stream) {
    return Give(stream, new Stream{currentDevice, state.streams++});
}

aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t, uint32_t) {
    return aclrtCreateStream(stream);
}

aclError aclrtStreamGetId(aclrtStream stream, int32_t* id) {
    return Give(id, static_cast<Stream*>(stream)->id);
}

aclError aclrtStreamQuery(aclrtStream, aclrtStreamStatus* status) {
    return Give(status, ACL_STREAM_STATUS_COMPLETE);
}

aclError aclrtSynchronizeStream(aclrtStream stream) {
    return Synchronize(stream);
}

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t) {
    return Synchronize(stream);
}

aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t) {
    return Give(event, new char);
}

aclError aclrtCreateEventWithFlag(aclrtEvent* event, uint32_t flag) {
    return aclrtCreateEventExWithFlag(event, flag);
}

aclError aclrtDestroyEvent(aclrtEvent event) {
    delete static_cast<char*>(event);
    return ACL_SUCCESS;
}

aclError aclrtQueryEventStatus(aclrtEvent, aclrtEventRecordedStatus* status) {
    return Give(status, ACL_EVENT_RECORDED_STATUS_COMPLETE);
}

aclError aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode) {
    return Give(&static_cast<Stream*>(stream)->capture, new Graph);
}

aclError aclmdlRICaptureGetInfo(aclrtStream stream, aclmdlRICaptureStatus* status, aclmdlRI* graph) {
    Graph* capture = stream ? static_cast<Stream*>(stream)->capture.load() : nullptr;
    if (graph) {
        *graph = capture;
    }
    return Give(status, capture ? ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE : ACL_MODEL_RI_CAPTURE_STATUS_NONE);
}

aclError aclmdlRICaptureEnd(aclrtStream stream, aclmdlRI* graph) {
    return Give(graph, static_cast<Stream*>(stream)->capture.exchange(nullptr));
}

aclError aclmdlRIExecuteAsync(aclmdlRI graph, aclrtStream stream) {
    return Submit(stream, [tasks = *static_cast<Graph*>(graph)] {
        for (const auto& task : tasks) {
            task();
        }
    });
}

aclError aclmdlRIDestroy(aclmdlRI graph) {
    delete static_cast<Graph*>(graph);
    return ACL_SUCCESS;
}

}  // extern "C"
