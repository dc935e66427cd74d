// The second half of split-KV: joins the pieces of the tiles that attention cut. The cores that had the pieces share
// out the tile's rows, and add the pieces in the order of their keys.
//
// This is a kernel of its own because a barrier across all cores can deadlock when two streams each hold some of them.
#include "attention/result.h"
#include "attention/workspace.h"

namespace npo {

template <typename T>
class Combine {
public:
    __aicore__ inline explicit Combine(const NpoAttentionArgs& args)
        : args_(args),
          core_(AscendC::GetBlockIdx() / 2),
          half_(AscendC::GetBlockIdx() % 2),
          ub_(TPosition::VECCALC),
          pitch_(PadTo(MostRows(args), kDataBlockFloats)),
          result_(args, ub_, MostRows(args)),
          state_(ub_.Take<float>(2 * kMaxCoreRows)),
          pieces_(ub_, 2, 2 * args.tiling.cores * pitch_ * sizeof(float), kMaxChunkSlots),
          records_(ub_.Take<int32_t>(kPartialsPerCore * kRecordWords)) {}

    __aicore__ inline void Run() {
        const Workspace workspace(args_, core_);
        MoveRows<Way::kIn>(Vector(records_, kPartialsPerCore * kRecordWords), workspace.Records(half_), 0, 0);
        Fence<HardEvent::MTE2_S>();
        for (uint32_t index = 0; index < kPartialsPerCore; ++index) {
            const Range cores = Recorded(index, kFirstCore);
            if (cores.count > 0) {
                Join(Tile{Recorded(index, kFirstToken), Recorded(index, kFirstHead)}, cores, index / 2);
            }
        }
        pieces_.Close();
        result_.Close();
    }

private:
    using Mode = typename Result<T>::Mode;

    // At least two cores share a vector core's half of a tile, so one gets at most two of its three tokens.
    __aicore__ static inline uint32_t MostRows(const NpoAttentionArgs& args) { return DivUp(args.tiling.rows, 3u); }

    __aicore__ inline Range Recorded(uint32_t index, RecordWord first) const {
        const uint32_t at = index * kRecordWords + first;
        return {static_cast<uint32_t>(records_.GetValue(at)), static_cast<uint32_t>(records_.GetValue(at + 1))};
    }

    __aicore__ inline GlobalTensor<float> Partial(const Range& cores, uint32_t piece, uint32_t phase) const {
        return Workspace(args_, cores.first + piece).Partial(half_, Workspace::PartialIndex(phase, piece > 0));
    }

    __aicore__ inline RowStats OfPiece(uint32_t piece, uint32_t rows) const {
        const LocalTensor<float> both = pieces_.template At<float>(slot_)[2 * piece * pitch_];
        return {Vector(both, rows), Vector(both[pitch_], rows)};
    }

    __aicore__ inline void Join(const Tile& tile, const Range& cores, uint32_t phase) {
        const Tile part = tile.Part(core_ - cores.first, cores.count);
        const uint32_t rows = part.RowCount();
        if (rows == 0) {
            return;
        }
        const uint32_t firstRow = tile.FirstRowOf(part);
        slot_ = pieces_.Acquire();
        for (uint32_t piece = 0; piece < cores.count; ++piece) {
            const Rows<float> both{OfPiece(piece, rows).peak.data, 2, rows, pitch_};
            MoveRows<Way::kIn>(both, Partial(cores, piece, phase), firstRow, kMaxCoreRows);
        }
        Fence<HardEvent::MTE2_V>();

        const RowStats stats{Vector(state_, rows), Vector(state_[kMaxCoreRows], rows)};
        Fill(stats.peak, kLowest);
        Fill(stats.total, 0.0f);
        Fill(result_.Values(rows), 0.0f);
        for (uint32_t piece = 0; piece < cores.count; ++piece) {
            Update<Op::kMax>(stats.peak, OfPiece(piece, rows).peak);
        }
        const uint32_t offset = 2 * kMaxCoreRows + firstRow * args_.tiling.valuePitch;
        for (uint32_t piece = 0; piece < cores.count; ++piece) {
            const RowStats own = OfPiece(piece, rows);
            const Rows<float>& weight = own.peak;
            Update<Op::kSub>(weight, stats.peak);
            Update<Op::kExp>(weight);
            Update<Op::kMul>(own.total, weight);
            Update<Op::kAdd>(stats.total, own.total);
            Spread(result_.perRow, weight);
            result_.Take(Partial(cores, piece, phase)[offset], rows, Mode::kAddWeighted);
        }
        pieces_.Release(slot_);
        result_.Write(part, stats);
    }

    const NpoAttentionArgs& args_;
    uint32_t core_;  // the index of the cube core that this core worked with
    uint32_t half_;
    Arena ub_;
    uint32_t pitch_;
    Result<T> result_;
    LocalTensor<float> state_;
    Ring<HardEvent::V_MTE2> pieces_;  // their peaks and totals. One tile's load while another is joined
    uint32_t slot_ = 0;
    LocalTensor<int32_t> records_;
};

}  // namespace npo

extern "C" __global__ __aicore__ void npo_attention_combine(NpoAttentionArgs args) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    AscendC::InitSocState();
    npo::RunFloating<npo::Combine>(args.query.dtype, args);
    AscendC::PipeBarrier<PIPE_ALL>();
}
