// Cache load and store.
#include "passes.h"

namespace npo {
namespace {

NpoTensor InBytes(const char* name, const at::Tensor& x) {
    NpoTensor described = Describe(name, x);
    for (int64_t& stride : described.stride) {
        stride *= x.element_size();
    }
    return described;
}

NpoLoadPass LoadPass(const char* cacheName, const at::Tensor& cache, const char* name, const at::Tensor& rows) {
    const uint32_t size = Count("the bytes of a head", cache.size(3) * cache.element_size());
    return {InBytes(cacheName, cache), InBytes(name, rows), ChunkLoad(Count("the head count", cache.size(2)), size),
            size};
}

void CacheLoad(const at::Tensor& keyCache, const at::Tensor& valueCache, const at::Tensor& table,
               const at::Tensor& lengths, const MaybeTensor& starts, const at::Tensor& key, const at::Tensor& value,
               bool cumsum) {
    NpoLoadArgs args{};
    args.pass[0] = LoadPass("key_cache", keyCache, "key", key);
    args.pass[1] = LoadPass("value_cache", valueCache, "value", value);
    args.table = Describe("block_table", table);
    args.lengths = Describe("context_lens", lengths);
    args.starts = Describe("seq_starts", starts);
    args.blocks = keyCache.size(0);
    args.batch = Count("the batch size", table.size(0));
    args.rows = Count("the token count", key.size(0));
    args.capacity = Capacity(table, keyCache);
    args.pageSize = Count("the page size", keyCache.size(1));
    args.heads = keyCache.size(2);
    args.cumsum = cumsum;
    if (args.batch == 0 || args.rows == 0) {
        return;
    }
    const Device device(key);
    const uint64_t tokenBytes = uint64_t{args.heads} * (args.pass[0].size + args.pass[1].size);
    const uint32_t cores = CoresForTokens(args.rows, tokenBytes, device.VectorCores());
    device.Enqueue("npo_cache_load", [cores, args](void* stream) { return LaunchCacheLoad(cores, stream, args); });
}

void CacheStore(const at::Tensor& key, const MaybeTensor& value, const at::Tensor& keyCache,
                const MaybeTensor& valueCache, const at::Tensor& slots, const MaybeTensor& keyScale,
                const MaybeTensor& valueScale, std::optional<double> keyDivisor, std::optional<double> valueDivisor) {
    Passes passes(key);
    passes.UseSlots(slots, keyCache);
    passes.Store("key", key, "key_cache", keyCache, keyScale, keyDivisor, false);
    if (value) {
        passes.Store("value", *value, "value_cache", valueCache.value(), valueScale, valueDivisor, false);
    }
    passes.Enqueue("npo_cache_store", LaunchCacheStore);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu_paged_ops, m) {
    m.def(
        "paged_cache_load.npu(Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor context_lens, "
        "Tensor? seq_starts, Tensor(a!) key, Tensor(b!) value, bool cumsum) -> ()");
    m.def(
        "paged_cache_store.npu(Tensor key, Tensor? value, Tensor(a!) key_cache, Tensor(b!)? value_cache, "
        "Tensor slot_mapping, Tensor? k_scale, Tensor? v_scale, float? k_scale_number, float? v_scale_number) -> ()");
}

TORCH_LIBRARY_IMPL(npu_paged_ops, PrivateUse1, m) {
    m.impl("paged_cache_load.npu", CacheLoad);
    m.impl("paged_cache_store.npu", CacheStore);
}

}  // namespace npo
