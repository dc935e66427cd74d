// The instructions of the host model, with their types erased. include/kernel_operator.h gives them AscendC's names.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace npu_sim {

// A broken rule. The message starts with the rule's name.
struct Fault : std::runtime_error {
    using std::runtime_error::runtime_error;
};

[[noreturn]] void Fail(const char* rule, const std::string& what);

enum Pipe : uint8_t { kScalar, kVector, kCube, kMte1, kMte2, kMte3, kFix, kAllPipes };
enum Memory : uint8_t { kUb, kL1, kL0a, kL0b, kL0c, kMemories };
enum class Type : uint8_t { kInt8, kInt16, kInt32, kUInt32, kInt64, kHalf, kBFloat16, kFloat };
enum class KernelType { kVectorOnly, kMixed };

// From a place in a tensor to that tensor's end.
struct Local {
    Memory memory;
    Type type;
    uint64_t address;
    uint64_t end;
};

struct Remote {
    uint64_t address;
    uint64_t begin;
    uint64_t end;
};

void DeclareKernelType(KernelType type);
void InitState();
bool OnCube();
int64_t BlockIndex();
int64_t BlockCount();
void CheckPlacement(const Local& tensor);
void CheckAllocated(const Remote& tensor);

void SetEvent(Pipe from, Pipe to, int32_t id);
void WaitEvent(Pipe from, Pipe to, int32_t id);
void Barrier(Pipe pipe);
void SetCrossFlag(uint8_t mode, Pipe pipe, uint16_t id);
void WaitCrossFlag(uint16_t id);

void ScalarRead(const Remote& from, void* value, uint32_t bytes);
void ScalarRead(const Local& from, void* value);
void ScalarWrite(const Local& to, const void* value);

struct Bursts {
    uint32_t count;
    uint32_t bytes;
    uint64_t globalGap;  // bytes
    uint64_t localGap;   // blocks
};

void CopyIn(const Local& dst, const Remote& src, const Bursts& bursts);
void CopyOut(const Remote& dst, const Local& src, const Bursts& bursts);

struct NdMatrix {
    uint32_t rows;
    uint32_t cols;
    uint32_t srcStride;  // elements
    uint32_t colStep;    // blocks
    uint32_t rowStep;
    uint32_t count;       // of such matrices, each after the last in the source
    uint32_t matrixStep;  // elements
};

void CopyNdToNz(const Local& dst, const Remote& src, const NdMatrix& matrix);
void LoadFractals(const Local& dst, const Local& src, uint32_t count, uint32_t srcStride, bool transposed);
void LoadSquares(const Local& dst, const Local& src, uint32_t count, uint32_t srcStride, uint32_t fractalGap);
void SetHf32(bool on);
void Multiply(const Local& c, const Local& a, const Local& b, uint32_t m, uint32_t n, uint32_t k, bool fromZero);
void CopyResult(const Remote& dst, const Local& src, uint32_t m, uint32_t n, uint32_t srcStride, uint32_t dstStride);

enum class VectorOp {
    kAdd,
    kSub,
    kMul,
    kDiv,
    kMax,
    kMin,
    kExp,
    kLn,
    kAbs,
    kCastNone,
    kCastRint,
    kDuplicate,
    kShiftLeft,
    kShiftRight
};

struct Operand {
    Local at;
    uint32_t blockStride;
    uint32_t repeatStride;
};

struct Repeats {
    uint64_t lanes;  // a bit each
    uint32_t count;
};

uint64_t FirstLanes(uint64_t count);

// A null `b` stands for `number`.
void Elementwise(const char* name, VectorOp op, const Operand& dst, const Operand* a, const Operand* b, uint32_t number,
                 const Repeats& repeats);
void ReduceRepeats(const char* name, VectorOp op, const Local& dst, const Operand& src, const Repeats& repeats);
void ReduceBlocks(const char* name, VectorOp op, const Local& dst, const Operand& src, const Repeats& repeats);
void Broadcast(const Operand& dst, const Local& src, uint32_t repeats);
void GatherBytes(const Local& dst, const Local& src, const Local& offsets, uint32_t base, uint32_t count);

}  // namespace npu_sim
