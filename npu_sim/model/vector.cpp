// The vector unit. A repeat is 64 lanes: the model covers arithmetic on 32-bit types, and casts to and from float.
#include <bit>
#include <cmath>

#include "core.h"
#include "floats.h"

namespace npu_sim {
namespace {

constexpr uint32_t kLanes = 64;

union Register {
    float floats[kLanes];
    uint32_t words[kLanes];
    int32_t integers[kLanes];
    uint16_t halves[kLanes];
    uint8_t bytes[4 * kLanes];
};

// An operand's blocks in each repeat, and the bytes of them that the mask picks.
class Stream {
public:
    Stream(const Instruction& op, const Operand& x, uint64_t lanes, const char* name) : op_(op), x_(x) {
        op.Require(x.at, kUb, kDataBlock, name);
        const uint32_t size = SizeOf(x.at.type);
        for (uint32_t block = 0; block < 2 * size; ++block) {
            const uint32_t width = kDataBlock / size;
            const uint32_t picked = lanes >> block * width & LowBits(width);
            picks_[block] = picked == LowBits(width) ? kWhole : 0;
            for (uint32_t lane = 0; lane < width && picked != 0 && picks_[block] != kWhole; ++lane) {
                picks_[block] |= (picked >> lane & 1) * LowBits(size) << lane * size;
            }
        }
    }

    // A source that is the destination leaves no trace, so that any other overlap shows as a hazard.
    void Load(uint32_t repeat, Register& value, bool inPlace) const {
        for (uint32_t block = 0; block < 8; ++block) {
            if (picks_[block] != 0) {
                const uint64_t offset = Offset(repeat, block);
                op_.Use(inPlace ? op_.Find(x_.at, offset) : op_.Read(x_.at, offset), picks_[block]);
                std::memcpy(value.bytes + block * kDataBlock, op_.Bytes(x_.at, offset), kDataBlock);
            }
        }
    }

    void Store(uint32_t repeat, const Register& value) const {
        for (uint32_t block = 0; block < 8; ++block) {
            if (picks_[block] == 0) {
                continue;
            }
            const uint64_t offset = Offset(repeat, block);
            op_.Write(x_.at, offset).written |= picks_[block];
            uint8_t* target = op_.Bytes(x_.at, offset);
            if (picks_[block] == kWhole) {
                std::memcpy(target, value.bytes + block * kDataBlock, kDataBlock);
                continue;
            }
            for (uint32_t i = 0; i < kDataBlock; ++i) {
                target[i] = picks_[block] >> i & 1 ? value.bytes[block * kDataBlock + i] : target[i];
            }
        }
    }

    bool Is(const Operand& other, uint32_t repeats) const {
        return x_.at.address == other.at.address && x_.blockStride == other.blockStride &&
               (repeats == 1 || x_.repeatStride == other.repeatStride) && SizeOf(x_.at.type) == SizeOf(other.at.type);
    }

private:
    uint64_t Offset(uint64_t repeat, uint64_t block) const {
        return (repeat * x_.repeatStride + block * x_.blockStride) * kDataBlock;
    }

    const Instruction& op_;
    const Operand& x_;
    uint32_t picks_[8] = {};
};

float Greater(float a, float b) {
    return a > b || a != a ? a : b;
}

template <typename T, typename Function>
void Each(T* out, const T* a, const T* b, Function function) {
    for (uint32_t i = 0; i < kLanes; ++i) {
        out[i] = function(a[i], b[i]);
    }
}

void ComputeFloats(VectorOp op, float* out, const float* a, const float* b, uint64_t lanes) {
    switch (op) {
        case VectorOp::kAdd:
            return Each(out, a, b, std::plus<float>());
        case VectorOp::kSub:
            return Each(out, a, b, std::minus<float>());
        case VectorOp::kMul:
            return Each(out, a, b, std::multiplies<float>());
        case VectorOp::kDiv:
            return Each(out, a, b, std::divides<float>());
        case VectorOp::kMax:
            return Each(out, a, b, [](float x, float y) { return Greater(x, y); });
        case VectorOp::kMin:
            return Each(out, a, b, [](float x, float y) { return -Greater(-x, -y); });
        case VectorOp::kAbs:
            return Each(out, a, b, [](float x, float) { return std::fabs(x); });
        default:
            for (uint32_t i = 0; i < kLanes && lanes >> i != 0; ++i) {
                out[i] = op == VectorOp::kExp ? std::exp(a[i]) : std::log(a[i]);
            }
    }
}

// Whether integers wrap or saturate depends on a mode that the kernels do not set, so either is a fault.
void ComputeIntegers(VectorOp op, int32_t* out, const int32_t* a, const int32_t* b, uint64_t lanes) {
    for (uint32_t i = 0; i < kLanes; ++i) {
        const int64_t x = a[i];
        const int64_t y = b[i];
        const int64_t extreme = op == VectorOp::kMax ? std::max(x, y) : std::min(x, y);
        const int64_t sum = op == VectorOp::kAdd ? x + y : x - y;
        const int64_t exact = op == VectorOp::kMul ? x * y : (op <= VectorOp::kSub ? sum : extreme);
        out[i] = static_cast<int32_t>(exact);
        if (out[i] != exact && (lanes >> i & 1) != 0) {
            Fail("range", "an integer overflows");
        }
    }
}

void Shift(VectorOp op, uint32_t* out, const uint32_t* a, uint32_t bits) {
    CheckRange("the shift", bits, 0, 32);
    for (uint32_t i = 0; i < kLanes; ++i) {
        out[i] = op == VectorOp::kShiftLeft ? uint64_t{a[i]} << bits : uint64_t{a[i]} >> bits;
    }
}

// Leaves the results for each `kLanes / results` lanes in the first lanes. The hardware sums as a binary tree.
void Fold(VectorOp op, Register& x, uint64_t lanes, uint32_t results) {
    const bool sums = op == VectorOp::kAdd;
    for (uint32_t i = 0; i < kLanes; ++i) {
        x.floats[i] = lanes >> i & 1 ? x.floats[i] : (sums ? 0.0f : -INFINITY);
    }
    for (uint32_t count = kLanes / 2; count >= results; count /= 2) {
        for (uint32_t i = 0; i < count; ++i) {
            const float a = x.floats[2 * i];
            const float b = x.floats[2 * i + 1];
            x.floats[i] = sums ? a + b : Greater(a, b);
        }
    }
}

void Cast(Type to, Type from, Register& out, const Register& a) {
    for (uint32_t i = 0; i < kLanes; ++i) {
        if (to == Type::kFloat) {
            out.floats[i] = from == Type::kHalf ? FromHalf(a.halves[i]) : FromBFloat16(a.halves[i]);
        } else {
            out.halves[i] = to == Type::kHalf ? ToHalf(a.floats[i]) : ToBFloat16(a.floats[i]);
        }
    }
}

void CheckTypes(VectorOp op, Type to, Type from) {
    const auto narrow = [](Type type) { return type == Type::kHalf || type == Type::kBFloat16; };
    if (op == VectorOp::kCastNone || op == VectorOp::kCastRint) {
        const bool widens = to == Type::kFloat && narrow(from) && op == VectorOp::kCastNone;
        const bool narrows = from == Type::kFloat && narrow(to) && (op == VectorOp::kCastRint || to == Type::kHalf);
        if (!widens && !narrows) {
            Fail("dtype", "a 16-bit type widens to float with CAST_NONE, and float narrows with a rounding mode");
        }
        return;
    }
    if (op >= VectorOp::kShiftLeft) {
        if (to >= Type::kInt64 || to == Type::kInt8) {
            Fail("dtype", "only integers of 16 or 32 bits can be shifted");
        } else if (to != Type::kUInt32) {
            Fail("model", "only shifts of uint32_t are covered");
        }
        return;
    }
    const bool takesIntegers =
        op != VectorOp::kDiv && op != VectorOp::kExp && op != VectorOp::kLn && op != VectorOp::kAbs;
    const bool integer = to == Type::kInt32 || to == Type::kInt16;
    const bool copies = op == VectorOp::kDuplicate && (SizeOf(to) == 2 || SizeOf(to) == 4);
    if (!copies && to != Type::kFloat && to != Type::kHalf && !(integer && takesIntegers)) {
        Fail("dtype", "the instruction lacks this type");
    }
    if (SizeOf(to) != 4) {
        Fail("model", "only 32-bit types are covered");
    }
}

void CheckRepeats(const Instruction& op, const Repeats& repeats) {
    CheckRange("repeatTime", repeats.count, 1, 255);
    CheckRange("the mask", repeats.lanes, 1, ~uint64_t{0});
    op.core.counts.vectorRepeats += repeats.count;
}

void CheckCopied(Type type) {
    if (SizeOf(type) != 2 && SizeOf(type) != 4) {
        Fail("dtype", "the instruction lacks this type");
    }
}

}  // namespace

uint64_t FirstLanes(uint64_t count) {
    CheckRange("the mask", count, 1, kLanes);
    return ~uint64_t{0} >> (kLanes - count);
}

void Elementwise(const char* name, VectorOp kind, const Operand& dst, const Operand* a, const Operand* b,
                 uint32_t number, const Repeats& repeats) {
    const Instruction op(name, kVector);
    const Type from = a ? a->at.type : dst.at.type;
    CheckTypes(kind, dst.at.type, from);
    CheckRepeats(op, repeats);
    CheckRange("dstBlkStride", dst.blockStride, 1, 65535);
    const Stream out(op, dst, repeats.lanes, "dst");
    const Stream left(op, a ? *a : dst, repeats.lanes, "src0");
    const Stream right(op, b ? *b : dst, repeats.lanes, "src1");
    const bool slow = kind == VectorOp::kExp || kind == VectorOp::kLn || kind == VectorOp::kDiv;
    const Type data =
        kind == VectorOp::kDuplicate ? from : Type::kFloat;  // integer arithmetic may be on a float's bits
    if (!op.Schedule(slow ? Action::kSlowRepeats : Action::kRepeats, repeats.count, data)) {
        return;
    }
    Register x{}, y, z{};
    std::fill_n(y.words, kLanes, number);
    for (uint32_t repeat = 0; repeat < repeats.count; ++repeat) {
        if (a) {
            left.Load(repeat, x, left.Is(dst, repeats.count));
        }
        if (b) {
            right.Load(repeat, y, right.Is(dst, repeats.count));
        }
        if (kind == VectorOp::kDuplicate) {
            z = y;
        } else if (kind >= VectorOp::kShiftLeft) {
            Shift(kind, z.words, x.words, number);
        } else if (from != dst.at.type) {
            Cast(dst.at.type, from, z, x);
        } else if (from == Type::kFloat) {
            ComputeFloats(kind, z.floats, x.floats, y.floats, repeats.lanes);
        } else {
            ComputeIntegers(kind, z.integers, x.integers, y.integers, repeats.lanes);
        }
        out.Store(repeat, z);
    }
}

void ReduceRepeats(const char* name, VectorOp kind, const Local& dst, const Operand& src, const Repeats& repeats) {
    const Instruction op(name, kVector);
    CheckTypes(VectorOp::kDiv, dst.type, src.at.type);  // floating types alone
    CheckRepeats(op, repeats);
    op.Require(dst, kUb, sizeof(float), "dst");
    const Stream in(op, src, repeats.lanes, "src");
    if (!op.Schedule(Action::kReductions, repeats.count, dst.type)) {
        return;
    }
    for (uint32_t repeat = 0; repeat < repeats.count; ++repeat) {
        Register x{};
        in.Load(repeat, x, false);
        Fold(kind, x, repeats.lanes, 1);
        const uint32_t offset = repeat * sizeof(float);
        const uint32_t within = (dst.address + offset) % kDataBlock;
        Shadow& shadow = repeat == 0 || within == 0 ? op.Write(dst, offset) : op.Find(dst, offset);
        shadow.written |= LowBits(sizeof(float)) << within;
        std::memcpy(op.Bytes(dst, offset), x.floats, sizeof(float));
    }
}

// A block with no lane in the mask leaves its result as it was.
void ReduceBlocks(const char* name, VectorOp kind, const Local& dst, const Operand& src, const Repeats& repeats) {
    const Instruction op(name, kVector);
    CheckTypes(VectorOp::kDiv, dst.type, src.at.type);
    CheckRepeats(op, repeats);
    const Operand results{dst, 1, 1};
    const Stream out(op, results, FirstLanes((std::bit_width(repeats.lanes) + 7) / 8), "dst");
    const Stream in(op, src, repeats.lanes, "src");
    if (!op.Schedule(Action::kRepeats, repeats.count, dst.type)) {
        return;
    }
    for (uint32_t repeat = 0; repeat < repeats.count; ++repeat) {
        Register x{};
        in.Load(repeat, x, false);
        Fold(kind, x, repeats.lanes, 8);
        out.Store(repeat, x);
    }
}

void Broadcast(const Operand& dst, const Local& src, uint32_t repeats) {
    const Instruction op("Brcb", kVector);
    CheckCopied(src.type);
    CheckRepeats(op, {1, repeats});
    CheckRange("dstBlkStride", dst.blockStride, 1, 65535);
    op.Require(dst.at, kUb, kDataBlock, "dst");
    op.Require(src, kUb, kDataBlock, "src");
    if (!op.Schedule(Action::kRepeats, repeats, src.type)) {
        return;
    }
    const uint32_t size = SizeOf(src.type);
    for (uint64_t i = 0; i < 8 * repeats; ++i) {
        const bool written = (~op.Read(src, i * size).written >> i * size % kDataBlock & LowBits(size)) == 0;
        const uint64_t offset = (i / 8 * dst.repeatStride + i % 8 * dst.blockStride) * kDataBlock;
        op.Write(dst.at, offset).written = written ? kWhole : 0;
        for (uint32_t done = 0; done < kDataBlock; done += size) {
            std::memcpy(op.Bytes(dst.at, offset + done), op.Bytes(src, i * size), size);
        }
    }
}

void GatherBytes(const Local& dst, const Local& src, const Local& offsets, uint32_t base, uint32_t count) {
    const Instruction op("Gather", kVector);
    CheckCopied(src.type);
    op.Require(dst, kUb, kDataBlock, "dst");
    op.Require(src, kUb, kDataBlock, "src");
    op.Require(offsets, kUb, kDataBlock, "srcOffset");
    const uint32_t size = SizeOf(src.type);
    CheckRepeats(op, {1, (count * size + 255) / 256});
    if (!op.Schedule(Action::kGather, count, src.type)) {
        return;
    }
    for (uint64_t i = 0; i < count; ++i) {
        uint32_t offset;
        op.Use(op.Read(offsets, 4 * i), LowBits(4) << 4 * i % kDataBlock);
        std::memcpy(&offset, op.Bytes(offsets, 4 * i), 4);
        const uint64_t from = uint64_t{base} + offset;
        if (from % size != 0) {
            Fail("alignment", "an offset must be whole elements");
        }
        const uint32_t written = op.Read(src, from).written >> from % kDataBlock & LowBits(size);
        const uint32_t within = i * size % kDataBlock;
        Shadow& shadow = within == 0 ? op.Write(dst, i * size) : op.Find(dst, i * size);
        shadow.written = (shadow.written & ~(LowBits(size) << within)) | written << within;
        std::memcpy(op.Bytes(dst, i * size), op.Bytes(src, from), size);
    }
}

}  // namespace npu_sim
