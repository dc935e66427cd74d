// AscendC's enums and parameter structs, with the members that the model covers.
#pragma once

#include "../model/instructions.h"

namespace npu_sim {

// An unsigned field. AscendC's would drop the high bits of a value that does not fit; this one reports it.
template <int width>
class Field {
public:
    Field(int64_t value) : value_(value) {
        if (value < 0 || value >> width != 0) {
            Fail("range", std::to_string(value) + " does not fit a parameter of " + std::to_string(width) + " bits");
        }
    }

    operator uint32_t() const { return value_; }

private:
    uint32_t value_;
};

using Bits8 = Field<8>;
using Bits16 = Field<16>;
using Bits32 = Field<32>;

constexpr uint8_t Event(Pipe from, Pipe to) {
    return 8 * from + to;
}

template <typename HardEvent>
constexpr Pipe From(HardEvent event) {
    return static_cast<Pipe>(static_cast<int>(event) / 8);
}

template <typename HardEvent>
constexpr Pipe To(HardEvent event) {
    return static_cast<Pipe>(static_cast<int>(event) % 8);
}

}  // namespace npu_sim

using pipe_t = npu_sim::Pipe;
constexpr pipe_t PIPE_S = npu_sim::kScalar;
constexpr pipe_t PIPE_V = npu_sim::kVector;
constexpr pipe_t PIPE_M = npu_sim::kCube;
constexpr pipe_t PIPE_MTE1 = npu_sim::kMte1;
constexpr pipe_t PIPE_MTE2 = npu_sim::kMte2;
constexpr pipe_t PIPE_MTE3 = npu_sim::kMte3;
constexpr pipe_t PIPE_FIX = npu_sim::kFix;
constexpr pipe_t PIPE_ALL = npu_sim::kAllPipes;

namespace AscendC {

enum class TPosition {
    VECCALC = npu_sim::kUb,
    A1 = npu_sim::kL1,
    A2 = npu_sim::kL0a,
    B2 = npu_sim::kL0b,
    CO1 = npu_sim::kL0c,
};

enum class HardEvent : uint8_t {
    S_V = npu_sim::Event(PIPE_S, PIPE_V),
    S_MTE3 = npu_sim::Event(PIPE_S, PIPE_MTE3),
    V_S = npu_sim::Event(PIPE_V, PIPE_S),
    V_MTE2 = npu_sim::Event(PIPE_V, PIPE_MTE2),
    V_MTE3 = npu_sim::Event(PIPE_V, PIPE_MTE3),
    M_MTE1 = npu_sim::Event(PIPE_M, PIPE_MTE1),
    M_MTE2 = npu_sim::Event(PIPE_M, PIPE_MTE2),
    M_FIX = npu_sim::Event(PIPE_M, PIPE_FIX),
    MTE1_M = npu_sim::Event(PIPE_MTE1, PIPE_M),
    MTE1_MTE2 = npu_sim::Event(PIPE_MTE1, PIPE_MTE2),
    MTE2_S = npu_sim::Event(PIPE_MTE2, PIPE_S),
    MTE2_V = npu_sim::Event(PIPE_MTE2, PIPE_V),
    MTE2_MTE1 = npu_sim::Event(PIPE_MTE2, PIPE_MTE1),
    MTE2_MTE3 = npu_sim::Event(PIPE_MTE2, PIPE_MTE3),
    MTE3_V = npu_sim::Event(PIPE_MTE3, PIPE_V),
    MTE3_MTE2 = npu_sim::Event(PIPE_MTE3, PIPE_MTE2),
    FIX_M = npu_sim::Event(PIPE_FIX, PIPE_M),
};

enum class RoundMode { CAST_NONE, CAST_RINT };
enum class ReduceOrder { ORDER_ONLY_VALUE };

struct DataCopyExtParams {
    npu_sim::Bits16 blockCount = 1;
    npu_sim::Bits32 blockLen = 0;
    npu_sim::Bits32 srcStride = 0;
    npu_sim::Bits32 dstStride = 0;
};

template <typename T>
struct DataCopyPadExtParams {};

struct Nd2NzParams {
    npu_sim::Bits16 ndNum = 0;
    npu_sim::Bits16 nValue = 0;
    npu_sim::Bits16 dValue = 0;
    npu_sim::Bits16 srcNdMatrixStride = 0;
    npu_sim::Bits16 srcDValue = 0;
    npu_sim::Bits16 dstNzC0Stride = 0;
    npu_sim::Bits16 dstNzNStride = 0;
    npu_sim::Bits16 dstNzMatrixStride = 0;
};

struct LoadData2DParams {
    npu_sim::Bits8 repeatTimes = 0;
    npu_sim::Bits16 srcStride = 0;
    bool ifTranspose = false;
};

struct LoadData2dTransposeParams {
    npu_sim::Bits8 repeatTimes = 0;
    npu_sim::Bits16 srcStride = 0;
    npu_sim::Bits16 dstFracGap = 0;
};

struct MmadParams {
    npu_sim::Bits16 m = 0;
    npu_sim::Bits16 n = 0;
    npu_sim::Bits16 k = 0;
    bool cmatrixInitVal = true;
};

struct FixpipeParamsV220 {
    npu_sim::Bits16 nSize = 0;
    npu_sim::Bits16 mSize = 0;
    npu_sim::Bits16 srcStride = 0;
    npu_sim::Bits32 dstStride = 0;
    uint64_t deqScalar = 0;  // unused without quantization
};

struct UnaryRepeatParams {
    npu_sim::Bits16 dstBlkStride = 1;
    npu_sim::Bits16 srcBlkStride = 1;
    npu_sim::Bits8 dstRepStride = 8;
    npu_sim::Bits8 srcRepStride = 8;
};

struct BinaryRepeatParams {
    npu_sim::Bits8 dstBlkStride = 1;
    npu_sim::Bits8 src0BlkStride = 1;
    npu_sim::Bits8 src1BlkStride = 1;
    npu_sim::Bits8 dstRepStride = 8;
    npu_sim::Bits8 src0RepStride = 8;
    npu_sim::Bits8 src1RepStride = 8;
};

struct BrcbRepeatParams {
    BrcbRepeatParams(npu_sim::Bits16 blockStride, npu_sim::Bits16 repeatStride)
        : dstBlkStride(blockStride), dstRepStride(repeatStride) {}

    npu_sim::Bits16 dstBlkStride;
    npu_sim::Bits16 dstRepStride;
};

}  // namespace AscendC
