// RoPE, alone or fused with the cache store.
#include "passes.h"

namespace npo {
namespace {

void Rope(const at::Tensor& x, const at::Tensor& positions, const at::Tensor& cos, const at::Tensor& sin,
          const MaybeTensor& axes, const at::Tensor& out, std::string_view style) {
    Passes passes(x);
    passes.UseTables(positions, cos, sin, axes, style == "gptj");
    passes.Rotate("x", x, "out", out);
    passes.Enqueue("npo_rope", LaunchRope);
}

void RopeAndStore(const at::Tensor& query, const at::Tensor& key, const MaybeTensor& value, const at::Tensor& positions,
                  const at::Tensor& cos, const at::Tensor& sin, const MaybeTensor& axes, const at::Tensor& keyCache,
                  const MaybeTensor& valueCache, const at::Tensor& slots, const MaybeTensor& keyScale,
                  const MaybeTensor& valueScale, std::optional<double> keyDivisor, std::optional<double> valueDivisor,
                  std::string_view style) {
    Passes passes(query);
    passes.UseTables(positions, cos, sin, axes, style == "gptj");
    passes.UseSlots(slots, keyCache);
    passes.Store("key", key, "key_cache", keyCache, keyScale, keyDivisor, true);
    if (value) {
        passes.Store("value", *value, "value_cache", valueCache.value(), valueScale, valueDivisor, false);
    }
    passes.Rotate("query", query, "query", query);
    passes.Enqueue("npo_rope_and_store", LaunchRope);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu_paged_ops, m) {
    m.def(
        "rope.npu(Tensor x, Tensor positions, Tensor cos, Tensor sin, Tensor? axes, Tensor(a!) out, str style) -> ()");
    m.def(
        "rope_and_store.npu(Tensor(a!) query, Tensor key, Tensor? value, Tensor positions, Tensor cos, Tensor sin, "
        "Tensor? axes, Tensor(b!) key_cache, Tensor(c!)? value_cache, Tensor slot_mapping, Tensor? k_scale, Tensor? "
        "v_scale, "
        "float? k_scale_number, float? v_scale_number, str style) -> ()");
}

TORCH_LIBRARY_IMPL(npu_paged_ops, PrivateUse1, m) {
    m.impl("rope.npu", Rope);
    m.impl("rope_and_store.npu", RopeAndStore);
}

}  // namespace npo
