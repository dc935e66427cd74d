// What the host tells the kernels. Each kernel takes one of these structs by value, so nothing is copied to the device.
//
// CANN's stub generator lifts the structs out of this file by their text. They must stay in the global namespace and
// hold only numbers, arrays of numbers and each other.
#pragma once

#include <cstdint>

namespace npo {

enum Dtype : int32_t { kAbsent, kFloat32, kFloat16, kBFloat16, kInt8, kInt32, kUInt32, kInt64 };

constexpr uint32_t kDataBlockBytes = 32;  // a DataBlock is the unit of UB and L1 addresses; a block is a cache page
constexpr uint32_t kCubeSide = 16;        // rows of a fractal, the cube's unit

// Buffer sizes that both the kernels and their tiling depend on.
constexpr uint32_t kLoadSlotBytes = 40 * 1024;
constexpr uint32_t kTokenSlotBytes = 16 * 1024;
constexpr uint32_t kTableSlotValues = 1024;  // of cos, and of sin
constexpr uint32_t kMaxVectorCols = 1024;    // a row of floats must span at most 255 DataBlocks
constexpr uint32_t kMaxVectorRows = 128;
constexpr uint32_t kMergeSlotValues = 4096;
constexpr uint32_t kMaxTileRows = 128;  // of a query tile, which two vector cores share
constexpr uint32_t kMaxCoreRows = kMaxTileRows / 2;
constexpr uint32_t kMaxKvTile = 512;
constexpr uint32_t kPanelBytes = 256;  // of a row: the depth of a product that L0 holds at once
constexpr uint32_t kMaxBandSlots = 4;
constexpr uint32_t kMaxBuffers = 3;
constexpr uint32_t kMaxChunkSlots = 3;

// A core's share of attention is at least this many units of `loadKeys` keys. Fewer would not repay a cut.
// A tile has no more KV heads than this, so that each core between two cuts gets some of its keys.
constexpr int64_t kLeastUnits = 4;

// The share has two phases, and may begin and end inside a tile in each.
constexpr uint32_t kPhases = 2;
constexpr uint32_t kPartialsPerCore = 2 * kPhases;
constexpr uint32_t kRecordWords = 8;

}  // namespace npo

struct NpoTensor {
    uint64_t address;
    uint64_t span;      // bytes from the first element to the end of the last
    int64_t stride[3];  // in elements; the dense last axis of data has no entry
    int64_t dtype;
};

struct NpoProbeArgs {
    NpoTensor words;  // two, one for each kind of kernel
};

// How much of a [T, H, D] tensor one UB buffer takes.
struct NpoChunk {
    uint32_t tokens;
    uint32_t heads;
    uint32_t cols;
};

// K's or V's. The load moves bytes, so sizes and strides count bytes.
struct NpoLoadPass {
    NpoTensor cache;
    NpoTensor rows;
    NpoChunk chunk;
    uint32_t size;
};

struct NpoLoadArgs {
    NpoLoadPass pass[2];
    NpoTensor table;
    NpoTensor lengths;
    NpoTensor starts;
    int64_t blocks;
    int32_t batch;
    int32_t rows;
    int32_t capacity;  // tokens that a row of the table holds
    int32_t pageSize;
    uint32_t heads;
    uint32_t cumsum;
};

// Takes the tokens of `source` to `target`, rotating and dividing them on the way if asked.
struct NpoTokenPass {
    NpoTensor source;  // [T, H, D]
    NpoTensor target;  // [T, H, D], or a cache if `paged`
    NpoTensor scale;   // one divisor a head
    NpoChunk chunk;
    float divisor;  // if `scaled` without `scale`
    uint32_t heads;
    uint32_t size;
    uint32_t rotated;
    uint32_t scaled;
    uint32_t paged;
    uint32_t reserved;
};

struct NpoTokenArgs {
    NpoTokenPass pass[3];
    NpoTensor slots;
    NpoTensor positions;  // [T, axisCount]
    NpoTensor axes;
    NpoTensor cos;
    NpoTensor sin;
    int64_t slotCount;
    int64_t tableRows;
    int64_t pageSize;
    uint32_t passes;
    uint32_t tokens;
    uint32_t pairs;  // R / 2
    uint32_t interleaved;
    uint32_t axisCount;
    uint32_t reserved;
};

struct NpoMergeArgs {
    NpoTensor outA;
    NpoTensor lseA;
    NpoTensor outB;
    NpoTensor lseB;
    NpoTensor out;
    NpoTensor lse;
    NpoChunk chunk;
    uint32_t tokens;
    uint32_t heads;
    uint32_t size;
};

struct NpoAttentionTiling {
    uint32_t tileTokens;  // a query tile is tileTokens x tileHeads queries of one sequence and one KV head,
    uint32_t tileHeads;
    uint32_t loneKvHeads;  // but a sequence's only query takes the groups of this many KV heads into one tile
    uint32_t loadKeys;     // keys in one slot of L1; a power of 2
    uint32_t kvTile;       // keys in a key tile: one step's, between two handovers of cube and vector cores
    uint32_t valueKeys;    // a slot holds this many values, but only a band of `valueCols` of their channels
    uint32_t valueCols;
    uint32_t holdsLatent;  // MLA's keys stay in L1 from the first product to the second, where they are the values
    uint32_t slots;
    uint32_t slotBytes;
    uint32_t leftSlots;    // of L1 for queries, and as many for weights
    uint32_t buffers;      // steps that may have begun and not finished
    uint32_t keyPitch;     // padded channels of a key, its rope part included
    uint32_t valuePitch;   // and of a value
    uint32_t chunkValues;  // scores that a vector core holds at once
    uint32_t chunkSlots;   // chunks that may be loaded or in use
    uint32_t phases;       // that can have work
    uint32_t cores;        // cube cores in the launch
    uint32_t splitKv;      // whether a tile's keys may be shared among cores

    // Workspace, in bytes. Each cube core has `coreBytes`; the offsets are within those.
    uint32_t rows;  // the most that a tile of this call can have, rounded up
    uint32_t weightsAt;
    uint32_t productsAt;
    uint32_t partialsAt;
    uint32_t recordsAt;
    uint32_t coreBytes;
};

// Decode, prefill and MLA. MLA has the rope tensors, and its latent is both key and value.
struct NpoAttentionArgs {
    NpoTensor query;
    NpoTensor queryRope;
    NpoTensor keyCache;
    NpoTensor ropeCache;
    NpoTensor valueCache;
    NpoTensor keyTable;
    NpoTensor valueTable;
    NpoTensor lengths;
    NpoTensor queryStarts;
    NpoTensor keyStarts;  // of unpaged keys, which are one page, and have no tables or lengths
    NpoTensor keyRanges;
    NpoTensor treeMask;
    NpoTensor lists;  // [T, listSize], the keys of sparse MLA
    NpoTensor sinks;
    NpoTensor slopes;
    NpoTensor bias;
    NpoTensor keyScale;
    NpoTensor valueScale;
    NpoTensor out;
    NpoTensor lse;
    NpoTensor workspace;
    NpoAttentionTiling tiling;
    int64_t keyBlocks;
    int64_t valueBlocks;
    int32_t batch;
    int32_t tokens;
    int32_t capacity;  // the longest context that the tables and the bias cover
    int32_t pageSize;
    int32_t window;  // 0 for none. Only Visible reads this, `causal` and `keyRanges`
    uint32_t causal;
    uint32_t kvHeads;
    uint32_t group;  // query heads on a KV head
    uint32_t keySize;
    uint32_t ropeSize;
    uint32_t valueSize;
    float scoreFactor;
    float valueFactor;
    float softcap;  // 0 for none
    uint32_t listSize;
    uint32_t treeSize;  // 0 for none
};
