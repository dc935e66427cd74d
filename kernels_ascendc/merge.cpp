// Joins two partial attention results. Each core takes an equal share of the tokens.
#include "common/vector.h"

namespace npo {

template <typename T>
class Merge {
public:
    __aicore__ inline explicit Merge(const NpoMergeArgs& args)
        : args_(args),
          ub_(TPosition::VECCALC),
          in_(ub_, 4, kMergeSlotValues * sizeof(T)),
          out_(ub_, 2, kMergeSlotValues * sizeof(T)),
          peak_(ub_.Take<float>(kMaxVectorRows)),
          total_(ub_.Take<float>(kMaxVectorRows)) {
        for (uint32_t i = 0; i < 2; ++i) {
            parts_[i].lse = ub_.Take<float>(kMaxVectorRows);
            parts_[i].weights.data = ub_.Take<float>(kMaxVectorRows * kDataBlockFloats);
            parts_[i].present.data = ub_.Take<int32_t>(kMaxVectorRows * kDataBlockFloats);
            parts_[i].wide = ub_.Take<float>(kMergeSlotValues);
        }
    }

    __aicore__ inline void Run() {
        const NpoChunk& most = args_.chunk;
        const Range own = OwnPart(args_.tokens);
        for (uint32_t done = 0; done < own.count; done += most.tokens) {
            tokens_ = {own.first + done, Least(most.tokens, own.count - done)};
            for (uint32_t head = 0; head < args_.heads; head += most.heads) {
                heads_ = {head, Least(most.heads, args_.heads - head)};
                rows_ = tokens_.count * heads_.count;
                Weigh();
                for (uint32_t col = 0; col < args_.size; col += most.cols) {
                    Join(Range{col, Least(most.cols, args_.size - col)});
                }
            }
        }
        in_.Close();
        out_.Close();
    }

private:
    struct Part {
        LocalTensor<float> lse;
        PerRow<float> weights;
        PerRow<int32_t> present;  // 0 where the part is empty, else 1
        LocalTensor<float> wide;
    };

    template <Way way, typename U>
    __aicore__ inline void Move(const Rows<U>& local, const NpoTensor& x, uint32_t col) {
        MoveTokens<way>(local, heads_.count, Global<U>(x), PlaceOf(x, tokens_.first, heads_.first, col));
    }

    // An LSE may have any strides, so each value travels in a DataBlock of its own.
    __aicore__ inline void LoadLse(const Part& part, const NpoTensor& lse) {
        const uint32_t slot = in_.Acquire();
        const Rows<float> perRow{in_.template At<float>(slot), rows_, 1, kDataBlockFloats};
        Move<Way::kIn>(perRow, lse, 0);
        Fence<HardEvent::MTE2_V>();
        ReduceNarrow<Op::kAdd>(Vector(part.lse, rows_), perRow);  // a masked maximum is not known to keep -inf
        in_.Release(slot);

        const Rows<int32_t> flags = Vector(total_, rows_).template Bits<int32_t>();
        Apply<Op::kMin>(flags, Vector(part.lse, rows_).template Bits<int32_t>(), 0);  // or inf and NaN would overflow
        Update<Op::kAdd>(flags, -kMinusInfinityBits);
        Update<Op::kMax>(flags, -1);
        Update<Op::kMin>(flags, 1);
        Update<Op::kMul>(flags, flags);
        Spread(part.present.data, flags);
    }

    __aicore__ inline void Weigh() {
        LoadLse(parts_[0], args_.lseA);
        LoadLse(parts_[1], args_.lseB);
        const Rows<float> a = Vector(parts_[0].lse, rows_);
        const Rows<float> b = Vector(parts_[1].lse, rows_);
        const Rows<float> peak = Vector(peak_, rows_);
        const Rows<float> total = Vector(total_, rows_);
        Apply<Op::kMax>(peak, a, b);
        Update<Op::kMax>(peak, kLowest);  // so that two empty parts give exp(-inf), not NaN
        Update<Op::kSub>(a, peak);
        Update<Op::kSub>(b, peak);
        Update<Op::kExp>(a);
        Update<Op::kExp>(b);
        Apply<Op::kAdd>(total, a, b);

        const Rows<float> lse = Vector(parts_[0].wide, rows_);
        Convert(lse, total);
        Update<Op::kLn>(lse);
        Update<Op::kAdd>(lse, peak);
        const uint32_t slot = out_.Acquire();
        const PerRow<float> perRow = Spread(out_.template At<float>(slot), lse);
        Fence<HardEvent::V_MTE3>();
        Move<Way::kOut>(Rows<float>{perRow.data, rows_, 1, kDataBlockFloats}, args_.lse, 0);
        out_.Release(slot);

        Update<Op::kMax>(total, kTiny);
        Update<Op::kDiv>(a, total);
        Update<Op::kDiv>(b, total);
        Spread(parts_[0].weights.data, a);
        Spread(parts_[1].weights.data, b);
    }

    __aicore__ inline Rows<float> LoadWeighted(const Part& part, const NpoTensor& out, const Range& cols) {
        const uint32_t slot = in_.Acquire();
        const Rows<T> x{in_.template At<T>(slot), rows_, cols.count, PitchOf<T>(cols.count)};
        Move<Way::kIn>(x, out, cols.first);
        Fence<HardEvent::MTE2_V>();
        const Rows<float> wide = x.In(part.wide);
        Convert(wide, x);
        in_.Release(slot);
        Update<Op::kMul>(wide.template Bits<int32_t>(), part.present);  // an empty part may hold NaN
        Update<Op::kMul>(wide, part.weights);
        return wide;
    }

    __aicore__ inline void Join(const Range& cols) {
        const Rows<float> sum = LoadWeighted(parts_[0], args_.outA, cols);
        Update<Op::kAdd>(sum, LoadWeighted(parts_[1], args_.outB, cols));
        const uint32_t slot = out_.Acquire();
        const Rows<T> result = sum.In(out_.template At<T>(slot));
        Convert(result, sum);
        Fence<HardEvent::V_MTE3>();
        Move<Way::kOut>(result, args_.out, cols.first);
        out_.Release(slot);
    }

    const NpoMergeArgs& args_;
    Arena ub_;
    Ring<HardEvent::V_MTE2> in_;
    Ring<HardEvent::MTE3_V> out_;
    LocalTensor<float> peak_;
    LocalTensor<float> total_;
    Part parts_[2];
    Range tokens_{};
    Range heads_{};
    uint32_t rows_ = 0;
};

}  // namespace npo

extern "C" __global__ __aicore__ void npo_merge(NpoMergeArgs args) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    AscendC::InitSocState();
    npo::RunFloating<npo::Merge>(args.out.dtype, args);
    AscendC::PipeBarrier<PIPE_ALL>();
}
