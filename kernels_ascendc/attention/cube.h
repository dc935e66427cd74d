// The cube core's half of attention: scores = Q K^T, and products = weights V.
//
// A tile with several KV heads has at most 16 rows, which cost the cube no more than one. So all its rows are
// multiplied with each of those heads, and only that head's own leave L0C.
#pragma once

#include "matmul.h"
#include "pages.h"
#include "schedule.h"
#include "workspace.h"

namespace npo {

// `Loader` brings keys and values into L1, as PagedLoader does.
template <typename T, typename Loader>
class CubeStages {
public:
    __aicore__ inline explicit CubeStages(const NpoAttentionArgs& args)
        : args_(args),
          tiling_(args.tiling),
          workspace_(args, AscendC::GetBlockIdx()),
          loader_(args),
          depth_(Given(args.ropeCache) ? RopeColumn<T>(args) + args.ropeSize : args.keySize),
          l1_(TPosition::A1),
          cached_(l1_, tiling_.slots, tiling_.slotBytes),
          queries_(l1_, tiling_.leftSlots, tiling_.rows * tiling_.keyPitch * sizeof(T), 0),
          weights_(l1_, tiling_.leftSlots, tiling_.rows * tiling_.kvTile * sizeof(T), 2) {}

    __aicore__ inline void Run() {
        RunPipeline(args_, AscendC::GetBlockIdx(), loader_.source, *this);
        multiplier_.Close();
        cached_.Close();
        queries_.Close();
        weights_.Close();
    }

    __aicore__ inline void Begin(const Step& step) {
        if (step.keys.count == 0) {
            return;
        }
        if (step.first) {
            querySlot_ = queries_.Acquire();
        }
        const LeftMatrix<T> q{queries_.template At<T>(querySlot_), Height(step), depth_, kPanelCols};
        if (step.first) {
            LoadQueries(q, 0, args_.query, args_.keySize, step.tile);
            if (Given(args_.ropeCache)) {
                LoadQueries(q, RopeColumn<T>(args_), args_.queryRope, args_.ropeSize, step.tile);
            }
        }
        const GlobalTensor<float> scores = workspace_.Scores(step.buffer);
        uint32_t next = LoadKeys(step, 0);
        for (uint32_t i = 0, done = 0; done < step.keys.count; ++i, done += tiling_.loadKeys) {
            const Range keys = KeysFrom(step, done, tiling_.loadKeys);
            const uint32_t slot = next;
            const L1Matrix<T> k = Keys(slot, keys.count);
            Fence<HardEvent::MTE2_MTE1>();
            if (done + keys.count < step.keys.count) {  // now, since the products may fill their queue and hold it up
                next = LoadKeys(step, done + keys.count);
            }
            for (uint32_t kvHead = 0; kvHead < step.kvHeads.count; ++kvHead) {
                multiplier_.Begin(q.height, keys.count);
                multiplier_.AddTransposed(q, k, kvHead * args_.keySize);
                multiplier_.End(scores[done], RowsOf(step, kvHead), tiling_.kvTile);
            }
            if (tiling_.holdsLatent) {
                values_[step.buffer][i] = slot;
            } else {
                cached_.Release(slot);
            }
        }
        if (step.last) {
            queries_.Release(querySlot_);
        }
        AscendC::CrossCoreSetFlag<kCubeAndItsVectors, PIPE_FIX>(kScoresReady);
    }

    // The values pass through L1 a band of `valueCols` channels at a time. A latent that is not held comes from L2.
    __aicore__ inline void Finish(const Step& step) {
        if (step.keys.count == 0) {
            return;
        }
        Range band{0, BandCols(step, 0)};
        uint32_t* slots = values_[step.buffer];
        for (uint32_t i = 0, done = 0; done < step.keys.count && !tiling_.holdsLatent; ++i, done += tiling_.valueKeys) {
            slots[i] = LoadValues(step, done, band);  // while the vector cores may still be at the softmax
        }
        AscendC::CrossCoreWaitFlag(kWeightsReady);
        const uint32_t weightSlot = weights_.Acquire();
        const LeftMatrix<T> p{weights_.template At<T>(weightSlot), Height(step), step.keys.count,
                              Least(kPanelCols, tiling_.valueKeys)};
        const uint32_t rows = step.tile.RowCount();
        for (uint32_t row = 0; row < p.height; row += rows) {
            p.Load(row, 0, rows, p.width, workspace_.template Weights<T>(step.buffer), 0, tiling_.kvTile);
        }
        Fence<HardEvent::MTE2_MTE1>();

        const GlobalTensor<float> products = workspace_.Products(step.buffer);
        for (uint32_t col = 0, cols = 0; col < step.kvHeads.count * args_.valueSize; col += cols) {
            const uint32_t kvHead = col / args_.valueSize;
            const uint32_t inHead = col - kvHead * args_.valueSize;
            const bool nextBand = col == band.first + band.count;
            band = nextBand ? Range{col, BandCols(step, col)} : band;
            cols = Least(Multiplier<T>::MostCols(p), args_.valueSize - inHead);
            multiplier_.Begin(p.height, cols);
            for (uint32_t i = 0, done = 0; done < p.width; ++i, done += tiling_.valueKeys) {
                if (nextBand) {
                    slots[i] = LoadValues(step, done, band);
                    Fence<HardEvent::MTE2_MTE1>();
                }
                const Range keys{done, Least(tiling_.valueKeys, p.width - done)};
                const L1Matrix<T> v = tiling_.holdsLatent ? Keys(slots[i], keys.count) : Values(slots[i], band.count);
                multiplier_.Add(p, keys, v, col - band.first);
                if (col + cols == band.first + band.count) {
                    cached_.Release(slots[i]);
                }
            }
            multiplier_.End(products[inHead], RowsOf(step, kvHead), tiling_.valuePitch);
        }
        weights_.Release(weightSlot);
        AscendC::CrossCoreSetFlag<kCubeAndItsVectors, PIPE_FIX>(kProductsReady);
    }

private:
    static constexpr uint32_t kPanelCols = kPanelBytes / sizeof(T);

    // Mmad reads a left operand of one row in another layout, so a lone row is loaded twice.
    __aicore__ static inline uint32_t Height(const Step& step) { return Most(step.tile.RowCount(), 2u); }

    // `kvHead` counts from the tile's first.
    __aicore__ inline Range RowsOf(const Step& step, uint32_t kvHead) const {
        return {kvHead * args_.group, step.kvHeads.count == 1 ? step.tile.RowCount() : args_.group};
    }

    __aicore__ static inline Range KeysFrom(const Step& step, uint32_t done, uint32_t most) {
        return {step.keys.first + done, Least(most, step.keys.count - done)};
    }

    // Of a row of the tile's values, from `col` on.
    __aicore__ inline uint32_t BandCols(const Step& step, uint32_t col) const {
        return Least(tiling_.valueCols, step.kvHeads.count * args_.valueSize - col);
    }

    __aicore__ inline L1Matrix<T> Keys(uint32_t slot, uint32_t rows) const {
        return L1Matrix<T>::ByColumns(cached_.template At<T>(slot), rows);
    }

    // Floats are transposed in squares, so a row has whole ones.
    __aicore__ inline L1Matrix<T> Values(uint32_t slot, uint32_t cols) const {
        return L1Matrix<T>::ByRows(cached_.template At<T>(slot), PadTo(cols, kCubeSide));
    }

    // Returns the slot.
    __aicore__ inline uint32_t LoadKeys(const Step& step, uint32_t done) {
        const uint32_t slot = cached_.Acquire();
        const Range keys = KeysFrom(step, done, tiling_.loadKeys);
        loader_.LoadKeys(Keys(slot, keys.count), step, keys);
        return slot;
    }

    // The same.
    __aicore__ inline uint32_t LoadValues(const Step& step, uint32_t done, const Range& band) {
        const uint32_t slot = cached_.Acquire();
        loader_.LoadValues(Values(slot, band.count), step, KeysFrom(step, done, tiling_.valueKeys), band);
        return slot;
    }

    // A head at a time takes one DMA only if its rows lie alike in each row of fractals.
    __aicore__ inline void LoadQueries(const LeftMatrix<T>& q, uint32_t col, const NpoTensor& x, uint32_t size,
                                       const Tile& tile) {
        const GlobalTensor<T> source = Global<T>(x);
        const Place place = PlaceOf(x, tile.tokens.first, tile.heads.first);
        const uint32_t tokens = tile.tokens.count;
        const uint32_t heads = tile.heads.count;
        if (tile.RowCount() == 1) {
            q.Load(0, col, q.height, size, source, place.offset, 0);
        } else if (tokens < (kCubeSide % heads == 0 ? heads : heads * DivUp(q.height, kCubeSide))) {
            for (uint32_t t = 0; t < tokens; ++t) {
                q.Load(t * heads, col, heads, size, source, place.offset + t * place.tokenStride, place.headStride);
            }
        } else {
            for (uint32_t h = 0; h < heads; ++h) {
                q.Load(h, col, tokens, size, source, place.offset + h * place.headStride, place.tokenStride, heads);
            }
        }
    }

    const NpoAttentionArgs& args_;
    const NpoAttentionTiling& tiling_;
    Workspace workspace_;
    Loader loader_;
    uint32_t depth_;  // of the first product
    Arena l1_;
    Ring<HardEvent::MTE1_MTE2> cached_;
    Ring<HardEvent::M_MTE2> queries_;
    Ring<HardEvent::M_MTE2> weights_;
    Multiplier<T> multiplier_;
    uint32_t querySlot_ = 0;
    uint32_t values_[kMaxBuffers][kMaxBandSlots] = {};  // the slots of each step's
};

}  // namespace npo
