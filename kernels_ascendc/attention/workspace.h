// What cores hand each other through global memory, and the flags that say when.
#pragma once

#include "../common/base.h"

namespace npo {

constexpr uint8_t kCubeAndItsVectors = 2;  // a mode of CrossCoreSetFlag
constexpr uint16_t kScoresReady = 1;
constexpr uint16_t kWeightsReady = 2;
constexpr uint16_t kProductsReady = 3;

// What a vector core tells the combining kernel about a piece of a cut tile. No cores: there is no such piece.
enum RecordWord : uint32_t { kFirstToken, kTokenCount, kFirstHead, kHeadCount, kFirstCore, kCoreCount, kUsedWords };

// A cube core's part of the workspace. Each matrix has a ring of `buffers` buffers; no flag says that one
// is free, because its writer has by then waited for a later result of its reader.
class Workspace {
public:
    __aicore__ inline Workspace(const NpoAttentionArgs& args, uint32_t core)
        : all_(args.workspace), tiling_(args.tiling), base_(static_cast<uint64_t>(core) * args.tiling.coreBytes) {}

    // [rows, kvTile]
    __aicore__ inline GlobalTensor<float> Scores(uint32_t buffer) const {
        return Array<float>(0, buffer, tiling_.rows * tiling_.kvTile);
    }

    // [rows, kvTile]
    template <typename T>
    __aicore__ inline GlobalTensor<T> Weights(uint32_t buffer) const {
        return Array<T>(tiling_.weightsAt, buffer, tiling_.rows * tiling_.kvTile);
    }

    // [rows, valuePitch]
    __aicore__ inline GlobalTensor<float> Products(uint32_t buffer) const {
        return Array<float>(tiling_.productsAt, buffer, tiling_.rows * tiling_.valuePitch);
    }

    // In each phase, a core has at most one piece that continues a tile and one that others continue.
    __aicore__ static inline uint32_t PartialIndex(uint32_t phase, bool continues) {
        return 2 * phase + (continues ? 1 : 0);
    }

    // kMaxCoreRows peaks, as many totals, then the unnormalized result, [rows / 2, valuePitch].
    __aicore__ inline GlobalTensor<float> Partial(uint32_t vectorCore, uint32_t index) const {
        const uint32_t count = 2 * kMaxCoreRows + tiling_.rows / 2 * tiling_.valuePitch;
        return Array<float>(tiling_.partialsAt, 2 * index + vectorCore, count);
    }

    // [kPartialsPerCore, kRecordWords]
    __aicore__ inline GlobalTensor<int32_t> Records(uint32_t vectorCore) const {
        return Array<int32_t>(tiling_.recordsAt, vectorCore, kPartialsPerCore * kRecordWords);
    }

private:
    template <typename T>
    __aicore__ inline GlobalTensor<T> Array(uint32_t at, uint32_t index, uint32_t count) const {
        GlobalTensor<T> array;
        array.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(all_.address + base_ + at + index * count * sizeof(T)),
                              count);
        return array;
    }

    const NpoTensor& all_;
    const NpoAttentionTiling& tiling_;
    uint64_t base_;
};

}  // namespace npo
