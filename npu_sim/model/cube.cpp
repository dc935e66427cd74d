// The cube unit and its loads. A fractal is 16 lines of 32 bytes. A line is part of a row in L0A (ZZ) and part of a
// column in L0B (ZN).
#include "../timeline/rates.h"
#include "core.h"
#include "floats.h"

namespace npu_sim {
namespace {

constexpr uint32_t kSide = 16;
constexpr uint32_t kFractal = kSide * kDataBlock;

uint32_t DivUp(uint32_t a, uint32_t b) {
    return (a + b - 1) / b;
}

void CheckLoad(const Instruction& op, const Local& dst, const Local& src, uint32_t count) {
    op.Require(dst, dst.memory == kL0a ? kL0a : kL0b, kFractal, "dst");
    op.Require(src, kL1, kDataBlock, "src");
    CheckRange("repeatTimes", count, 1, 255);
}

bool ScheduleLoad(const Instruction& op, const Local& dst, uint32_t fractals) {
    return op.Schedule(dst.memory == kL0a ? Action::kToL0a : Action::kToL0b, fractals * kFractal, dst.type);
}

// A square of 16 x 16 elements. One of 32-bit elements is two fractals, `dstStep` bytes apart in `dst`.
template <typename T>
void Transpose(const Instruction& op, const Local& dst, uint64_t to, uint64_t dstStep, const Local& src,
               uint64_t from) {
    constexpr uint32_t kWidth = kDataBlock / sizeof(T);
    constexpr uint32_t kParts = kSide / kWidth;
    T square[kParts][kSide][kWidth];
    uint32_t written[kParts][kSide];
    uint32_t everywhere = kWhole;
    for (uint32_t i = 0; i < kParts * kSide; ++i) {
        everywhere &= written[i / kSide][i % kSide] = op.Read(src, from + i * kDataBlock).written;
    }
    std::memcpy(square, op.Bytes(src, from), sizeof(square));
    for (uint32_t part = 0; part < kParts; ++part) {
        for (uint32_t line = 0; line < kSide; ++line) {
            T values[kWidth];
            for (uint32_t i = 0; i < kWidth; ++i) {
                values[i] = square[line / kWidth][part * kWidth + i][line % kWidth];
            }
            uint32_t bits = everywhere == kWhole ? kWhole : 0;
            for (uint32_t i = 0; i < kWidth && everywhere != kWhole; ++i) {
                const uint32_t source = written[line / kWidth][part * kWidth + i] >> line % kWidth * sizeof(T);
                bits |= (source & LowBits(sizeof(T))) << i * sizeof(T);
            }
            const uint64_t offset = to + part * dstStep + line * kDataBlock;
            op.Write(dst, offset).written = bits;
            std::memcpy(op.Bytes(dst, offset), values, kDataBlock);
        }
    }
}

// `lines` rows of A, or columns of B, as floats, each padded to `pitch`.
void Unpack(const Instruction& op, const Local& x, uint32_t lines, uint32_t k, uint32_t pitch, float* out) {
    const uint32_t size = SizeOf(x.type);
    const uint32_t width = kDataBlock / size;
    const uint32_t deep = DivUp(k, width);
    const uint32_t across = DivUp(lines, kSide);
    for (uint32_t line = 0; line < lines; ++line) {
        for (uint32_t i = 0; i < deep; ++i) {
            const uint64_t fractal = x.memory == kL0a ? line / kSide * deep + i : i * across + line / kSide;
            const uint64_t offset = fractal * kFractal + line % kSide * kDataBlock;
            op.Use(op.Read(x, offset), LowBits((k - i * width) * size));
            float* values = out + line * pitch + i * width;
            if (x.type == Type::kFloat) {
                std::memcpy(values, op.Bytes(x, offset), kDataBlock);
                continue;
            }
            uint16_t bits[kSide];
            std::memcpy(bits, op.Bytes(x, offset), kDataBlock);
            if (x.type == Type::kHalf) {
                std::transform(bits, bits + kSide, values, [](uint16_t each) { return FromHalf(each); });
            } else {
                std::transform(bits, bits + kSide, values, [](uint16_t each) { return FromBFloat16(each); });
            }
        }
    }
}

constexpr uint32_t kRowsAtOnce = 4;
using Eight = float __attribute__((vector_size(32), aligned(4), may_alias));

// c[4][16] += a[4][k] panel[k][16]. Every element sums in the same order, whatever its place.
void MultiplyRows(float* c, const float* a, uint32_t pitch, const float* panel, uint32_t k) {
    Eight sums[kRowsAtOnce][2];
    std::memcpy(sums, c, sizeof(sums));
    for (uint32_t i = 0; i < k; ++i) {
        const Eight* b = reinterpret_cast<const Eight*>(panel + i * kSide);
        for (uint32_t row = 0; row < kRowsAtOnce; ++row) {
            sums[row][0] += a[row * pitch + i] * b[0];
            sums[row][1] += a[row * pitch + i] * b[1];
        }
    }
    std::memcpy(c, sums, sizeof(sums));
}

void CheckMultiply(const Instruction& op, const Local& c, const Local& a, const Local& b, uint32_t m, uint32_t n,
                   uint32_t k) {
    op.Require(c, kL0c, 1024, "the result");
    op.Require(a, kL0a, kFractal, "the left operand");
    op.Require(b, kL0b, kFractal, "the right operand");
    const bool floating = a.type == Type::kHalf || a.type == Type::kBFloat16 || a.type == Type::kFloat;
    if (!floating || b.type != a.type || c.type != Type::kFloat) {
        Fail("dtype", "the operands must both be half, bfloat16_t or float, and the result float");
    }
    if (a.type == Type::kFloat && !op.core.fullFloats) {
        Fail("state", "floats may be rounded to HF32 unless SetHF32Mode turned that off");
    }
    CheckRange("m", m, 1, 4095);
    CheckRange("n", n, 1, 4095);
    CheckRange("k", k, 1, 4095);
    if (m == 1) {
        Fail("layout", "with m = 1 the hardware reads the left operand as a plain vector, not as ZZ");
    }
}

}  // namespace

void LoadFractals(const Local& dst, const Local& src, uint32_t count, uint32_t srcStride, bool transposed) {
    const Instruction op("LoadData", kMte1);
    CheckLoad(op, dst, src, count);
    if (transposed && SizeOf(src.type) != 2) {
        Fail("dtype", "only 16-bit types can be transposed");
    }
    if (!ScheduleLoad(op, dst, count)) {
        return;
    }
    for (uint64_t i = 0; i < count; ++i) {
        const uint64_t from = i * srcStride * kFractal;
        if (transposed) {
            Transpose<uint16_t>(op, dst, i * kFractal, 0, src, from);
            continue;
        }
        for (uint32_t line = 0; line < kFractal; line += kDataBlock) {
            op.Write(dst, i * kFractal + line).written = op.Read(src, from + line).written;
        }
        std::memcpy(op.Bytes(dst, i * kFractal), op.Bytes(src, from), kFractal);
    }
}

void LoadSquares(const Local& dst, const Local& src, uint32_t count, uint32_t srcStride, uint32_t fractalGap) {
    const Instruction op("LoadDataWithTranspose", kMte1);
    CheckLoad(op, dst, src, count);
    if (SizeOf(src.type) != 4) {
        Fail("model", "only 32-bit types are covered");
    }
    if (!ScheduleLoad(op, dst, 2 * count)) {
        return;
    }
    for (uint64_t i = 0; i < count; ++i) {
        Transpose<uint32_t>(op, dst, i * kFractal, (fractalGap + 1) * kFractal, src, i * srcStride * 2 * kFractal);
    }
}

void SetHf32(bool on) {
    CurrentCore().fullFloats = !on;
}

void Multiply(const Local& c, const Local& a, const Local& b, uint32_t m, uint32_t n, uint32_t k, bool fromZero) {
    const Instruction op("Mmad", kCube);
    CheckMultiply(op, c, a, b, m, n, k);
    const uint32_t paddedM = DivUp(m, kSide) * kSide;
    const uint32_t across = DivUp(n, kSide);
    const uint32_t pitch = DivUp(k, kSide) * kSide;
    op.core.counts.multiplyAdds += uint64_t{m} * n * k;
    const uint32_t tiles = paddedM / kSide * across * (pitch / kSide);
    op.core.counts.cubeTiles += tiles;
    if (!op.Schedule(Action::kMultiply, a.type == Type::kFloat ? kCyclesPerFloatTile * tiles : tiles, a.type)) {
        return;
    }

    static std::vector<float> left, right, panel;
    left.assign((m + kRowsAtOnce) * pitch, 0.0f);
    right.resize(n * pitch);
    Unpack(op, a, m, k, pitch, left.data());
    Unpack(op, b, n, k, pitch, right.data());

    const bool selfOrdered = !fromZero && (m / kSide) * (n / kSide) >= 10;
    for (uint32_t group = 0; group < across; ++group) {
        const uint32_t cols = std::min(kSide, n - group * kSide);
        const uint64_t base = uint64_t{group} * paddedM * 2 * kDataBlock;
        for (uint32_t block = 0; block < 2 * paddedM; ++block) {
            const uint32_t floats = block / 2 < m ? std::max<int32_t>(cols - block % 2 * 8, 0) : 0;
            Shadow& shadow = op.Find(c, base + block * kDataBlock);
            if (selfOrdered && shadow.history.write % kAgents == op.stamp % kAgents) {
                shadow.history.write = 0;
            }
            op.Overwrite(shadow.history);
            op.Use(shadow, fromZero ? 0 : LowBits(4 * floats));
            shadow.written = LowBits(4 * floats);
        }
        float* sums = reinterpret_cast<float*>(op.Bytes(c, base));
        if (fromZero) {
            std::fill_n(sums, paddedM * kSide, 0.0f);
        }
        panel.assign(k * kSide, 0.0f);
        for (uint32_t col = 0; col < cols; ++col) {
            for (uint32_t i = 0; i < k; ++i) {
                panel[i * kSide + col] = right[(group * kSide + col) * pitch + i];
            }
        }
        for (uint32_t row = 0; row < m; row += kRowsAtOnce) {
            MultiplyRows(sums + row * kSide, &left[row * pitch], pitch, panel.data(), k);
        }
    }
}

}  // namespace npu_sim
