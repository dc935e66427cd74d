// Moves between global memory and the chip. A copy carries along which of its bytes hold a value.
#include "global.h"

namespace npu_sim {
namespace {

constexpr uint8_t kFiller = 0xFF;  // NaN in every floating type

void CheckBursts(const Instruction& op, const Local& local, const Bursts& bursts) {
    op.Require(local, kUb, kDataBlock, "the local operand");
    CheckRange("blockCount", bursts.count, 1, 4095);
    CheckRange("blockLen", bursts.bytes, 1, 2097151);
    if (bursts.bytes % SizeOf(local.type) != 0) {
        Fail("alignment", "blockLen must be whole elements");
    }
}

uint64_t LocalStride(const Bursts& bursts) {
    return ((bursts.bytes + kDataBlock - 1) / kDataBlock + bursts.localGap) * kDataBlock;
}

Region RegionOf(const Remote& x, const Bursts& bursts) {
    return {x.address, bursts.bytes, bursts.bytes + bursts.globalGap, bursts.count};
}

// Fills a block from up to 32 bytes of global memory.
inline void Fetch(const Instruction& op, const Local& dst, uint64_t offset, bool scratch, uint64_t address,
                  uint32_t bytes, bool zeroFilled) {
    uint32_t& written = op.Write(dst, offset).written;
    written = scratch ? Global().Written(address, bytes) : LowBits(bytes);
    if (bytes == kDataBlock) {
        std::memcpy(op.Bytes(dst, offset), reinterpret_cast<const void*>(address), kDataBlock);
    } else {
        std::memset(op.Bytes(dst, offset), zeroFilled ? 0 : kFiller, kDataBlock);
        std::memcpy(op.Bytes(dst, offset), reinterpret_cast<const void*>(address), bytes);
        written |= zeroFilled ? ~LowBits(bytes) : 0;
    }
}

}  // namespace

void ScalarRead(const Remote& from, void* value, uint32_t bytes) {
    NameInstruction("GetValue");
    CheckBounds(from, {from.address, bytes, 0, 1});
    if (from.address % bytes != 0) {
        Fail("alignment", "a scalar must be aligned to its size");
    }
    Core& core = CurrentCore();
    const uint64_t line = from.address / GlobalMemory::kLineBytes;
    uint64_t& cached = core.cachedLines[line * 0x9E3779B97F4A7C15 >> 56];
    Note(Action::kReadIndex, kScalar, cached != line);
    if (cached != line) {
        cached = line;
        Global().ReadLine(Instruction("GetValue", kScalar), from, line);
    }
    std::memcpy(value, reinterpret_cast<const void*>(from.address), bytes);
}

void CopyIn(const Local& dst, const Remote& src, const Bursts& bursts) {
    const Instruction op("DataCopyPad", kMte2);
    CheckBursts(op, dst, bursts);
    const Region region = RegionOf(src, bursts);
    if (!Global().Schedule(op, Action::kToUb, dst.type, region)) {
        return;
    }
    const bool scratch = Global().Transfer(op, src, region, false);
    for (uint64_t burst = 0; burst < bursts.count; ++burst) {
        for (uint32_t done = 0; done < bursts.bytes; done += kDataBlock) {
            Fetch(op, dst, burst * LocalStride(bursts) + done, scratch, region.address + burst * region.stride + done,
                  std::min(kDataBlock, bursts.bytes - done), false);
        }
    }
}

void CopyOut(const Remote& dst, const Local& src, const Bursts& bursts) {
    const Instruction op("DataCopyPad", kMte3);
    CheckBursts(op, src, bursts);
    const Region region = RegionOf(dst, bursts);
    if (!Global().Schedule(op, Action::kFromUb, src.type, region)) {
        return;
    }
    GlobalMemory& global = Global();
    const bool scratch = global.Transfer(op, dst, region, true);
    for (uint64_t burst = 0; burst < bursts.count; ++burst) {
        for (uint32_t done = 0; done < bursts.bytes; done += kDataBlock) {
            const uint64_t offset = burst * LocalStride(bursts) + done;
            global.Put(scratch, region.address + burst * region.stride + done, op.Bytes(src, offset),
                       std::min(kDataBlock, bursts.bytes - done), op.Read(src, offset).written);
        }
    }
}

void CopyNdToNz(const Local& dst, const Remote& src, const NdMatrix& matrix) {
    const Instruction op("DataCopy (ND to NZ)", kMte2);
    op.Require(dst, kL1, kDataBlock, "dst");
    const uint32_t size = SizeOf(dst.type);
    if (size == 8) {
        Fail("dtype", "there is no such copy of 64-bit types");
    }
    CheckRange("nValue", matrix.rows, 1, 16384);
    CheckRange("dValue", matrix.cols, 1, 65535);
    CheckRange("srcDValue", matrix.srcStride, 1, 65535);
    CheckRange("dstNzC0Stride", matrix.colStep, 1, 16384);
    CheckRange("dstNzNStride", matrix.rowStep, 1, 16384);
    CheckRange("ndNum", matrix.count, 1, 4095);
    CheckRange("dstNzMatrixStride", matrix.matrixStep, matrix.count > 1, 16384);
    if (matrix.matrixStep * size % kDataBlock != 0) {
        Fail("alignment", "each matrix must start on a multiple of 32 bytes");
    }
    const Region region{src.address, matrix.cols * size, matrix.srcStride * size, matrix.count * matrix.rows};
    if (!Global().Schedule(op, Action::kToL1, dst.type, region)) {
        return;
    }
    const bool scratch = Global().Transfer(op, src, region, false);
    for (uint64_t row = 0; row < region.count; ++row) {
        const uint64_t start =
            row / matrix.rows * matrix.matrixStep * size + row % matrix.rows * matrix.rowStep * kDataBlock;
        for (uint64_t done = 0; done < region.bytes; done += kDataBlock) {
            Fetch(op, dst, start + done * matrix.colStep, scratch, region.address + row * region.stride + done,
                  std::min<uint64_t>(kDataBlock, region.bytes - done), true);
        }
    }
}

// L0C is NZ: columns in groups of 16, each group `srcStride` rows of 64 bytes.
void CopyResult(const Remote& dst, const Local& src, uint32_t m, uint32_t n, uint32_t srcStride, uint32_t dstStride) {
    const Instruction op("Fixpipe", kFix);
    op.Require(src, kL0c, 64, "src");
    CheckRange("mSize", m, 1, 8192);
    CheckRange("nSize", n, 1, 4095);
    CheckRange("dstStride", dstStride, n, kWhole);
    if (n % 16 != 0 || srcStride % 16 != 0) {
        Fail("layout", "nSize and srcStride must be multiples of 16");
    }
    const Region region{dst.address, n * sizeof(float), dstStride * sizeof(float), m};
    if (!Global().Schedule(op, Action::kFromL0c, src.type, region)) {
        return;
    }
    GlobalMemory& global = Global();
    const bool scratch = global.Transfer(op, dst, region, true);
    for (uint64_t row = 0; row < m; ++row) {
        for (uint64_t done = 0; done < region.bytes; done += kDataBlock) {
            const uint64_t offset = (done / 64 * srcStride + row) * 64 + done % 64;
            global.Put(scratch, region.address + row * region.stride + done, op.Bytes(src, offset), kDataBlock,
                       op.Read(src, offset).written);
        }
    }
}

}  // namespace npu_sim
