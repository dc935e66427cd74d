// The vector cores' half of attention: the online softmax. Each of the two takes half of a tile's rows.
#pragma once

#include "result.h"
#include "schedule.h"
#include "scores.h"
#include "workspace.h"

namespace npo {

// `Options` changes scaled scores, as ScoreOptions does. `Source` is the cube core's loader's.
template <typename T, typename Options, typename Source = VisibleKeys>
class VectorStages {
public:
    __aicore__ inline explicit VectorStages(const NpoAttentionArgs& args)
        : args_(args),
          core_(AscendC::GetBlockIdx() / 2),
          half_(AscendC::GetBlockIdx() % 2),
          workspace_(args, core_),
          ub_(TPosition::VECCALC),
          result_(args, ub_, args.tiling.rows / 2),
          rules_(args),
          scratch_(ub_.Take<float>(args.tiling.chunkValues / 64 * Most(9u, 64 * Options::kScratchChunks))),
          options_(args, ub_, scratch_),
          state_(ub_.Take<float>(kMaxBuffers * kStateVectors * kMaxCoreRows)),
          records_(ub_.Take<int32_t>(kRecordValues)) {}

    __aicore__ inline void Run() {
        Fill(Vector(records_, kRecordValues), 0);
        Fence<HardEvent::V_S>();
        Source source(args_);
        RunPipeline(args_, core_, source, *this);
        if (args_.tiling.splitKv) {
            Fence<HardEvent::S_MTE3>();
            MoveRows<Way::kOut>(Vector(records_, kRecordValues), workspace_.Records(half_), 0, 0);
        }
        result_.Close();
    }

    // Scores to weights.
    __aicore__ inline void Begin(const Step& step) {
        const Tile part = step.tile.Part(half_, 2);
        const uint32_t rows = part.RowCount();
        if (step.keys.count == 0) {
            Fill(State(step.buffer, kPeak, 0, rows), kLowest);
            Fill(State(step.buffer, kTotal, 0, rows), 0.0f);
            return;
        }
        rules_.Prepare(step, part);
        options_.Prepare(step, part);
        AscendC::CrossCoreWaitFlag(kScoresReady);
        const uint32_t pitch = PadTo(step.keys.count, kLanes);
        const uint32_t chunkRows = args_.tiling.chunkValues / pitch / kDataBlockFloats * kDataBlockFloats;
        for (uint32_t row = 0; row < rows; row += chunkRows) {
            Exponentiate(step, step.tile.FirstRowOf(part), Range{row, Least(chunkRows, rows - row)}, pitch);
        }
        Fence<HardEvent::V_MTE3>();  // even with no rows here, the flag must follow all earlier reads of the products
        AscendC::CrossCoreSetFlag<kCubeAndItsVectors, PIPE_MTE3>(kWeightsReady);

        if (!step.first) {
            const Rows<float> decay = State(step.buffer, kDecay, 0, rows);
            const Rows<float> earlier = State(step.lastBuffer, kTotal, 0, rows);
            Apply<Op::kSub>(decay, State(step.lastBuffer, kPeak, 0, rows), State(step.buffer, kPeak, 0, rows));
            Update<Op::kExp>(decay);
            Update<Op::kMul>(earlier, decay);
            Update<Op::kAdd>(State(step.buffer, kTotal, 0, rows), earlier);
        }
    }

    // Products into the result.
    __aicore__ inline void Finish(const Step& step) {
        const Tile part = step.tile.Part(half_, 2);
        const uint32_t rows = part.RowCount();
        if (step.keys.count > 0) {
            AscendC::CrossCoreWaitFlag(kProductsReady);
        }
        if (rows == 0) {
            return;
        }
        if (step.keys.count == 0) {
            Fill(result_.Values(rows), 0.0f);
        } else {
            if (!step.first) {
                result_.Scale(State(step.buffer, kDecay, 0, rows));
            }
            const uint32_t offset = step.tile.FirstRowOf(part) * args_.tiling.valuePitch;
            result_.Take(workspace_.Products(step.buffer)[offset], rows, step.first ? Mode::kReplace : Mode::kAdd);
        }
        if (step.last) {
            const RowStats stats{State(step.buffer, kPeak, 0, rows), State(step.buffer, kTotal, 0, rows)};
            if (step.cores.count == 1) {
                result_.Write(part, stats);
            } else {
                Spill(step, part, stats);
            }
        }
    }

private:
    using Mode = typename Result<T>::Mode;
    enum StateVector : uint32_t { kPeak, kTotal, kDecay, kStateVectors };
    static constexpr uint32_t kRecordValues = kPartialsPerCore * kRecordWords;

    // One for each buffer, because a step begins before those before it have finished.
    __aicore__ inline Rows<float> State(uint32_t buffer, StateVector which, uint32_t row, uint32_t rows) const {
        return Vector(state_[(buffer * kStateVectors + which) * kMaxCoreRows + row], rows);
    }

    // `rows` count from this core's first, which is row `firstRow` of the tile.
    __aicore__ inline void Exponentiate(const Step& step, uint32_t firstRow, const Range& rows, uint32_t pitch) {
        const uint32_t stride = args_.tiling.kvTile;
        const uint32_t offset = (firstRow + rows.first) * stride;
        const uint32_t in = result_.in.Acquire();
        const Rows<float> s{result_.in.template At<float>(in), rows.count, pitch, pitch};
        const Rows<float> scores = s.Columns(0, step.keys.count);
        MoveRows<Way::kIn>(scores, workspace_.Scores(step.buffer), offset, stride);
        Fence<HardEvent::MTE2_V>();
        rules_.Scale(scores);
        options_.Adjust(scores, rows.first, result_.perRow);
        rules_.Mask(scores, rows.first);

        const Rows<float> peak = State(step.buffer, kPeak, rows.first, rows.count);
        Reduce<Op::kMax>(peak, s, scratch_);
        if (step.first) {
            Update<Op::kMax>(peak, kLowest);
        } else {
            Update<Op::kMax>(peak, State(step.lastBuffer, kPeak, rows.first, rows.count));
        }
        Update<Op::kSub>(s, Spread(result_.perRow, peak));
        Weigh<T>(s);

        const uint32_t out = result_.out.Acquire();
        const Rows<T> weights = s.In(result_.out.template At<T>(out));
        Convert(weights, s);
        Fence<HardEvent::V_MTE3>();
        MoveRows<Way::kOut>(weights.Columns(0, scores.cols), workspace_.template Weights<T>(step.buffer), offset,
                            stride);
        result_.out.Release(out);
        Reduce<Op::kAdd>(State(step.buffer, kTotal, rows.first, rows.count), s, scratch_);
        result_.in.Release(in);
    }

    // Leaves a piece of a cut tile for the combining kernel.
    __aicore__ inline void Spill(const Step& step, const Tile& part, const RowStats& stats) {
        const uint32_t index = Workspace::PartialIndex(step.phase, core_ != step.cores.first);
        const GlobalTensor<float> partial = workspace_.Partial(half_, index);
        Fence<HardEvent::V_MTE3>();
        MoveRows<Way::kOut>(stats.peak, partial, 0, 0);
        MoveRows<Way::kOut>(stats.total, partial, kMaxCoreRows, 0);
        MoveRows<Way::kOut>(result_.Values(part.RowCount()), partial, 2 * kMaxCoreRows, args_.tiling.valuePitch);
        Fence<HardEvent::MTE3_V>();

        const uint32_t words[kUsedWords] = {part.tokens.first, part.tokens.count, part.heads.first,
                                            part.heads.count,  step.cores.first,  step.cores.count};
        for (uint32_t i = 0; i < kUsedWords; ++i) {
            records_.SetValue(index * kRecordWords + i, static_cast<int32_t>(words[i]));
        }
    }

    const NpoAttentionArgs& args_;
    uint32_t core_;  // the cube core's index
    uint32_t half_;
    Workspace workspace_;
    Arena ub_;
    Result<T> result_;
    ScoreRules rules_;
    LocalTensor<float> scratch_;  // for the options, and then for Reduce
    Options options_;
    LocalTensor<float> state_;
    LocalTensor<int32_t> records_;
};

}  // namespace npo
