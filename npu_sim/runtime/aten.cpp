// CANN's own kernels do not exist here, so PyTorch's operators on `npu` tensors run their CPU kernels on the same
// memory. Allocation, views, streams and plain copies stay torch_npu's.
#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <set>

#include "device.h"
#include "torch_npu/csrc/core/npu/NPUStream.h"

namespace {

constexpr auto kNpu = c10::DeviceType::PrivateUse1;

// stream(true) empties the current device's task queue, and the simulated stream has then done its work.
void Drain(c10::Device device) {
    const c10::DeviceGuard guard(device);
    c10_npu::getCurrentNPUStream().stream(true);
}

at::Tensor HostAlias(const at::Tensor& x) {
    const c10::Storage& storage = x.storage();
    const c10::Storage host({}, storage.nbytes(), c10::DataPtr(storage.mutable_data(), at::kCPU));
    at::Tensor alias = at::empty({0}, x.options().device(at::kCPU));
    return x.numel() == 0 ? alias.resize_(x.sizes()) : alias.set_(host, x.storage_offset(), x.sizes(), x.strides());
}

class Call {
public:
    c10::IValue ToHost(const c10::IValue& value) {
        if (value.isDevice() && value.toDevice().type() == kNpu) {
            device_ = value.toDevice();
            return c10::Device(at::kCPU);
        }
        if (value.isGenerator() && value.toGenerator().device().type() == kNpu) {
            return {};
        }
        if (value.isTensor() && value.toTensor().defined() && value.toTensor().device().type() == kNpu) {
            const at::Tensor& x = value.toTensor();
            device_ = x.device();
            Drain(device_);
            return pairs_.emplace_back(x, HostAlias(x)).second;
        }
        return value.isList() ? Each(value, &Call::ToHost) : value;
    }

    // An empty `out` argument grows on the host, and the device tensor must follow.
    void FinishOutputs() const {
        for (const auto& [x, alias] : pairs_) {
            if (x.sizes() != alias.sizes()) {
                x.resize_(alias.sizes());
                HostAlias(x).copy_(alias.clone());
            }
        }
    }

    c10::IValue ToDevice(const c10::IValue& value) {
        if (!value.isTensor() || !value.toTensor().defined()) {
            return value.isList() ? Each(value, &Call::ToDevice) : value;
        }
        const at::Tensor& result = value.toTensor();
        for (const auto& [x, alias] : pairs_) {
            if (alias.is_same(result)) {
                return x;
            }
        }
        at::Tensor moved = at::empty(result.sizes(), result.options().device(device_));
        Drain(moved.device());  // a queued kernel may still be using the memory that this reuses
        HostAlias(moved).copy_(result);
        return moved;
    }

private:
    c10::IValue Each(const c10::IValue& value, c10::IValue (Call::*convert)(const c10::IValue&)) {
        c10::impl::GenericList list(value.toList().elementType());
        for (const c10::IValue& item : value.toListRef()) {
            list.push_back((this->*convert)(item));
        }
        return list;
    }

    c10::Device device_{kNpu};
    std::vector<std::pair<at::Tensor, at::Tensor>> pairs_;
};

torch::jit::Stack RunOnCpu(const c10::OperatorHandle& op, torch::jit::Stack arguments) {
    const c10::impl::ExcludeDispatchKeyGuard belowAutograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &arguments);
    return arguments;
}

void CopyTensors(const c10::IValue& to, const c10::IValue& from) {
    if (to.isTensor() && to.toTensor().defined()) {
        const c10::InferenceMode anyTensorMayChange;
        to.toTensor().copy_(from.toTensor());
    }
    for (size_t i = 0; to.isList() && i < to.toListRef().size(); ++i) {
        CopyTensors(to.toListRef()[i], from.toListRef()[i]);
    }
}

// Under capture, the operator runs once on copies, only to give its results their shapes. The graph gets the real call.
torch::jit::Stack Capture(const c10::OperatorHandle& op, const torch::jit::Stack& arguments, Call& call, void* stream) {
    torch::jit::Stack copies, results, targets;
    for (const c10::IValue& x : arguments) {
        copies.push_back(x.isTensor() && x.toTensor().defined() ? x.toTensor().clone() : x);
    }
    for (c10::IValue& result : RunOnCpu(op, copies)) {
        const auto given = std::find_if(copies.begin(), copies.end(), [&](const auto& x) { return x.is(result); });
        results.push_back(call.ToDevice(given == copies.end() ? result : arguments[given - copies.begin()]));
        targets.push_back(call.ToHost(results.back()));
    }
    npu_sim::Submit(stream, [op, arguments, targets] {
        const torch::jit::Stack values = RunOnCpu(op, arguments);
        for (size_t i = 0; i < values.size(); ++i) {
            CopyTensors(targets[i], values[i]);
        }
    });
    return results;
}

void RunOnHost(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const c10::impl::ExcludeDispatchKeyGuard belowAutograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    const torch::jit::Stack given = torch::jit::pop(*stack, op.schema().arguments().size());
    Call call;
    torch::jit::Stack values;
    for (const c10::IValue& x : given) {
        values.push_back(call.ToHost(x));
    }
    void* stream = c10_npu::getCurrentNPUStream().stream(false);
    if (npu_sim::Capturing(stream)) {
        values = Capture(op, values, call, stream);
    } else {
        values = RunOnCpu(op, values);
        call.FinishOutputs();
        std::transform(values.begin(), values.end(), values.begin(), [&](const auto& x) { return call.ToDevice(x); });
    }
    if (op.schema().name() == "aten::copy_") {  // its result may be a CPU tensor
        values = {given[0]};
    }
    stack->insert(stack->end(), values.begin(), values.end());
}

bool StaysOnDevice(const c10::FunctionSchema& schema) {
    static const std::set<std::string> kNames = {
        "aten::empty",    "aten::empty_like",  "aten::empty_strided",      "aten::empty_with_format", "aten::resize_",
        "aten::set_",     "aten::is_set_to",   "aten::record_stream",      "aten::resize_as_",        "aten::is_pinned",
        "aten::_to_copy", "aten::_pin_memory", "aten::_local_scalar_dense"};
    const auto isView = [](const c10::Argument& x) { return x.alias_info() && !x.alias_info()->isWrite(); };
    return kNames.count(schema.name()) > 0 || std::any_of(schema.returns().begin(), schema.returns().end(), isView);
}

}  // namespace

extern "C" void npu_sim_replace_aten_kernels() {
    struct Silence : c10::WarningHandler {  // about overriding
        void process(const c10::Warning&) override {}
    } silence;
    const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
    auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
        const auto op = dispatcher.findSchema(name);
        if (!op || name.getNamespace() != "aten" || StaysOnDevice(op->schema()) || op->hasTag(at::Tag::inplace_view)) {
            continue;
        }
        if (op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1) ||
            op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
            library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&RunOnHost>());
        }
    }
}
