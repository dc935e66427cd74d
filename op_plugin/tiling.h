// How each kernel cuts up its work. Pure functions of shapes and core counts: no tensor's values, and no torch.
#pragma once

#include "arguments.h"

namespace npo {

// Vector cores for `tokens` tokens of `tokenBytes` each: no more than have something worth starting for.
uint32_t CoresForTokens(uint64_t tokens, uint64_t tokenBytes, uint32_t vectorCores);

NpoChunk ChunkLoad(uint32_t heads, uint32_t headBytes);

// `pairs` is 0 for a pass that does not rotate.
NpoChunk ChunkTokens(uint32_t heads, uint32_t size, uint32_t elementBytes, uint32_t pairs, bool scaled);

NpoChunk ChunkMerge(uint32_t heads, uint32_t size);

struct AttentionShape {
    uint32_t elementBytes;
    uint32_t batch;
    uint32_t tokens;
    uint32_t kvHeads;
    uint32_t group;
    uint32_t keySize;
    uint32_t ropeSize;  // 0 unless MLA
    uint32_t valueSize;
    uint32_t capacity;
    bool oneQueryEach;
    bool scoreOptions;  // a soft cap, ALiBi or a bias
    bool batchInvariant;
    bool kvHeadsAlike;  // they lie side by side in both caches, and share their scales
};

// Whatever decides the order of a row's arithmetic depends on dtype, heads and head sizes alone, apart from split-KV.
NpoAttentionTiling TileAttention(const AttentionShape& shape, uint32_t cubeCores);

}  // namespace npo
