// The part of AscendC that our kernels call, under its own names, on top of the host model.
// A kernel that uses an API, an overload or a parameter that is missing here does not compile.
#pragma once

#include <cstring>
#include <type_traits>

#include "ascendc_parameters.h"

#define __aicore__
#define __global__
#define __gm__
#define ASCEND_IS_AIC (npu_sim::OnCube())
#define ASCEND_IS_AIV (!npu_sim::OnCube())
#define KERNEL_TASK_TYPE_DEFAULT(type) npu_sim::DeclareKernelType(type)

constexpr auto KERNEL_TYPE_AIV_ONLY = npu_sim::KernelType::kVectorOnly;
constexpr auto KERNEL_TYPE_MIX_AIC_1_2 = npu_sim::KernelType::kMixed;

// Kernels only move these, so they have no arithmetic.
struct half {
    uint16_t bits;
};

struct bfloat16_t {
    uint16_t bits;
};

namespace npu_sim {

template <typename T>
constexpr Type TypeOf() {
    if constexpr (std::is_integral_v<T> && sizeof(T) == 4) {
        return std::is_signed_v<T> ? Type::kInt32 : Type::kUInt32;
    } else if constexpr (std::is_integral_v<T>) {
        return sizeof(T) == 1 ? Type::kInt8 : (sizeof(T) == 2 ? Type::kInt16 : Type::kInt64);
    } else if constexpr (std::is_same_v<T, float>) {
        return Type::kFloat;
    } else {
        static_assert(std::is_same_v<T, half> || std::is_same_v<T, bfloat16_t>);
        return std::is_same_v<T, half> ? Type::kHalf : Type::kBFloat16;
    }
}

template <typename T>
uint32_t BitsOf(const T& number) {
    uint32_t bits = 0;
    std::memcpy(&bits, &number, sizeof(T) < sizeof(bits) ? sizeof(T) : sizeof(bits));
    return bits;
}

inline void Unary(const char* name, VectorOp op, const Local& dst, const Local& src, uint32_t number, uint64_t mask,
                  uint32_t repeats, const AscendC::UnaryRepeatParams& params) {
    const Operand a{src, params.srcBlkStride, params.srcRepStride};
    Elementwise(name, op, {dst, params.dstBlkStride, params.dstRepStride}, &a, nullptr, number,
                {FirstLanes(mask), repeats});
}

inline void Binary(const char* name, VectorOp op, const Local& dst, const Local& src0, const Local& src1, uint64_t mask,
                   uint32_t repeats, const AscendC::BinaryRepeatParams& params) {
    const Operand a{src0, params.src0BlkStride, params.src0RepStride};
    const Operand b{src1, params.src1BlkStride, params.src1RepStride};
    Elementwise(name, op, {dst, params.dstBlkStride, params.dstRepStride}, &a, &b, 0, {FirstLanes(mask), repeats});
}

inline void Covered(bool covered, const char* what) {
    if (!covered) {
        Fail("model", std::string("the model covers only ") + what);
    }
}

}  // namespace npu_sim

namespace AscendC {

template <typename T>
class LocalTensor {
public:
    LocalTensor() = default;

    LocalTensor(TPosition position, uint32_t address, uint32_t count)
        : at{static_cast<npu_sim::Memory>(position), npu_sim::TypeOf<T>(), address, address + count * sizeof(T)} {
        npu_sim::CheckPlacement(at);
    }

    LocalTensor operator[](uint32_t offset) const {
        LocalTensor rest = *this;
        rest.at.address += offset * sizeof(T);
        if (rest.at.address > at.end) {
            npu_sim::Fail("capacity", "an offset goes past the end of its LocalTensor");
        }
        return rest;
    }

    template <typename U>
    LocalTensor<U> ReinterpretCast() const {
        LocalTensor<U> other;
        other.at = {at.memory, npu_sim::TypeOf<U>(), at.address, at.end};
        return other;
    }

    T GetValue(uint32_t index) const {
        T value;
        npu_sim::ScalarRead((*this)[index].at, &value);
        return value;
    }

    void SetValue(uint32_t index, T value) const { npu_sim::ScalarWrite((*this)[index].at, &value); }

    npu_sim::Local at{};
};

template <typename T>
class GlobalTensor {
public:
    void SetGlobalBuffer(T* buffer, uint64_t count) {
        const auto address = reinterpret_cast<uint64_t>(buffer);
        at = {address, address, address + count * sizeof(T)};
        npu_sim::CheckAllocated(at);
    }

    GlobalTensor operator[](uint64_t offset) const {
        GlobalTensor rest = *this;
        rest.at.address += offset * sizeof(T);
        return rest;
    }

    T GetValue(uint64_t index) const {
        T value;
        npu_sim::ScalarRead((*this)[index].at, &value, sizeof(T));
        return value;
    }

    npu_sim::Remote at{};
};

inline void InitSocState() {
    npu_sim::InitState();
}

inline int64_t GetBlockIdx() {
    return npu_sim::BlockIndex();
}

inline int64_t GetBlockNum() {
    return npu_sim::BlockCount();
}

template <HardEvent event>
void SetFlag(int32_t id) {
    npu_sim::SetEvent(npu_sim::From(event), npu_sim::To(event), id);
}

template <HardEvent event>
void WaitFlag(int32_t id) {
    npu_sim::WaitEvent(npu_sim::From(event), npu_sim::To(event), id);
}

template <pipe_t pipe>
void PipeBarrier() {
    npu_sim::Barrier(pipe);
}

template <uint8_t mode, pipe_t pipe>
void CrossCoreSetFlag(uint16_t id) {
    npu_sim::SetCrossFlag(mode, pipe, id);
}

inline void CrossCoreWaitFlag(uint16_t id) {
    npu_sim::WaitCrossFlag(id);
}

template <typename T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyExtParams& params,
                 const DataCopyPadExtParams<T>&) {
    npu_sim::CopyIn(dst.at, src.at, {params.blockCount, params.blockLen, params.srcStride, params.dstStride});
}

template <typename T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyExtParams& params) {
    npu_sim::CopyOut(dst.at, src.at, {params.blockCount, params.blockLen, params.dstStride, params.srcStride});
}

template <typename T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const Nd2NzParams& params) {
    npu_sim::Covered(params.ndNum == 1 || params.srcNdMatrixStride == params.nValue * params.srcDValue,
                     "source matrices that follow each other");
    npu_sim::CopyNdToNz(dst.at, src.at,
                        {params.nValue, params.dValue, params.srcDValue, params.dstNzC0Stride, params.dstNzNStride,
                         params.ndNum, params.dstNzMatrixStride});
}

template <typename T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LoadData2DParams& params) {
    npu_sim::LoadFractals(dst.at, src.at, params.repeatTimes, params.srcStride, params.ifTranspose);
}

template <typename T>
void LoadDataWithTranspose(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                           const LoadData2dTransposeParams& params) {
    npu_sim::LoadSquares(dst.at, src.at, params.repeatTimes, params.srcStride, params.dstFracGap);
}

inline void SetHF32Mode(bool on) {
    npu_sim::SetHf32(on);
}

template <typename C, typename A, typename B>
void Mmad(const LocalTensor<C>& c, const LocalTensor<A>& a, const LocalTensor<B>& b, const MmadParams& params) {
    npu_sim::Multiply(c.at, a.at, b.at, params.m, params.n, params.k, params.cmatrixInitVal);
}

inline void Fixpipe(const GlobalTensor<float>& dst, const LocalTensor<float>& src, const FixpipeParamsV220& params) {
    npu_sim::CopyResult(dst.at, src.at, params.mSize, params.nSize, params.srcStride, params.dstStride);
}

#define NPU_SIM_BINARY(Name, op)                                                                                \
    template <typename T>                                                                                       \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, uint64_t mask, \
              npu_sim::Bits8 repeats, const BinaryRepeatParams& params) {                                       \
        npu_sim::Binary(#Name, npu_sim::VectorOp::op, dst.at, src0.at, src1.at, mask, repeats, params);         \
    }

#define NPU_SIM_WITH_NUMBER(Name, op)                                                                                 \
    template <typename T>                                                                                             \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& number, uint64_t mask,                   \
              npu_sim::Bits8 repeats, const UnaryRepeatParams& params) {                                              \
        npu_sim::Unary(#Name, npu_sim::VectorOp::op, dst.at, src.at, npu_sim::BitsOf(number), mask, repeats, params); \
    }

#define NPU_SIM_UNARY(Name, op)                                                                            \
    template <typename T>                                                                                  \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint64_t mask, npu_sim::Bits8 repeats, \
              const UnaryRepeatParams& params) {                                                           \
        npu_sim::Unary(#Name, npu_sim::VectorOp::op, dst.at, src.at, 0, mask, repeats, params);            \
    }

NPU_SIM_BINARY(Add, kAdd)
NPU_SIM_BINARY(Sub, kSub)
NPU_SIM_BINARY(Mul, kMul)
NPU_SIM_BINARY(Div, kDiv)
NPU_SIM_BINARY(Max, kMax)
NPU_SIM_WITH_NUMBER(Adds, kAdd)
NPU_SIM_WITH_NUMBER(Muls, kMul)
NPU_SIM_WITH_NUMBER(Maxs, kMax)
NPU_SIM_WITH_NUMBER(Mins, kMin)
NPU_SIM_WITH_NUMBER(ShiftLeft, kShiftLeft)
NPU_SIM_WITH_NUMBER(ShiftRight, kShiftRight)
NPU_SIM_UNARY(Exp, kExp)
NPU_SIM_UNARY(Ln, kLn)
NPU_SIM_UNARY(Abs, kAbs)

template <typename D, typename S>
void Cast(const LocalTensor<D>& dst, const LocalTensor<S>& src, RoundMode mode, uint64_t mask, npu_sim::Bits8 repeats,
          const UnaryRepeatParams& params) {
    const auto op = mode == RoundMode::CAST_NONE ? npu_sim::VectorOp::kCastNone : npu_sim::VectorOp::kCastRint;
    npu_sim::Unary("Cast", op, dst.at, src.at, 0, mask, repeats, params);
}

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& number, uint64_t mask[], npu_sim::Bits8 repeats,
               npu_sim::Bits16 blockStride, npu_sim::Bits8 repeatStride) {
    if (mask[1] != 0) {
        npu_sim::Fail("range", "a 32-bit type has only 64 lanes");
    }
    npu_sim::Elementwise("Duplicate", npu_sim::VectorOp::kDuplicate, {dst.at, blockStride, repeatStride}, nullptr,
                         nullptr, npu_sim::BitsOf(number), {mask[0], repeats});
}

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& number, uint64_t mask, npu_sim::Bits8 repeats,
               npu_sim::Bits16 blockStride, npu_sim::Bits8 repeatStride) {
    uint64_t lanes[2] = {npu_sim::FirstLanes(mask), 0};
    Duplicate(dst, number, lanes, repeats, blockStride, repeatStride);
}

template <typename T>
void WholeReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t mask, npu_sim::Bits8 repeats,
                    int32_t dstRepStride, npu_sim::Bits16 srcBlkStride, npu_sim::Bits16 srcRepStride) {
    npu_sim::Covered(dstRepStride == 1, "dstRepStride = 1");
    npu_sim::ReduceRepeats("WholeReduceSum", npu_sim::VectorOp::kAdd, dst.at, {src.at, srcBlkStride, srcRepStride},
                           {npu_sim::FirstLanes(mask), repeats});
}

template <typename T>
void WholeReduceMax(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t mask, npu_sim::Bits8 repeats,
                    int32_t dstRepStride, npu_sim::Bits16 srcBlkStride, npu_sim::Bits16 srcRepStride, ReduceOrder) {
    npu_sim::Covered(dstRepStride == 1, "dstRepStride = 1");
    npu_sim::ReduceRepeats("WholeReduceMax", npu_sim::VectorOp::kMax, dst.at, {src.at, srcBlkStride, srcRepStride},
                           {npu_sim::FirstLanes(mask), repeats});
}

#define NPU_SIM_BLOCK_REDUCE(Name, op)                                                                    \
    template <typename T>                                                                                 \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, npu_sim::Bits8 repeats, int32_t mask, \
              int32_t dstRepStride, npu_sim::Bits16 srcBlkStride, npu_sim::Bits16 srcRepStride) {         \
        npu_sim::Covered(dstRepStride == 1, "dstRepStride = 1");                                          \
        npu_sim::ReduceBlocks(#Name, npu_sim::VectorOp::op, dst.at, {src.at, srcBlkStride, srcRepStride}, \
                              {npu_sim::FirstLanes(mask), repeats});                                      \
    }

NPU_SIM_BLOCK_REDUCE(BlockReduceSum, kAdd)
NPU_SIM_BLOCK_REDUCE(BlockReduceMax, kMax)

template <typename T>
void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src, npu_sim::Bits8 repeats,
          const BrcbRepeatParams& params) {
    npu_sim::Broadcast({dst.at, params.dstBlkStride, params.dstRepStride}, src.at, repeats);
}

template <typename T>
void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint32_t>& offsets, uint32_t base,
            uint32_t count) {
    npu_sim::GatherBytes(dst.at, src.at, offsets.at, base, count);
}

}  // namespace AscendC
