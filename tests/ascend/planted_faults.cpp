// Small kernels for the host model. Each is right as written, and has one fault that a switch plants.
// `planted_faults` lists them with the rule that they break; `planted_faults NAME right|wrong` prints the verdict.
#include <cstdio>
#include <map>

#include "kernel_operator.h"
#include "model/launch.h"

using namespace AscendC;

namespace {

constexpr uint32_t kValues = 1 << 17;
alignas(64) float tensor[kValues], scratch[kValues], elsewhere[kValues];

bool wrong = false;

template <typename T>
T Pick(T right, T planted) {
    return wrong ? planted : right;
}

template <typename T = float>
GlobalTensor<T> Gm(float* memory = tensor, uint32_t floats = kValues) {
    GlobalTensor<T> x;
    x.SetGlobalBuffer(reinterpret_cast<T*>(memory), floats * sizeof(float) / sizeof(T));
    return x;
}

template <typename T = float>
LocalTensor<T> On(TPosition position, uint32_t address = 0, uint32_t bytes = 16384) {
    return {position, address, static_cast<uint32_t>(bytes / sizeof(T))};
}

template <typename T = float>
LocalTensor<T> Ub(uint32_t address = 0, uint32_t bytes = 16384) {
    return On<T>(TPosition::VECCALC, address, bytes);
}

template <HardEvent event>
void Fence(bool skipped = false) {
    if (!skipped) {
        SetFlag<event>(0);
        WaitFlag<event>(0);
    }
}

void Settle() {
    PipeBarrier<PIPE_ALL>();
}

DataCopyExtParams Bursts(uint32_t bytes, uint32_t count = 1) {
    DataCopyExtParams params;
    params.blockLen = bytes;
    params.blockCount = count;
    return params;
}

template <typename T>
void In(const LocalTensor<T>& dst, const GlobalTensor<T>& src, uint32_t bytes = 256, uint32_t count = 1) {
    DataCopyPad(dst, src, Bursts(bytes, count), {});
}

void Out(const GlobalTensor<float>& dst, const LocalTensor<float>& src, uint32_t bytes = 256) {
    DataCopyPad(dst, src, Bursts(bytes));
}

// 16 KiB of zeros at the start of UB.
template <typename T = float>
LocalTensor<T> Ready() {
    In(Ub<T>(), Gm<T>(), 16384);
    Settle();
    return Ub<T>();
}

void Double(const LocalTensor<float>& dst, const LocalTensor<float>& src, uint64_t mask = 64, int repeats = 1) {
    Muls(dst, src, 2.0f, mask, repeats, {});
}

template <typename T>
void ToL1(const GlobalTensor<T>& src, uint32_t rows = 64, uint32_t cols = 64, uint32_t stride = 64) {
    Nd2NzParams params;
    params.ndNum = params.dstNzNStride = 1;
    params.nValue = params.dstNzC0Stride = rows;
    params.dValue = cols;
    params.srcDValue = stride;
    DataCopy(On<T>(TPosition::A1, 0, 511 << 10), src, params);
}

// Rows of 16 halves, one to a matrix.
void MatricesToL1(uint32_t count, uint32_t step) {
    DataCopy(On<half>(TPosition::A1, 0, 511 << 10), Gm<half>(), Nd2NzParams{count, 1, 16, 16, 16, 1, 1, step});
}

template <typename T>
void ToL0(const LocalTensor<T>& dst, int fractals = 16, bool transposed = false) {
    LoadData2DParams params;
    params.repeatTimes = fractals;
    params.srcStride = 1;
    params.ifTranspose = transposed;
    LoadData(dst, On<T>(TPosition::A1), params);
}

template <typename T = half>
void Operands(int leftFractals = 16) {
    ToL1(Gm<T>());
    Settle();
    ToL0(On<T>(TPosition::A2), leftFractals);
    ToL0(On<T>(TPosition::B2));
    Settle();
}

template <typename T = half>
void Product(int m = 16, int n = 16, int k = 16, bool fromZero = true, uint32_t offset = 0) {
    MmadParams params;
    params.m = m;
    params.n = n;
    params.k = k;
    params.cmatrixInitVal = fromZero;
    Mmad(On(TPosition::CO1)[offset], On<T>(TPosition::A2), On<T>(TPosition::B2), params);
}

void Drain(const GlobalTensor<float>& dst, int n = 16) {
    FixpipeParamsV220 params;
    params.nSize = n;
    params.mSize = params.srcStride = 16;
    params.dstStride = 16;
    Fixpipe(dst, On(TPosition::CO1), params);
}

enum Where { kOneVectorCore, kTwoVectorCores, kTheCubeCore, kOneGroup };

struct Case {
    const char* rule;
    Where where;
    void (*kernel)();
};

// clang-format off
const std::map<std::string, Case> kCases = {
    {"ub_has_184_kib", {"capacity", kOneVectorCore, [] { Ub(Pick(0, 32), 184 << 10); }}},
    {"l1_lacks_its_last_128_bytes", {"capacity", kTheCubeCore, [] { On(TPosition::A1, Pick(0, 32), (512 << 10) - 128); }}},
    {"l0a_has_64_kib", {"capacity", kTheCubeCore, [] { On(TPosition::A2, Pick(0, 512), 64 << 10); }}},
    {"l0b_has_64_kib", {"capacity", kTheCubeCore, [] { On(TPosition::B2, Pick(0, 512), 64 << 10); }}},
    {"l0c_has_128_kib", {"capacity", kTheCubeCore, [] { On(TPosition::CO1, Pick(0, 1024), 128 << 10); }}},
    {"offset_past_its_buffer", {"capacity", kOneVectorCore, [] { Ub(0, 256)[Pick(64, 72)]; }}},
    {"dma_past_its_buffer", {"capacity", kOneVectorCore, [] { In(Ub(0, 256), Gm(), Pick(256, 260)); }}},
    {"repeats_past_their_buffer", {"capacity", kOneVectorCore, [] { Double(Ub(16384, 512), Ready(), 64, Pick(2, 3)); }}},

    {"ub_tensor_off_a_block", {"alignment", kOneVectorCore, [] { Ub(Pick(32, 16)); }}},
    {"dma_off_a_block", {"alignment", kOneVectorCore, [] { In(Ub()[Pick(8, 4)], Gm()[1]); }}},
    {"dma_of_part_of_an_element", {"alignment", kOneVectorCore, [] { In(Ub(), Gm(), Pick(4, 6)); }}},
    {"vector_operand_off_a_block", {"alignment", kOneVectorCore, [] { Double(Ub(16384), Ready()[Pick(8, 1)]); }}},
    {"block_reduction_off_a_block", {"alignment", kOneVectorCore, [] { BlockReduceMax(Ub(16384)[Pick(8, 1)], Ready(), 1, 64, 1, 1, 8); }}},
    {"second_matrix_off_a_block", {"alignment", kTheCubeCore, [] { MatricesToL1(2, Pick(32, 24)); }}},
    {"l0_off_a_fractal", {"alignment", kTheCubeCore, [] { ToL0(On<half>(TPosition::A2)[Pick(256, 16)]); }}},
    {"product_off_1024_bytes", {"alignment", kTheCubeCore, [] { Operands(); Product(16, 16, 16, true, Pick(256, 128)); }}},

    {"256_repeats", {"range", kOneVectorCore, [] { Duplicate(Ub(0, 65536), 1.0f, 64, Pick(255, 256), 1, 8); }}},
    {"65_lanes", {"range", kOneVectorCore, [] { Double(Ub(16384), Ready(), Pick(64, 65)); }}},
    {"repeat_stride_of_256", {"range", kOneVectorCore, [] { Duplicate(Ub(), 1.0f, 64, 2, 1, Pick(255, 256)); }}},
    {"destination_block_stride_of_0", {"range", kOneVectorCore, [] { Duplicate(Ub(), 1.0f, 64, 1, Pick(1, 0), 8); }}},
    {"4096_bursts", {"range", kOneVectorCore, [] { In(Ub(0, 131072), Gm(), 4, Pick(4095, 4096)); }}},
    {"nd2nz_of_16385_rows", {"range", kTheCubeCore, [] { ToL1(Gm<half>(), Pick(16000, 16385), 1, 1); }}},
    {"nd2nz_stride_of_65536", {"range", kTheCubeCore, [] { ToL1(Gm<half>(), 2, 16, Pick(65535, 65536)); }}},
    {"nd2nz_of_4096_matrices", {"range", kTheCubeCore, [] { MatricesToL1(Pick(4095, 4096), 16); }}},
    {"nd2nz_matrices_too_far_apart", {"range", kTheCubeCore, [] { MatricesToL1(2, Pick(16384, 16400)); }}},
    {"shift_by_33", {"range", kOneVectorCore, [] { ShiftLeft(Ub<uint32_t>(), Ready<uint32_t>(), Pick(32u, 33u), 64, 1, {}); }}},
    {"256_fractals", {"range", kTheCubeCore, [] { ToL0(On<half>(TPosition::A2), Pick(16, 256)); }}},
    {"product_4096_deep", {"range", kTheCubeCore, [] { Operands(); Product(16, 16, Pick(64, 4096)); }}},
    {"event_id_6", {"range", kOneVectorCore, [] {
        SetFlag<HardEvent::V_S>(Pick(5, 6));
        WaitFlag<HardEvent::V_S>(Pick(5, 6));
    }}},
    {"flag_id_11", {"range", kOneGroup, [] {
        if ASCEND_IS_AIC { CrossCoreSetFlag<2, PIPE_FIX>(Pick(10, 11)); } else { CrossCoreWaitFlag(Pick(10, 11)); }
    }}},
    {"integer_overflow", {"range", kOneVectorCore, [] {
        Duplicate(Ub<int32_t>(), 1 << 30, 64, 1, 1, 8);
        Settle();
        Muls(Ub<int32_t>(), Ub<int32_t>(), Pick(1, 2), 64, 1, {});
    }}},
    {"more_blocks_than_cores", {"range", kOneGroup, [] {}}},

    {"bfloat16_arithmetic", {"dtype", kOneVectorCore, [] {
        const auto x = Ready<bfloat16_t>();
        wrong ? Add(x, x, x, 64, 1, {}) : Add(Ub(), Ub(), Ub(), 64, 1, {});
    }}},
    {"bfloat16_reduction", {"dtype", kOneVectorCore, [] {
        const auto x = Ready<bfloat16_t>();
        wrong ? WholeReduceSum(x[256], x, 64, 1, 1, 1, 8) : WholeReduceSum(Ub()[256], Ub(), 64, 1, 1, 1, 8);
    }}},
    {"shifted_floats", {"dtype", kOneVectorCore, [] {
        const auto x = Ready<uint32_t>();
        wrong ? ShiftRight(Ub(), Ub(), 0.0f, 64, 1, {}) : ShiftRight(x, x, 16u, 64, 1, {});
    }}},
    {"integer_division", {"dtype", kOneVectorCore, [] {
        const auto x = Ready<int32_t>();
        wrong ? Div(x, x, x, 64, 1, {}) : Mul(x, x, x, 64, 1, {});
    }}},
    {"widening_that_rounds", {"dtype", kOneVectorCore, [] {
        Cast(Ub(16384), Ready<bfloat16_t>(), Pick(RoundMode::CAST_NONE, RoundMode::CAST_RINT), 64, 1, {});
    }}},
    {"narrowing_that_does_not_round", {"dtype", kOneVectorCore, [] {
        Cast(Ub<bfloat16_t>(16384), Ready(), Pick(RoundMode::CAST_RINT, RoundMode::CAST_NONE), 64, 1, {});
    }}},
    {"transposed_floats", {"dtype", kTheCubeCore, [] { ToL0(On(TPosition::B2), 1, wrong); }}},
    {"product_of_integers", {"dtype", kTheCubeCore, [] { Operands(); wrong ? Product<int16_t>() : Product(); }}},

    {"product_of_one_row", {"layout", kTheCubeCore, [] { Operands(); Product(Pick(2, 1)); }}},
    {"product_from_l1", {"layout", kTheCubeCore, [] {
        Operands();
        Mmad(On(TPosition::CO1), On<half>(Pick(TPosition::A2, TPosition::A1)), On<half>(TPosition::B2), {16, 16, 16});
    }}},
    {"part_of_a_fractal_drained", {"layout", kTheCubeCore, [] { Operands(); Product(); Settle(); Drain(Gm(), Pick(16, 8)); }}},

    {"read_past_a_tensor", {"bounds", kOneVectorCore, [] { In(Ub(), Gm(tensor, 64)[Pick(0, 1)]); }}},
    {"write_before_a_tensor", {"bounds", kOneVectorCore, [] { Out(Gm(tensor + 64, 64)[Pick(0, -1)], Ready()); }}},
    {"scalar_past_a_tensor", {"bounds", kOneVectorCore, [] { Gm(tensor, 64).GetValue(Pick(63, 64)); }}},
    {"memory_of_another_device", {"bounds", kOneVectorCore, [] { Gm(Pick(tensor, elsewhere)); }}},
    {"past_the_workspace", {"bounds", kOneVectorCore, [] { Gm(scratch + 64, kValues - Pick(64, 63)); }}},

    {"arithmetic_on_fresh_ub", {"unwritten", kOneVectorCore, [] { Ready(); Double(Ub(32768), Ub(Pick(0, 16384))); }}},
    {"arithmetic_on_a_dma_tail", {"unwritten", kOneVectorCore, [] { In(Ub(), Gm(), 20); Settle(); Double(Ub(), Ub(), Pick(5, 6)); }}},
    {"sum_of_a_masked_block", {"unwritten", kOneVectorCore, [] {
        BlockReduceSum(Ub(16384), Ready(), 1, Pick(57, 56), 1, 1, 8);
        Settle();
        Double(Ub(), Ub(16384), 8);
    }}},
    {"fresh_ub_reaches_a_tensor", {"unwritten", kOneVectorCore, [] { Ready(); Out(Gm(), Ub(Pick(0, 16384))); }}},
    {"fresh_workspace_reaches_a_tensor", {"unwritten", kOneVectorCore, [] {
        Out(Gm(scratch), Ready(), Pick(256, 252));
        Settle();
        In(Ub(), Gm(scratch));
        Settle();
        Out(Gm(), Ub());
    }}},
    {"ub_of_the_core_before", {"unwritten", kTwoVectorCores, [] {
        Double(Ub(16384), GetBlockIdx() == 0 || !wrong ? Ready() : Ub());
    }}},
    {"product_of_missing_fractals", {"unwritten", kTheCubeCore, [] { Operands(Pick(4, 3)); Product(32, 16, 32); }}},
    {"accumulating_onto_nothing", {"unwritten", kTheCubeCore, [] { Operands(); Product(16, 16, 16, !wrong); }}},

    {"operands_overlap_in_part", {"overlap", kOneVectorCore, [] { Double(Ub()[Pick(0, 8)], Ready()); }}},
    {"a_repeat_feeds_the_next", {"overlap", kOneVectorCore, [] { Double(Ub()[Pick(128, 64)], Ready(), 64, 2); }}},
    {"brcb_in_place", {"overlap", kOneVectorCore, [] { Brcb(Ub(Pick(32, 0)), Ready(), 1, {1, 8}); }}},
    {"gather_in_place", {"overlap", kOneVectorCore, [] { Gather(Ub(Pick(32, 0)), Ub(), Ready<uint32_t>()[64], 0, 8); }}},

    {"vector_before_its_load", {"hazard", kOneVectorCore, [] {
        In(Ub(), Gm());
        Fence<HardEvent::MTE2_V>(wrong);
        Double(Ub(), Ub());
    }}},
    {"store_before_its_vector", {"hazard", kOneVectorCore, [] {
        Double(Ub(), Ready());
        Fence<HardEvent::V_MTE3>(wrong);
        Out(Gm(), Ub());
    }}},
    {"refill_before_the_store", {"hazard", kOneVectorCore, [] {
        Out(Gm(), Ready());
        Fence<HardEvent::MTE3_MTE2>(wrong);
        In(Ub(), Gm()[64]);
    }}},
    {"event_set_too_early", {"hazard", kOneVectorCore, [] {
        if (wrong) { SetFlag<HardEvent::MTE2_V>(0); }
        In(Ub(), Gm());
        if (!wrong) { SetFlag<HardEvent::MTE2_V>(0); }
        WaitFlag<HardEvent::MTE2_V>(0);
        Double(Ub(), Ub());
    }}},
    {"dependent_vectors", {"hazard", kOneVectorCore, [] {
        Double(Ub(), Ready());
        if (!wrong) { PipeBarrier<PIPE_V>(); }
        Double(Ub(), Ub());
    }}},
    {"two_loads_into_one_buffer", {"hazard", kOneVectorCore, [] {
        In(Ub(), Gm());
        if (!wrong) { PipeBarrier<PIPE_MTE2>(); }
        In(Ub(), Gm());
    }}},
    {"scalar_before_its_load", {"hazard", kOneVectorCore, [] { In(Ub(), Gm()); Fence<HardEvent::MTE2_S>(wrong); Ub().GetValue(0); }}},
    {"vector_before_its_scalar", {"hazard", kOneVectorCore, [] {
        Ub().SetValue(0, 1.0f);
        Fence<HardEvent::S_V>(wrong);
        Double(Ub(), Ub(), 1);
    }}},
    {"l0_before_l1", {"hazard", kTheCubeCore, [] { ToL1(Gm<half>()); Fence<HardEvent::MTE2_MTE1>(wrong); ToL0(On<half>(TPosition::A2)); }}},
    {"l0_refilled_under_a_product", {"hazard", kTheCubeCore, [] {
        Operands();
        Product();
        Fence<HardEvent::M_MTE1>(wrong);
        ToL0(On<half>(TPosition::B2));
    }}},
    {"drain_before_the_product", {"hazard", kTheCubeCore, [] { Operands(); Product(); Fence<HardEvent::M_FIX>(wrong); Drain(Gm()); }}},
    {"small_products_accumulate", {"hazard", kTheCubeCore, [] {
        Operands();
        Product(48, Pick(64, 48));
        Product(48, Pick(64, 48), 16, false);
    }}},
    {"tensor_read_back_too_soon", {"hazard", kOneVectorCore, [] {
        Out(Gm(), Ready());
        Fence<HardEvent::MTE3_MTE2>(wrong);
        In(Ub(16384), Gm());
    }}},
    {"two_cores_write_one_float", {"hazard", kTwoVectorCores, [] {
        Duplicate(Ub(), 0.0f, 64, 1, 1, 8);
        Settle();
        Out(Gm()[GetBlockIdx() * Pick(3, 2)], Ub(), 12);
    }}},
    {"two_cores_share_workspace", {"hazard", kTwoVectorCores, [] { Out(Gm(scratch)[GetBlockIdx() * Pick(64, 0)], Ready()); }}},
    {"scalar_cache_reads_a_result", {"hazard", kOneVectorCore, [] { Out(Gm(), Ready()); Settle(); Gm().GetValue(Pick(64, 0)); }}},
    {"flag_on_the_wrong_pipe", {"hazard", kOneGroup, [] {
        if ASCEND_IS_AIC {
            Operands();
            Product();
            Fence<HardEvent::M_FIX>();
            Drain(Gm(scratch));
            wrong ? CrossCoreSetFlag<2, PIPE_M>(0) : CrossCoreSetFlag<2, PIPE_FIX>(0);
        } else {
            CrossCoreWaitFlag(0);
            In(Ub(), Gm(scratch));
        }
    }}},

    {"event_set_twice", {"event", kOneVectorCore, [] {
        SetFlag<HardEvent::V_MTE2>(0);
        SetFlag<HardEvent::V_MTE2>(Pick(1, 0));
        WaitFlag<HardEvent::V_MTE2>(0);
        WaitFlag<HardEvent::V_MTE2>(Pick(1, 0));
    }}},
    {"event_left_set", {"event", kOneVectorCore, [] {
        SetFlag<HardEvent::V_MTE2>(0);
        if (!wrong) { WaitFlag<HardEvent::V_MTE2>(0); }
    }}},
    {"flag_left_set", {"event", kOneGroup, [] {
        if ASCEND_IS_AIC { CrossCoreSetFlag<2, PIPE_FIX>(0); } else if (GetBlockIdx() == 0 || !wrong) { CrossCoreWaitFlag(0); }
    }}},
    {"16_flags_outstanding", {"event", kOneGroup, [] {
        for (int i = 0; i < Pick(15, 16); ++i) {
            if ASCEND_IS_AIC { CrossCoreSetFlag<2, PIPE_FIX>(0); } else { CrossCoreWaitFlag(0); }
        }
    }}},

    {"wait_for_another_event", {"deadlock", kOneVectorCore, [] {
        SetFlag<HardEvent::V_MTE2>(0);
        wrong ? WaitFlag<HardEvent::V_MTE3>(0) : WaitFlag<HardEvent::V_MTE2>(0);
    }}},
    {"one_vector_core_sets_no_flag", {"deadlock", kOneGroup, [] {
        if ASCEND_IS_AIC { CrossCoreWaitFlag(0); } else if (GetBlockIdx() == 0 || !wrong) { CrossCoreSetFlag<2, PIPE_MTE3>(0); }
    }}},
    {"cores_wait_for_each_other", {"deadlock", kOneGroup, [] {
        if ASCEND_IS_AIC {
            if (wrong) { CrossCoreWaitFlag(1); }
            CrossCoreSetFlag<2, PIPE_FIX>(0);
            if (!wrong) { CrossCoreWaitFlag(1); }
        } else {
            CrossCoreWaitFlag(0);
            CrossCoreSetFlag<2, PIPE_MTE3>(1);
        }
    }}},

    {"ub_on_a_cube_core", {"core", kTheCubeCore, [] { On(Pick(TPosition::A1, TPosition::VECCALC)); }}},
    {"cube_event_on_a_vector_core", {"core", kOneVectorCore, [] { wrong ? Fence<HardEvent::M_FIX>() : Fence<HardEvent::V_S>(); }}},
    {"flag_outside_a_mixed_kernel", {"core", kOneVectorCore, [] { if (wrong) { CrossCoreSetFlag<2, PIPE_MTE3>(0); } }}},
    {"launched_as_another_type", {"core", kOneVectorCore, [] {
        KERNEL_TASK_TYPE_DEFAULT(Pick(KERNEL_TYPE_AIV_ONLY, KERNEL_TYPE_MIX_AIC_1_2));
    }}},

    {"floats_with_hf32_unknown", {"state", kTheCubeCore, [] { if (!wrong) { SetHF32Mode(false); } Operands<float>(); Product<float>(); }}},
    {"no_init", {"state", kOneVectorCore, [] { Ready(); }}},
    {"no_final_barrier", {"state", kOneVectorCore, [] { Out(Gm(), Ready()); }}},
};
// clang-format on

void RunCase(const std::string& name, const Case& each) {
    npu_sim::Launch launch;
    launch.name = name.c_str();
    launch.type =
        each.where == kTheCubeCore || each.where == kOneGroup ? KERNEL_TYPE_MIX_AIC_1_2 : KERNEL_TYPE_AIV_ONLY;
    launch.blocks = name == "more_blocks_than_cores" ? Pick(20, 21) : (each.where == kTwoVectorCores ? 2 : 1);
    launch.scratch = std::make_shared<npu_sim::Scratch>(reinterpret_cast<uint64_t>(scratch), sizeof(scratch));
    launch.allocated = [](uint64_t begin, uint64_t) { return begin != reinterpret_cast<uint64_t>(elsewhere); };
    launch.kernel = [&] {
        if (!wrong || name != "no_init") {
            InitSocState();
        }
        if (each.where != kTheCubeCore || ASCEND_IS_AIC) {
            each.kernel();
        }
        if (!wrong || name != "no_final_barrier") {
            Settle();
        }
    };
    npu_sim::Run({20}, launch);
}

}  // namespace

int main(int argc, char** argv) {
    if (argc != 3) {
        for (const auto& [name, each] : kCases) {
            std::printf("%s %s\n", name.c_str(), each.rule);
        }
        return 0;
    }
    wrong = std::string(argv[2]) == "wrong";
    try {
        RunCase(argv[1], kCases.at(argv[1]));
        std::puts("passed");
    } catch (const npu_sim::Fault& fault) {
        std::puts(fault.what());
    }
}
