#include "tiling.h"

#include <algorithm>
#include <limits>

namespace npo {
namespace {

constexpr uint32_t kL1Bytes = 512 * 1024 - 128;
constexpr uint32_t kMaxQueryBytes = 128 * 1024;
constexpr uint32_t kMaxSlots = 6;  // there are six event ids
constexpr uint32_t kLeastSlots = 5;
constexpr uint32_t kLineBytes = 512;  // of L2; no two cores write to one
constexpr uint32_t kLeastCoreBytes = 4096;
constexpr uint32_t kUnlimited = std::numeric_limits<uint32_t>::max();

uint64_t DivUp(uint64_t a, uint64_t b) {
    return (a + b - 1) / b;
}

uint32_t PadTo(uint32_t a, uint32_t multiple) {
    return DivUp(a, multiple) * multiple;
}

// The size of the fewest equal parts that have at most `most` each.
uint32_t EvenSize(uint32_t items, uint32_t most) {
    return DivUp(items, DivUp(items, most));
}

// For a buffer of `rows` rows. It takes several tokens only if it takes all their heads.
NpoChunk Chunk(uint32_t heads, uint32_t cols, uint32_t rows, uint32_t mostTokens) {
    return {std::clamp(rows / heads, 1u, mostTokens), EvenSize(heads, rows), cols};
}

// As many as a vector core's accumulator and the cube core's L1 allow.
uint32_t MostTileRows(const NpoAttentionTiling& t, uint32_t elementBytes) {
    const uint32_t rows =
        std::min({kMaxTileRows, 2 * (kAccumulatorValues / t.valuePitch), kMaxQueryBytes / (t.keyPitch * elementBytes)});
    return rows / kCubeSide * kCubeSide;
}

// The heads of a group share their keys, so they go into one tile first. Two vector cores halve it by tokens.
void ShapeTile(NpoAttentionTiling& t, const AttentionShape& shape, uint32_t mostRows) {
    t.tileHeads = EvenSize(shape.group, mostRows);
    const uint32_t pairs = mostRows / 2 / shape.group;
    t.tileTokens = shape.oneQueryEach || pairs == 0 ? 1 : std::min(2 * pairs, PadTo(shape.tokens, 2));
    t.rows = PadTo(t.tileTokens * t.tileHeads, kCubeSide);
}

// A step's values must all be in L1 at once, with a slot to spare for the next load. MLA holds its keys from one
// product to the other, so it has two steps there.
void ShapeSteps(NpoAttentionTiling& t, const AttentionShape& shape, uint32_t mostRows) {
    const auto slotsBeside = [&](uint32_t rows) {
        const uint32_t taken = rows * (t.keyPitch + t.kvTile) * shape.elementBytes;
        return (kL1Bytes - taken) / (t.loadKeys * std::max(t.keyPitch, t.valuePitch) * shape.elementBytes);
    };
    t.loadKeys = kMaxKvTile / 2;
    do {
        t.loadKeys /= 2;
        t.kvTile = t.loadKeys * (shape.ropeSize > 0 ? 2 : 4);
    } while (slotsBeside(mostRows) < kLeastSlots);
    t.slots = std::min(slotsBeside(t.rows), kMaxSlots);
}

// The lengths are on the device, so this goes by the longest that the table allows.
void ChooseCores(NpoAttentionTiling& t, const AttentionShape& shape, uint32_t cubeCores) {
    const uint64_t perLane = std::min<uint64_t>(shape.tokens, shape.tokens / t.tileTokens + uint64_t{shape.batch} + 1);
    const uint64_t tiles = std::min<uint64_t>(perLane * shape.kvHeads * DivUp(shape.group, t.tileHeads), kUnlimited);
    const uint64_t units = 1 + DivUp(shape.capacity, t.loadKeys);  // with a tile's overhead
    t.cores = std::min<uint64_t>(DivUp(tiles * units, kLeastUnits), cubeCores);
    t.splitKv = !shape.batchInvariant && shape.capacity > t.loadKeys && t.cores > 1;
}

// kernels_ascendc/attention/workspace.h has the shapes.
void LayOutWorkspace(NpoAttentionTiling& t, uint32_t elementBytes) {
    const uint32_t partial = 2 * kMaxCoreRows + t.rows / 2 * t.valuePitch;
    t.weightsAt = 2 * t.rows * t.kvTile * sizeof(float);
    t.productsAt = t.weightsAt + 2 * t.rows * t.kvTile * elementBytes;
    t.partialsAt = t.productsAt + 2 * t.rows * t.valuePitch * sizeof(float);
    t.recordsAt = t.partialsAt + (t.splitKv ? 2 * kPartialsPerCore * partial * sizeof(float) : 0);
    t.coreBytes = PadTo(t.recordsAt + 2 * kPartialsPerCore * kRecordWords * sizeof(int32_t), kLineBytes);
}

}  // namespace

uint32_t CoresForTokens(uint64_t tokens, uint64_t tokenBytes, uint32_t vectorCores) {
    const uint64_t tokensEach = DivUp(kLeastCoreBytes, std::max<uint64_t>(tokenBytes, 1));
    return std::clamp<uint64_t>(DivUp(tokens, tokensEach), 1, vectorCores);
}

NpoChunk ChunkLoad(uint32_t heads, uint32_t headBytes) {
    const uint32_t cols = std::min(headBytes, kLoadSlotBytes);
    return Chunk(heads, cols, kLoadSlotBytes / PadTo(cols, kDataBlockBytes), kUnlimited);
}

NpoChunk ChunkTokens(uint32_t heads, uint32_t size, uint32_t elementBytes, uint32_t pairs, bool scaled) {
    const uint32_t values = kTokenSlotBytes / elementBytes;
    const uint32_t cols = std::min(size, pairs > 0 || scaled ? kMaxVectorCols : values);
    const uint32_t rowPairs = std::min(pairs, cols / 2);
    const uint32_t half = PadTo(rowPairs, 16);  // a row is sorted into two padded halves and the rest
    const uint32_t pitch = PadTo(2 * half + cols - 2 * rowPairs, elementBytes == 1 ? 32 : 16);
    const uint32_t rows = std::min(values / pitch, scaled ? kMaxVectorRows : kUnlimited);
    return Chunk(heads, cols, rows, pairs > 0 ? kTableSlotValues / half : kUnlimited);
}

NpoChunk ChunkMerge(uint32_t heads, uint32_t size) {
    const uint32_t cols = std::clamp(size, 1u, kMaxVectorCols);
    return Chunk(heads, cols, std::min(kMergeSlotValues / PadTo(cols, 16), kMaxVectorRows), kUnlimited);
}

NpoAttentionTiling TileAttention(const AttentionShape& shape, uint32_t cubeCores) {
    NpoAttentionTiling t{};
    t.keyPitch = PadTo(PadTo(shape.keySize, kDataBlockBytes / shape.elementBytes) + shape.ropeSize, kCubeSide);
    t.valuePitch = PadTo(shape.valueSize, kCubeSide);
    t.chunkValues = shape.scoreOptions || shape.elementBytes == sizeof(float) ? 4096 : 8192;
    const uint32_t mostRows = MostTileRows(t, shape.elementBytes);
    ShapeTile(t, shape, mostRows);
    ShapeSteps(t, shape, mostRows);
    ChooseCores(t, shape, cubeCores);
    LayOutWorkspace(t, shape.elementBytes);
    return t;
}

}  // namespace npo
