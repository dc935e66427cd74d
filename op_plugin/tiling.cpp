#include "tiling.h"

#include <algorithm>
#include <limits>

namespace npo {
namespace {

constexpr uint32_t kL1Bytes = 512 * 1024 - 128;
constexpr uint32_t kMaxQueryBytes = 144 * 1024;   // MLA's 128 heads
constexpr uint32_t kMaxKeySlotBytes = 76 * 1024;  // three fit beside those and their weights
constexpr uint32_t kMaxSlots = 6;                 // there are six event ids
constexpr uint32_t kBandCols = 256;
constexpr uint32_t kBurstBytes = 512;  // shorter rows waste some of HBM's bandwidth

constexpr uint32_t kUbBytes = 184 * 1024;
constexpr uint32_t kAccumulatorValues = 16 * 1024;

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

// As many as a vector core's accumulator and the cube core's L1 allow. The accumulator takes most of UB where that
// keeps a group's heads in one tile, since each tile of them loads the keys again.
uint32_t MostTileRows(const NpoAttentionTiling& t, const AttentionShape& shape) {
    const auto rowsFor = [&](uint32_t values) {
        const uint32_t queries = kMaxQueryBytes / (t.keyPitch * shape.elementBytes);
        return std::min({kMaxTileRows, 2 * (values / t.valuePitch), queries}) / kCubeSide * kCubeSide;
    };
    const bool roomy = shape.elementBytes == 2 && !shape.scoreOptions;
    return rowsFor(roomy && shape.group > rowsFor(kAccumulatorValues) ? 2 * kAccumulatorValues : kAccumulatorValues);
}

// A lone query takes neighbouring KV heads together, for longer rows and fewer DMAs, while their groups fit in one row
// of fractals. That must leave each core a step, or several tiles if those may not be cut, or the shares are uneven.
uint32_t LoneKvHeads(const AttentionShape& shape, uint32_t cubeCores) {
    if (!shape.kvHeadsAlike || shape.keySize % kCubeSide != 0 || shape.valueSize % kCubeSide != 0) {
        return 1;
    }
    const uint64_t tiles = uint64_t{shape.batch} * shape.kvHeads;
    const uint64_t shares = shape.batchInvariant ? tiles / 8 : tiles * DivUp(shape.capacity, kMaxKvTile);
    const uint32_t headBytes = std::max(shape.keySize, shape.valueSize) * shape.elementBytes;
    uint32_t count =
        std::min<uint64_t>({kCubeSide / shape.group, kBurstBytes / headBytes, shares / cubeCores, kLeastUnits});
    while (count > 1 && shape.kvHeads % count != 0) {
        --count;
    }
    return std::max(count, 1u);
}

// The heads of a group share their keys, so they go into one tile first. Two vector cores halve it by tokens.
void ShapeTile(NpoAttentionTiling& t, const AttentionShape& shape, uint32_t cubeCores) {
    const uint32_t mostRows = MostTileRows(t, shape);
    t.loneKvHeads = LoneKvHeads(shape, cubeCores);
    t.tileHeads = EvenSize(shape.group, mostRows);
    const uint32_t pairs = mostRows / 2 / shape.group;
    t.tileTokens = shape.oneQueryEach || pairs == 0 ? 1 : std::min(2 * pairs, PadTo(shape.tokens, 2));
    t.rows = PadTo(t.tileTokens * t.tileHeads, kCubeSide);
    t.phases = t.tileTokens == 1 ? 1 : kPhases;  // tiles of one token are all of one kind
}

uint32_t LeftBytes(const NpoAttentionTiling& t, uint32_t rows, uint32_t elementBytes) {
    return rows * (t.keyPitch + t.kvTile) * elementBytes;
}

uint32_t SlotsBeside(const NpoAttentionTiling& t, uint32_t rows, uint32_t elementBytes) {
    return std::min((kL1Bytes - LeftBytes(t, rows, elementBytes)) / t.slotBytes, kMaxSlots);
}

// With few heads, MLA is bound by memory. Steps of two slots then let L1 hold two of them and the next load, so that
// the latent is loaded once. With more heads, the products that each such step sends through L2 would cost more.
bool HoldLatent(NpoAttentionTiling& t, const AttentionShape& shape) {
    t.kvTile = 2 * t.loadKeys;
    t.valueKeys = t.loadKeys;
    t.valueCols = t.valuePitch;
    t.slotBytes = t.loadKeys * t.keyPitch * shape.elementBytes;
    return shape.ropeSize > 0 && shape.elementBytes == 2 && shape.group <= kMaxTileRows / 2 &&
           SlotsBeside(t, MostTileRows(t, shape), shape.elementBytes) > 4;
}

// A band of a step's values must be in L1 at once, with a slot to spare for the next load. Where few slots fit, the
// band is half as wide, and takes half as many.
void StreamValues(NpoAttentionTiling& t, uint32_t elementBytes) {
    t.kvTile = kMaxBandSlots * kPanelBytes / elementBytes;
    for (uint32_t bandSlots : {kMaxBandSlots, kMaxBandSlots / 2}) {
        t.valueKeys = t.kvTile / bandSlots;
        t.valueCols = std::min(t.loneKvHeads * t.valuePitch, kBandCols * bandSlots / kMaxBandSlots);
        t.slotBytes = std::max(t.loadKeys * t.loneKvHeads * t.keyPitch, t.valueKeys * t.valueCols) * elementBytes;
        if (SlotsBeside(t, t.rows, elementBytes) > bandSlots) {
            return;
        }
    }
}

void ShapeSteps(NpoAttentionTiling& t, const AttentionShape& shape) {
    t.loadKeys = kPanelBytes / shape.elementBytes;
    while (t.loadKeys * t.keyPitch * shape.elementBytes > kMaxKeySlotBytes) {
        t.loadKeys /= 2;
    }
    t.holdsLatent = HoldLatent(t, shape);
    if (!t.holdsLatent) {
        StreamValues(t, shape.elementBytes);
    }
    t.slots = SlotsBeside(t, t.rows, shape.elementBytes);
    t.leftSlots = t.slots * t.slotBytes + 2 * LeftBytes(t, t.rows, shape.elementBytes) <= kL1Bytes ? 2 : 1;

    // A third buffer hides the handovers of short steps. Wide ones are long, and it would be a large one.
    t.buffers = t.holdsLatent || t.rows * t.valuePitch > 128 * 128 ? 2 : 3;
}

// Beside the accumulator and the slots for scores and products, UB has two for weights, scratch for reductions and for
// the options, and vectors of a number for each row.
void ShareUb(NpoAttentionTiling& t, const AttentionShape& shape) {
    const auto slotsFor = [&](uint32_t values) {
        const uint32_t scratch = shape.scoreOptions ? 3 * values + kMaxKvTile + 2 * kMaxCoreRows : values / 64 * 9;
        const uint32_t floats = t.rows / 2 * t.valuePitch + scratch + 21 * kMaxCoreRows;
        const uint32_t taken = floats * sizeof(float) + 2 * values * shape.elementBytes;
        return (kUbBytes - std::min(kUbBytes, taken)) / (values * sizeof(float));
    };
    t.chunkValues = shape.scoreOptions || shape.elementBytes == sizeof(float) || slotsFor(8192) < 2 ? 4096 : 8192;
    t.chunkSlots = std::min<uint32_t>(slotsFor(t.chunkValues), kMaxChunkSlots);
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
    t.weightsAt = t.buffers * t.rows * t.kvTile * sizeof(float);
    t.productsAt = t.weightsAt + t.buffers * t.rows * t.kvTile * elementBytes;
    t.partialsAt = t.productsAt + t.buffers * t.rows * t.valuePitch * sizeof(float);
    t.recordsAt = t.partialsAt + (t.splitKv ? 2 * 2 * t.phases * partial * sizeof(float) : 0);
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
    ShapeTile(t, shape, cubeCores);
    ShapeSteps(t, shape);
    ShareUb(t, shape);
    ChooseCores(t, shape, cubeCores);
    LayOutWorkspace(t, shape.elementBytes);
    return t;
}

}  // namespace npo
