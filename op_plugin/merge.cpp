// Joining two partial attention results.
#include "device.h"

namespace npo {
namespace {

void Merge(const at::Tensor& outA, const at::Tensor& lseA, const at::Tensor& outB, const at::Tensor& lseB,
           const at::Tensor& out, const at::Tensor& lse) {
    NpoMergeArgs args{};
    args.outA = Describe("out_a", outA);
    args.lseA = Describe("lse_a", lseA);
    args.outB = Describe("out_b", outB);
    args.lseB = Describe("lse_b", lseB);
    args.out = Describe("out", out);
    args.lse = Describe("lse", lse);
    args.tokens = Count("the token count", out.size(0));
    args.heads = Count("the head count", out.size(1));
    args.size = Count("the head size", out.size(2));
    if (lse.numel() == 0) {
        return;
    }
    args.chunk = ChunkMerge(args.heads, args.size);
    const Device device(out);
    const uint64_t tokenBytes = 2 * out.size(1) * out.size(2) * out.element_size();
    const uint32_t cores = CoresForTokens(args.tokens, tokenBytes, device.VectorCores());
    device.Enqueue("npo_merge", [cores, args](void* stream) { return LaunchMerge(cores, stream, args); });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu_paged_ops, m) {
    m.def(
        "merge_attention.npu(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, Tensor(a!) out, Tensor(b!) lse) "
        "-> ()");
}

TORCH_LIBRARY_IMPL(npu_paged_ops, PrivateUse1, m) {
    m.impl("merge_attention.npu", Merge);
}

}  // namespace npo
