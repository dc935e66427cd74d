// The cube core's half of attention: scores = Q K^T, and products = weights V.
#pragma once

#include "../common/rows.h"
#include "matmul.h"
#include "schedule.h"
#include "workspace.h"

namespace npo {

template <typename T>
class CubeStages {
public:
    __aicore__ inline explicit CubeStages(const NpoAttentionArgs& args)
        : args_(args),
          tiling_(args.tiling),
          workspace_(args, AscendC::GetBlockIdx()),
          keyTable_(args.keyTable),
          valueTable_(args.valueTable),
          ropeAt_(PadTo(args.keySize, L1Matrix<T>::kWidth)),
          slotPitch_(Most(tiling_.keyPitch, tiling_.valuePitch)),
          l1_(TPosition::A1),
          cached_(l1_, tiling_.slots, tiling_.loadKeys * slotPitch_ * sizeof(T)),
          queries_(l1_, 1, tiling_.rows * tiling_.keyPitch * sizeof(T), 0),
          weights_(l1_, 1, tiling_.rows * tiling_.kvTile * sizeof(T), 1) {}

    __aicore__ inline void Run() {
        RunPipeline(args_, AscendC::GetBlockIdx(), *this);
        multiplier_.Close();
        cached_.Close();
        queries_.Close();
        weights_.Close();
    }

    __aicore__ inline void Begin(const Step& step) {
        if (step.keys.count == 0) {
            return;
        }
        const uint32_t rows = step.tile.RowCount();
        const L1Matrix<T> q = L1Matrix<T>::ByColumns(queries_.template At<T>(0), rows);
        if (step.first) {
            queries_.Acquire();
            LoadQueries(q, 0, args_.query, args_.keySize, step.tile);
            if (Latent()) {
                LoadQueries(q, ropeAt_, args_.queryRope, args_.ropeSize, step.tile);
            }
        }
        const GlobalTensor<float> scores = workspace_.Scores(step.parity);
        for (uint32_t i = 0, done = 0; done < step.keys.count; ++i, done += tiling_.loadKeys) {
            const Range keys = KeysFrom(step, done);
            const uint32_t slot = held_[step.parity][i] = cached_.Acquire();
            LoadPages(Cached(slot), keyTable_, args_.keyBlocks, args_.keyCache, args_.keySize, step, keys);
            Fence<HardEvent::MTE2_MTE1>();
            multiplier_.Begin(Most(rows, kLeastRows), keys.count);
            multiplier_.AddTransposed(q, Cached(slot), Latent() ? ropeAt_ + args_.ropeSize : args_.keySize);
            multiplier_.End(scores[done], rows, tiling_.kvTile);
            if (!Latent()) {
                cached_.Release(slot);
            }
        }
        if (step.last) {
            queries_.Release(0);
        }
        AscendC::CrossCoreSetFlag<kCubeAndItsVectors, PIPE_FIX>(kScoresReady);
    }

    __aicore__ inline void Finish(const Step& step) {
        if (step.keys.count == 0) {
            return;
        }
        uint32_t* slots = held_[step.parity];
        if (!Latent()) {  // the values load while the vector cores are still at the softmax
            for (uint32_t i = 0, done = 0; done < step.keys.count; ++i, done += tiling_.loadKeys) {
                slots[i] = cached_.Acquire();
                LoadPages(Cached(slots[i]), valueTable_, args_.valueBlocks, args_.valueCache, args_.valueSize, step,
                          KeysFrom(step, done));
            }
        }
        AscendC::CrossCoreWaitFlag(kWeightsReady);
        const uint32_t rows = step.tile.RowCount();
        const L1Matrix<T> p = L1Matrix<T>::ByColumns(weights_.template At<T>(weights_.Acquire()), rows);
        for (uint32_t row = 0; row < Most(rows, kLeastRows); row += rows) {
            p.Load(row, 0, rows, step.keys.count, workspace_.template Weights<T>(step.parity), 0, tiling_.kvTile);
        }
        Fence<HardEvent::MTE2_MTE1>();

        const GlobalTensor<float> products = workspace_.Products(step.parity);
        for (uint32_t col = 0; col < args_.valueSize; col += kMaxProductSide) {
            const uint32_t cols = Least(kMaxProductSide, args_.valueSize - col);
            multiplier_.Begin(Most(rows, kLeastRows), cols);
            for (uint32_t i = 0, done = 0; done < step.keys.count; ++i, done += tiling_.loadKeys) {
                multiplier_.Add(p, done, Cached(slots[i]), col, KeysFrom(step, done).count);
                if (col + cols == args_.valueSize) {
                    cached_.Release(slots[i]);
                }
            }
            multiplier_.End(products[col], rows, tiling_.valuePitch);
        }
        weights_.Release(0);
        AscendC::CrossCoreSetFlag<kCubeAndItsVectors, PIPE_FIX>(kProductsReady);
    }

private:
    // Mmad reads a left operand of one row in another layout, so a lone row is loaded twice.
    static constexpr uint32_t kLeastRows = 2;
    static constexpr uint32_t kMaxStepSlots = 4;

    // MLA. The keys stay in L1 from the first product to the second, where they are the values.
    __aicore__ inline bool Latent() const { return Given(args_.ropeCache); }

    __aicore__ inline Range KeysFrom(const Step& step, uint32_t done) const {
        return {step.keys.first + done, Least(tiling_.loadKeys, step.keys.count - done)};
    }

    __aicore__ inline L1Matrix<T> Cached(uint32_t slot) const {
        const LocalTensor<T> data = cached_.template At<T>(slot);
        return sizeof(T) == sizeof(float) ? L1Matrix<T>::ByRows(data, slotPitch_)
                                          : L1Matrix<T>::ByColumns(data, tiling_.loadKeys);
    }

    __aicore__ inline void LoadQueries(const L1Matrix<T>& q, uint32_t col, const NpoTensor& x, uint32_t size,
                                       const Tile& tile) {
        const GlobalTensor<T> source = Global<T>(x);
        const Place place = PlaceOf(x, tile.tokens.first, tile.heads.first);
        const uint32_t tokens = tile.tokens.count;
        const uint32_t heads = tile.heads.count;
        if (tile.RowCount() == 1) {
            q.Load(0, col, kLeastRows, size, source, place.offset, 0);
        } else if (tokens < heads) {
            for (uint32_t t = 0; t < tokens; ++t) {
                q.Load(t * heads, col, heads, size, source, place.offset + t * place.tokenStride, place.headStride);
            }
        } else {
            for (uint32_t h = 0; h < heads; ++h) {
                q.Load(h, col, tokens, size, source, place.offset + h * place.headStride, place.tokenStride, heads);
            }
        }
    }

    // Reads only the rows that `keys` names, so page tails never reach the chip. A bad id reads some other block.
    __aicore__ inline void LoadPages(const L1Matrix<T>& dst, const Indices& table, int64_t blocks,
                                     const NpoTensor& cache, uint32_t size, const Step& step, const Range& keys) {
        const GlobalTensor<T> source = Global<T>(cache);
        const uint32_t pageSize = args_.pageSize;
        uint32_t page = keys.first / pageSize;
        uint32_t row = keys.first - page * pageSize;
        for (uint32_t done = 0; done < keys.count; ++page, row = 0) {
            const uint32_t run = Least(keys.count - done, pageSize - row);
            const int64_t block = Within<int64_t>(table.At(step.seq, page), 0, blocks - 1);
            const Place place = PlaceInPage(cache, block, row, step.kvHead);
            dst.Load(done, 0, run, size, source, place.offset, place.tokenStride);
            if (Latent()) {
                const Place rope = PlaceInPage(args_.ropeCache, block, row, 0);
                dst.Load(done, ropeAt_, run, args_.ropeSize, Global<T>(args_.ropeCache), rope.offset, rope.tokenStride);
            }
            done += run;
        }
    }

    const NpoAttentionArgs& args_;
    const NpoAttentionTiling& tiling_;
    Workspace workspace_;
    Indices keyTable_;
    Indices valueTable_;
    uint32_t ropeAt_;  // the zeros that pad a latent up to here add nothing to a score
    uint32_t slotPitch_;
    Arena l1_;
    Ring<HardEvent::MTE1_MTE2> cached_;
    Ring<HardEvent::M_MTE2> queries_;
    Ring<HardEvent::M_MTE2> weights_;
    Multiplier<T> multiplier_;
    uint32_t held_[2][kMaxStepSlots] = {};  // by parity
};

}  // namespace npo
