#include "device.h"

#include <ATen/ops/zeros.h>
#include <acl/acl.h>

#include <atomic>
#include <string_view>

#include "torch_npu/csrc/core/npu/NPUFormat.h"
#include "torch_npu/csrc/core/npu/NPUGraphsUtils.h"
#include "torch_npu/csrc/core/npu/NPUStream.h"
#include "torch_npu/csrc/framework/OpCommand.h"

namespace npo {
namespace {

constexpr int64_t kMaxCount = int64_t{1} << 30;

Dtype DtypeOf(const char* name, const at::Tensor& x) {
    switch (x.scalar_type()) {
        case at::kFloat:
            return kFloat32;
        case at::kHalf:
            return kFloat16;
        case at::kBFloat16:
            return kBFloat16;
        case at::kChar:
        case at::kBool:
            return kInt8;
        case at::kInt:
            return kInt32;
        case at::kUInt32:
            return kUInt32;
        case at::kLong:
            return kInt64;
        default:
            TORCH_CHECK_NOT_IMPLEMENTED(false, name, " is ", x.scalar_type(), ", which the Ascend kernels lack");
    }
}

// In any other format, such as FRACTAL_NZ, the strides do not describe the memory.
void CheckFormat(const char* name, const at::Tensor& x) {
    const int64_t format = at_npu::native::get_npu_format(x);
    const bool plain =
        format == ACL_FORMAT_ND || format == ACL_FORMAT_NCHW || format == ACL_FORMAT_NHWC || format == ACL_FORMAT_NCDHW;
    TORCH_CHECK_NOT_IMPLEMENTED(plain, name, " must be in the plain NPU format, ND (2), got format ", format);
}

std::string_view ChipName() {
    const char* name = aclrtGetSocName();
    return name ? name : "an unknown chip";
}

void CheckChip() {
    const std::string_view chip = ChipName();
    const bool atlasA2 = chip.starts_with("Ascend910B") && chip != "Ascend910B";  // that one is a first-generation 910
    TORCH_CHECK_NOT_IMPLEMENTED(atlasA2 || chip.starts_with("Ascend910_93"),
                                "the Ascend kernels need a chip of the 910B1 to 910B4 family, got ", chip);
}

// Where CANN could not load the kernels, as on a chip that is newer than it, a launch runs nothing and succeeds.
void CheckKernelsRun(const Device& device, at::Device where) {
    const at::Tensor words = at::zeros({2}, at::kInt).to(where);
    const NpoProbeArgs args{Describe("the probe", words)};
    device.Enqueue("npo_probe", [args](void* stream) { return LaunchProbes(stream, args); });
    TORCH_CHECK(words.cpu().all().item<bool>(), "CANN did not load the Ascend kernels on this ", ChipName(),
                ", so no operator can run. Build npu_paged_ops again with a CANN that knows the chip");
}

uint32_t CoreCount(c10::DeviceIndex device, aclDeviceInfo kind) {
    int64_t count = 0;
    const aclError status = aclGetDeviceCapability(device, kind, &count);
    TORCH_CHECK(status == ACL_SUCCESS && count > 0, "could not read the core counts of NPU ", static_cast<int>(device),
                ": ACL error ", status);
    return count;
}

}  // namespace

NpoTensor Describe(const char* name, const at::Tensor& x) {
    NpoTensor described{};
    described.dtype = DtypeOf(name, x);
    if (x.numel() == 0) {
        return described;
    }
    CheckFormat(name, x);
    int64_t last = 0;
    for (int64_t axis = 0; axis < x.dim(); ++axis) {
        last += (x.size(axis) - 1) * x.stride(axis);
        if (axis < 3 && x.size(axis) > 1) {
            described.stride[axis] = x.stride(axis);
        }
    }
    described.address = reinterpret_cast<uint64_t>(x.const_data_ptr());
    described.span = (last + 1) * x.element_size();
    return described;
}

NpoTensor Describe(const char* name, const MaybeTensor& x) {
    return x ? Describe(name, *x) : NpoTensor{};
}

uint32_t Count(const char* what, int64_t count) {
    TORCH_CHECK_VALUE(count <= kMaxCount, what, " must be at most 2^30 on an NPU, got ", count);
    return count;
}

int32_t Capacity(const at::Tensor& table, const at::Tensor& cache) {
    return std::min(table.size(1) * cache.size(1), kMaxCount);
}

Device::Device(const at::Tensor& x) : guard_(x.device()), index_(x.device().index()) {
    [[maybe_unused]] static const bool checked = (CheckChip(), true);  // one that throws is tried again

    // This syncs, so a first call under graph capture leaves it to a later one.
    static std::atomic<bool> probed = false;
    if (!probed && c10_npu::currentStreamCaptureStatusMayInitCtx() == c10_npu::CaptureStatus::None) {
        CheckKernelsRun(*this, x.device());
        probed = true;
    }
}

uint32_t Device::CubeCores() const {
    return CoreCount(index_, ACL_DEVICE_INFO_AI_CORE_NUM);
}

uint32_t Device::VectorCores() const {
    return CoreCount(index_, ACL_DEVICE_INFO_VECTOR_CORE_NUM);
}

void Device::Enqueue(const char* name, std::function<int(void*)> launch) const {
    // stream(true) would wait for the queue to empty.
    void* stream = c10_npu::getCurrentNPUStream(index_).stream(false);
    at_npu::native::OpCommand::RunOpApiV2(name, [stream, launch = std::move(launch)] { return launch(stream); });
}

}  // namespace npo
