// Holds the tiling to the chip's limits over every head size. Prints what is broken, and fails if anything is.
#include "tiling.h"

#include <algorithm>
#include <cstdio>
#include <set>

using namespace npo;

namespace {

std::set<int> brokenLines;

#define EXPECT(condition)                                      \
    if (!(condition) && brokenLines.insert(__LINE__).second) { \
        std::printf("line %d: %s\n", __LINE__, #condition);    \
    }

uint32_t Pad(uint32_t a, uint32_t multiple) {
    return (a + multiple - 1) / multiple * multiple;
}

void CheckLimits(const AttentionShape& s, const NpoAttentionTiling& t, uint32_t cubeCores) {
    const uint32_t loneRows = t.loneKvHeads * t.tileHeads;
    const uint32_t coreRows = std::max(t.tileTokens / 2 * t.tileHeads, (loneRows + 1) / 2);
    EXPECT(t.leftSlots * t.rows * (t.keyPitch + t.kvTile) * s.elementBytes + t.slots * t.slotBytes <= 512 * 1024 - 128);
    EXPECT(t.keyPitch >= s.keySize + s.ropeSize && t.valuePitch >= s.valueSize);
    EXPECT(t.rows % 16 == 0 && t.rows <= 128 && t.rows >= t.tileTokens * t.tileHeads && coreRows <= t.rows / 2);
    EXPECT(t.tileHeads >= 1 && t.tileHeads <= s.group &&
           (t.tileTokens == 1 || (t.tileHeads == s.group && t.tileTokens % 2 == 0)));
    EXPECT(s.kvHeads % t.loneKvHeads == 0 && t.loneKvHeads <= kLeastUnits);
    EXPECT(t.loneKvHeads == 1 || (s.kvHeadsAlike && loneRows <= 16 && t.valueCols % s.valueSize == 0));
    EXPECT(t.loadKeys >= 16 && t.loadKeys <= 128 && (t.loadKeys & (t.loadKeys - 1)) == 0);
    EXPECT(t.slotBytes >= t.loadKeys * t.loneKvHeads * t.keyPitch * s.elementBytes);
    EXPECT(t.slotBytes >= t.valueKeys * t.valueCols * s.elementBytes && t.kvTile <= kMaxBandSlots * t.valueKeys);
    EXPECT(t.slots <= 6 && t.slots > t.kvTile / t.valueKeys * (t.holdsLatent ? t.buffers : 1));
    EXPECT(t.buffers >= 2 && t.buffers <= kMaxBuffers && t.leftSlots >= 1 && t.leftSlots <= 2);
    EXPECT(t.kvTile <= kMaxKvTile && t.chunkValues >= 8 * t.kvTile && t.chunkValues >= t.valuePitch);
    const uint32_t chunkBytes = 4 * t.chunkSlots + 2 * s.elementBytes + (s.scoreOptions ? 12 : 0);
    EXPECT(t.chunkSlots >= 2 && 2 * t.rows * t.valuePitch + t.chunkValues * chunkBytes <= 176 * 1024);
    const uint32_t joinedRows = (t.rows + 2) / 3;
    const uint32_t joined = joinedRows * t.valuePitch + 4 * cubeCores * Pad(joinedRows, 8) + 14 * kMaxCoreRows;
    EXPECT(4 * joined + t.chunkValues * (4 * t.chunkSlots + 2 * s.elementBytes) <= 184 * 1024);
    EXPECT(t.cores >= 1 && t.cores <= cubeCores && !(t.splitKv && s.batchInvariant));
    EXPECT(t.weightsAt < t.productsAt && t.productsAt < t.partialsAt && t.partialsAt <= t.recordsAt);
    EXPECT(t.recordsAt < t.coreBytes && t.coreBytes % 512 == 0 && t.coreBytes <= 2 << 20);
}

// Neither the batch, nor the table's width, nor the chip may change the order of a row's arithmetic.
void CheckAttention(AttentionShape s) {
    s.batch = 300, s.tokens = 5000, s.capacity = 1 << 20;
    const NpoAttentionTiling large = TileAttention(s, 24);
    CheckLimits(s, large, 24);
    EXPECT(large.cores == 24 && large.splitKv);
    s.batch = 1, s.tokens = 3, s.capacity = 7, s.batchInvariant = true;
    const NpoAttentionTiling small = TileAttention(s, 20);
    CheckLimits(s, small, 20);
    EXPECT(small.kvTile == large.kvTile && small.loadKeys == large.loadKeys && small.tileHeads == large.tileHeads);
    EXPECT(small.tileTokens == large.tileTokens || small.tileTokens >= s.tokens);
}

void CheckChunk(const NpoChunk& b, uint32_t heads, uint32_t size, uint32_t pitch, uint32_t room) {
    EXPECT(b.tokens >= 1 && b.heads >= 1 && b.heads <= heads && b.cols >= 1 && b.cols <= size);
    EXPECT(b.tokens == 1 || b.heads == heads);
    EXPECT(b.tokens * b.heads * pitch <= room);
}

void CheckRows(uint32_t heads, uint32_t size) {
    const NpoChunk load = ChunkLoad(heads, size);
    CheckChunk(load, heads, size, Pad(load.cols, 32), kLoadSlotBytes);
    const NpoChunk merge = ChunkMerge(heads, size);
    CheckChunk(merge, heads, size, Pad(merge.cols, 16), kMergeSlotValues);
    EXPECT(merge.tokens * merge.heads <= kMaxVectorRows && merge.cols <= kMaxVectorCols);
    const NpoChunk bytes = ChunkTokens(heads, size, 1, 0, false);
    CheckChunk(bytes, heads, size, Pad(bytes.cols, 32), kTokenSlotBytes);
    for (uint32_t elementBytes : {2, 4}) {
        for (uint32_t pairs : {0u, std::min(size / 2, 1u), size / 5, size / 2}) {
            const NpoChunk b = ChunkTokens(heads, size, elementBytes, pairs, true);
            const uint32_t held = std::min(pairs, b.cols / 2);
            CheckChunk(b, heads, size, Pad(2 * Pad(held, 16) + b.cols - 2 * held, 16), kTokenSlotBytes / elementBytes);
            EXPECT(b.tokens * Pad(held, 16) <= kTableSlotValues);
            EXPECT(b.tokens * b.heads <= kMaxVectorRows && b.cols <= kMaxVectorCols);
        }
    }
}

}  // namespace

int main() {
    for (uint32_t elementBytes : {2, 4}) {
        for (uint32_t group : {1, 3, 4, 7, 16, 40, 65, 128, 200}) {
            for (uint32_t d = 1; d <= 576; ++d) {
                for (uint32_t dv : {1u, d, 128u, 257u, 576u}) {
                    CheckAttention(
                        {elementBytes, 0, 0, 6, group, d, 0, dv, 0, d % 2 == 0, d % 3 == 0, false, d % 5 != 0});
                }
                CheckAttention(
                    {elementBytes, 0, 0, 1, group, d, 577 - d - (d < 576), d, 0, false, false, false, false});
            }
        }
    }
    for (uint32_t heads : {1, 3, 8, 40, 129, 5000}) {
        for (uint32_t size = 1; size < 100000; size += 1 + size / 50) {
            CheckRows(heads, size);
        }
    }

    const NpoAttentionTiling llama =
        TileAttention({2, 1, 8192, 8, 4, 128, 0, 128, 8192, false, false, false, true}, 24);
    EXPECT(llama.tileTokens == 32 && llama.tileHeads == 4 && llama.kvTile == 512);
    const NpoAttentionTiling mla =
        TileAttention({2, 64, 64, 1, 128, 512, 64, 512, 4096, true, false, false, false}, 24);
    EXPECT(mla.tileHeads == 128 && mla.kvTile == 512 && !mla.holdsLatent && llama.loneKvHeads == 2);
    const NpoAttentionTiling tiny = TileAttention({2, 1, 1, 1, 4, 128, 0, 128, 16, true, false, false, true}, 24);
    EXPECT(tiny.cores == 1 && !tiny.splitKv);
    EXPECT(CoresForTokens(8192, 4096, 40) == 40 && CoresForTokens(32, 10240, 48) == 32);
    EXPECT(CoresForTokens(100, 8, 48) == 1 && CoresForTokens(1, 1 << 30, 48) == 1);
    return brokenLines.empty() ? 0 : 1;
}
