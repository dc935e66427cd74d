// The pattern of pto-isa's flash attention: steps of 256 keys, with the scores four steps ahead of the second product.
// No constant of the timeline was chosen by it. Its stages and sizes are that kernel's, but the vector instructions are
// a plain reading of its softmax, not a copy.
#include "examples.h"

namespace calibration {
namespace {

constexpr uint32_t kSide = 128;
constexpr uint32_t kStepKeys = 256;
constexpr uint32_t kAhead = 4;
constexpr uint32_t kChunkRows = 32;
enum Flag : uint16_t { kScores, kWeights, kProducts };

template <typename T>
GlobalTensor<T> Workspace() {
    return At<T>(kWorkspace, kWorkspaceBytes);
}

struct Cube {
    PingPong<HardEvent::MTE1_MTE2, half> keys{TPosition::A1, 0, kSide* kSide};
    PingPong<HardEvent::MTE1_MTE2, half> values{TPosition::A1, 128 << 10, 2 * kSide* kSide, 2};  // and their weights
    PingPong<HardEvent::M_MTE1, half> operands{TPosition::A2, 0, kSide* kSide};
    PingPong<HardEvent::FIX_M, float> results{TPosition::CO1, 0, kSide* kSide};
    LocalTensor<half> l0b{TPosition::B2, 0, kSide* kSide};

    template <typename Buffers>
    void Multiply(const LocalTensor<float>& sums, Buffers& buffers, uint32_t matrices) {
        const LocalTensor<half> l1 = buffers.Acquire();
        for (uint32_t i = 0; i < matrices; ++i) {
            ToL1(l1, Workspace<half>(), kSide, kSide, kSide);
        }
        Fence<HardEvent::MTE2_MTE1>();
        const LocalTensor<half> l0a = operands.Acquire();
        LoadData(l0a, l1, {64, 1});
        LoadData(l0b, l1, {64, 1});
        buffers.Release();
        Fence<HardEvent::MTE1_M>();
        Mmad(sums, l0a, l0b, {kSide, kSide, kSide});
        operands.Release();
    }

    void Drain(const LocalTensor<float>& sums) {
        Fence<HardEvent::M_FIX>();
        Fixpipe(Workspace<float>(), sums, {kSide, kSide, kSide, kSide});
        results.Release();
    }

    void Begin() {
        for (uint32_t key = 0; key < kStepKeys; key += kSide) {
            const LocalTensor<float> sums = results.Acquire();
            Multiply(sums, keys, 1);
            Drain(sums);
        }
        CrossCoreSetFlag<2, PIPE_FIX>(kScores);
    }

    void Finish() {
        CrossCoreWaitFlag(kWeights);
        const LocalTensor<float> sums = results.Acquire();
        for (uint32_t key = 0; key < kStepKeys; key += kSide) {
            Multiply(sums, values, 2);
        }
        Drain(sums);
        CrossCoreSetFlag<2, PIPE_FIX>(kProducts);
    }
};

struct Vectors {
    static constexpr uint32_t kValues = kChunkRows * kStepKeys;  // as many as this core's half of a product
    static constexpr uint32_t kRepeats = kValues / 64;

    PingPong<HardEvent::V_MTE2, float> in{TPosition::VECCALC, 0, kValues};
    PingPong<HardEvent::MTE3_V, half> out{TPosition::VECCALC, 64 << 10, kValues};
    LocalTensor<float> x;

    void Load() {
        x = in.Acquire();
        DataCopyPad(x, Workspace<float>(), {1, 4 * kValues, 0, 0}, {});
        Fence<HardEvent::MTE2_V>();
    }

    // Elementwise instructions and block reductions cost the same, so one stands for all.
    void Pass(uint32_t repeats, uint32_t instructions = 1) {
        for (uint32_t i = 0; i < instructions; ++i) {
            Add(x, x, x, 64, repeats / instructions, {});
        }
        PipeBarrier<PIPE_V>();
    }

    void ReduceRows() {
        for (uint32_t repeats : {kRepeats, kChunkRows / 4, kChunkRows / 8, kChunkRows / 8}) {
            Pass(repeats);
        }
    }

    void Begin() {
        CrossCoreWaitFlag(kScores);
        for (uint32_t row = 0; row < kSide / 2; row += kChunkRows) {
            Load();
            ReduceRows();
            for (uint32_t i = 0; i < 4; ++i) {  // the peak, the decay, a copy and a broadcast
                Pass(1);
            }
            Pass(kRepeats, 4);  // subtract
            Pass(kRepeats);     // scale
            Exp(x, x, 64, kRepeats, {});
            const LocalTensor<half> weights = out.Acquire();
            Cast(weights, x, RoundMode::CAST_RINT, 64, kRepeats, {});
            PipeBarrier<PIPE_V>();
            ReduceRows();
            Pass(1);
            in.Release();
            Fence<HardEvent::V_MTE3>();
            DataCopyPad(Workspace<half>(), weights, {1, 2 * kValues, 0, 0});
            out.Release();
        }
        CrossCoreSetFlag<2, PIPE_MTE3>(kWeights);
    }

    void Finish() {
        CrossCoreWaitFlag(kProducts);
        Load();
        Pass(8);            // broadcast
        Pass(kRepeats, 2);  // decay
        Pass(kRepeats);     // add
        in.Release();
    }
};

template <typename Stages>
void RunSteps(uint32_t steps) {
    Stages stages;
    for (uint32_t step = 0; step < steps + kAhead; ++step) {
        if (step < steps) {
            stages.Begin();
        }
        if (step >= kAhead) {
            stages.Finish();
        }
    }
}

}  // namespace

void FlashKernel(uint32_t keys) {
    ASCEND_IS_AIC ? RunSteps<Cube>(keys / kStepKeys) : RunSteps<Vectors>(keys / kStepKeys);
}

}  // namespace calibration
