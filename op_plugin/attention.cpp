// Decode, prefill, unpaged attention and both kinds of MLA, which share a kernel.
#include <ATen/ops/empty.h>

#include <cmath>

#include "device.h"

namespace npo {
namespace {

// What they all have in common. `keys` is a cache, or unpaged rows.
NpoAttentionArgs Arguments(const at::Tensor& query, const at::Tensor& keys, const MaybeTensor& queryStarts,
                           const at::Tensor& out, const MaybeTensor& lse) {
    NpoAttentionArgs args{};
    args.queryStarts = Describe("cu_seqlens_q", queryStarts);
    args.out = Describe("out", out);
    args.lse = Describe("lse", lse);
    args.batch = Count("the batch size", queryStarts ? queryStarts->size(0) - 1 : query.size(0));
    args.tokens = Count("the token count", query.size(0));
    args.pageSize = Count("the page size", keys.size(-3));
    args.kvHeads = keys.size(-2);
    args.group = Count("the head count", query.size(1)) / keys.size(-2);
    args.keySize = query.size(2);
    args.valueSize = out.size(2);
    args.valueFactor = 1.0f;
    return args;
}

void UsePages(NpoAttentionArgs& args, const at::Tensor& keyCache, const at::Tensor& table, const at::Tensor& lengths) {
    args.keyTable = Describe("block_table", table);
    args.lengths = Describe("context_lens", lengths);
    args.keyBlocks = keyCache.size(0);
    args.capacity = args.keyBlocks == 0 ? 0 : Capacity(table, keyCache);
}

void UseOptions(NpoAttentionArgs& args, const MaybeTensor& sinks, const MaybeTensor& slopes, const MaybeTensor& bias,
                const MaybeTensor& keyRanges, std::optional<int64_t> window, std::optional<double> softcap,
                bool causal) {
    args.sinks = Describe("sinks", sinks);
    args.slopes = Describe("alibi_slopes", slopes);
    args.bias = Describe("bias", bias);
    args.keyRanges = Describe("key_ranges", keyRanges);
    args.capacity = bias ? std::min<int64_t>(args.capacity, bias->size(2)) : args.capacity;
    args.window = std::clamp<int64_t>(window.value_or(0), 0, INT32_MAX);  // no query is that far from a key
    args.causal = causal;
    args.softcap = softcap.value_or(0.0);
}

void Enqueue(const char* name, NpoAttentionArgs args, const at::Tensor& out, bool batchInvariant) {
    if (out.numel() == 0) {
        return;
    }
    AttentionShape shape{};
    shape.elementBytes = out.element_size();
    shape.batch = args.batch;
    shape.tokens = args.tokens;
    shape.kvHeads = args.kvHeads;
    shape.group = args.group;
    shape.keySize = args.keySize;
    shape.ropeSize = args.ropeSize;
    shape.valueSize = args.valueSize;
    const bool listed = args.lists.dtype != kAbsent;  // then no two queries share their keys
    shape.capacity = listed ? args.listSize : args.capacity;
    shape.oneQueryEach = listed || args.queryStarts.dtype == kAbsent;
    shape.scoreOptions = args.softcap > 0 || args.slopes.dtype != kAbsent || args.bias.dtype != kAbsent;
    shape.batchInvariant = batchInvariant;
    shape.kvHeadsAlike = args.keyCache.stride[2] == args.keySize && args.valueCache.stride[2] == args.valueSize &&
                         args.keyScale.stride[0] == 0 && args.valueScale.stride[0] == 0;

    const Device device(out);
    args.tiling = TileAttention(shape, device.CubeCores());
    const int64_t bytes = int64_t{args.tiling.cores} * args.tiling.coreBytes;
    const at::Tensor workspace = at::empty({bytes}, out.options().dtype(at::kChar));
    args.workspace = Describe("the workspace", workspace);
    // Only the address is queued. The allocator reuses memory in stream order, so queued calls share one workspace.
    device.Enqueue(
        name, [args, options = shape.scoreOptions](void* stream) { return LaunchAttention(stream, args, options); });
}

void PagedAttention(const at::Tensor& query, const at::Tensor& keyCache, const at::Tensor& valueCache,
                    const at::Tensor& table, const at::Tensor& lengths, const MaybeTensor& queryStarts,
                    const MaybeTensor& valueTable, const MaybeTensor& sinks, const MaybeTensor& slopes,
                    const MaybeTensor& bias, const MaybeTensor& keyRanges, const MaybeTensor& treeMask,
                    const MaybeTensor& keyScale, const MaybeTensor& valueScale, const at::Tensor& out,
                    const MaybeTensor& lse, double scoreFactor, double valueFactor, std::optional<int64_t> window,
                    std::optional<double> softcap, bool causal, bool batchInvariant) {
    NpoAttentionArgs args = Arguments(query, keyCache, queryStarts, out, lse);
    UsePages(args, keyCache, table, lengths);
    UseOptions(args, sinks, slopes, bias, keyRanges, window, softcap, causal);
    args.query = Describe("query", query);
    args.keyCache = Describe("key_cache", keyCache);
    args.valueCache = Describe("value_cache", valueCache);
    args.valueTable = Describe("value_block_table", valueTable.value_or(table));
    args.treeMask = Describe("tree_mask", treeMask);
    args.treeSize = treeMask ? treeMask->size(1) : 0;
    args.keyScale = Describe("k_scale", keyScale);
    args.valueScale = Describe("v_scale", valueScale);
    args.valueBlocks = valueCache.size(0);
    args.capacity =
        args.valueBlocks == 0 ? 0 : std::min(args.capacity, Capacity(valueTable.value_or(table), valueCache));
    args.scoreFactor = scoreFactor;
    args.valueFactor = valueFactor;
    Enqueue("npo_attention", args, out, batchInvariant);
}

NpoTensor AsOnePage(const char* name, const at::Tensor& rows) {
    const NpoTensor x = Describe(name, rows);
    return {x.address, x.span, {0, x.stride[0], x.stride[1]}, x.dtype};
}

void VarlenAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const at::Tensor& queryStarts, const at::Tensor& keyStarts, const MaybeTensor& sinks,
                     const MaybeTensor& slopes, const MaybeTensor& bias, const MaybeTensor& keyRanges,
                     const at::Tensor& out, const MaybeTensor& lse, std::optional<double> scale,
                     std::optional<int64_t> window, std::optional<double> softcap, bool causal, bool batchInvariant) {
    NpoAttentionArgs args = Arguments(query, key, queryStarts, out, lse);
    args.keyStarts = Describe("cu_seqlens_k", keyStarts);
    args.capacity = args.pageSize;
    UseOptions(args, sinks, slopes, bias, keyRanges, window, softcap, causal);
    args.query = Describe("query", query);
    args.keyCache = AsOnePage("key", key);
    args.valueCache = AsOnePage("value", value);
    args.scoreFactor = scale.value_or(1 / std::sqrt(query.size(2)));
    Enqueue("npo_varlen_attention", args, out, batchInvariant);
}

NpoAttentionArgs MlaArguments(const at::Tensor& queryLatent, const MaybeTensor& queryRope,
                              const at::Tensor& latentCache, const MaybeTensor& ropeCache, const at::Tensor& table,
                              const at::Tensor& lengths, const MaybeTensor& queryStarts, const at::Tensor& out,
                              const MaybeTensor& lse, double scale) {
    NpoAttentionArgs args = Arguments(queryLatent, latentCache, queryStarts, out, lse);
    UsePages(args, latentCache, table, lengths);
    args.query = Describe("q_nope", queryLatent);
    args.queryRope = Describe("q_rope", queryRope);
    args.keyCache = args.valueCache = Describe("latent_cache", latentCache);
    args.valueTable = args.keyTable;
    args.valueBlocks = args.keyBlocks;
    args.ropeCache = Describe("rope_cache", ropeCache);
    args.ropeSize = ropeCache ? ropeCache->size(3) : 0;
    args.scoreFactor = scale;
    return args;
}

void MlaDecode(const at::Tensor& queryLatent, const at::Tensor& queryRope, const at::Tensor& latentCache,
               const at::Tensor& ropeCache, const at::Tensor& table, const at::Tensor& lengths,
               const MaybeTensor& queryStarts, const at::Tensor& out, const MaybeTensor& lse, double scale,
               bool batchInvariant) {
    NpoAttentionArgs args =
        MlaArguments(queryLatent, queryRope, latentCache, ropeCache, table, lengths, queryStarts, out, lse, scale);
    args.causal = true;
    Enqueue("npo_mla_decode", args, out, batchInvariant);
}

// It is not `causal`, since the keys past a query never enter a step.
void SparseMla(const at::Tensor& queryLatent, const MaybeTensor& queryRope, const at::Tensor& latentCache,
               const MaybeTensor& ropeCache, const at::Tensor& table, const at::Tensor& lengths,
               const at::Tensor& lists, const MaybeTensor& queryStarts, const MaybeTensor& sinks, const at::Tensor& out,
               const MaybeTensor& lse, double scale) {
    NpoAttentionArgs args =
        MlaArguments(queryLatent, queryRope, latentCache, ropeCache, table, lengths, queryStarts, out, lse, scale);
    Count("the token count of latent_cache", latentCache.size(0) * latentCache.size(1));
    args.lists = Describe("indices", lists);
    args.listSize = Count("the width of indices", lists.size(1));
    args.sinks = Describe("sinks", sinks);
    Enqueue("npo_sparse_mla", args, out, false);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu_paged_ops, m) {
    m.def(
        "paged_attention.npu(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, "
        "Tensor context_lens, Tensor? cu_seqlens_q, Tensor? value_block_table, Tensor? sinks, Tensor? alibi_slopes, "
        "Tensor? bias, Tensor? key_ranges, Tensor? tree_mask, Tensor? k_scale, Tensor? v_scale, Tensor(a!) out, "
        "Tensor(b!)? lse, float score_factor, float value_factor, int? window, float? softcap, bool causal, bool "
        "batch_invariant) -> ()");
    m.def(
        "varlen_attention.npu(Tensor query, Tensor key, Tensor value, Tensor cu_seqlens_q, Tensor cu_seqlens_k, "
        "Tensor? sinks, Tensor? alibi_slopes, Tensor? bias, Tensor? key_ranges, Tensor(a!) out, Tensor(b!)? lse, "
        "float? scale, int? window, float? softcap, bool causal, bool batch_invariant) -> ()");
    m.def(
        "mla_decode.npu(Tensor q_nope, Tensor q_rope, Tensor latent_cache, Tensor rope_cache, Tensor block_table, "
        "Tensor context_lens, Tensor? cu_seqlens_q, Tensor(a!) out, Tensor(b!)? lse, float scale, "
        "bool batch_invariant) -> ()");
    m.def(
        "sparse_mla.npu(Tensor q_nope, Tensor? q_rope, Tensor latent_cache, Tensor? rope_cache, Tensor block_table, "
        "Tensor context_lens, Tensor indices, Tensor? cu_seqlens_q, Tensor? sinks, Tensor(a!) out, Tensor(b!)? lse, "
        "float scale) -> ()");
}

TORCH_LIBRARY_IMPL(npu_paged_ops, PrivateUse1, m) {
    m.impl("paged_attention.npu", PagedAttention);
    m.impl("varlen_attention.npu", VarlenAttention);
    m.impl("mla_decode.npu", MlaDecode);
    m.impl("sparse_mla.npu", SparseMla);
}

}  // namespace npo
