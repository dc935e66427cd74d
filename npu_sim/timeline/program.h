// What a core was asked to do, in program order: all that the timeline knows of a kernel.
#pragma once

#include <vector>

#include "../model/instructions.h"

namespace npu_sim {

// What an instruction does, and what its `amount` is.
enum class Action : uint8_t {
    kSetEvent,  // amount: EventIndex
    kWaitEvent,
    kBarrier,
    kSetFlag,  // amount: the id
    kWaitFlag,
    kReadIndex,    // the scalar unit reads global memory. amount: 1 if its cache misses
    kScalar,       // or UB
    kMultiply,     // amount: 16 x 16 x 16 tiles, a float's counting as four
    kToL0a,        // amount: bytes
    kToL0b,        //
    kRepeats,      // amount: repeats
    kSlowRepeats,  // of Exp, Ln and Div
    kReductions,   // of whole repeats
    kGather,       // amount: elements
    kToL1,         // from here on, amount is an index into `transfers`
    kToUb,
    kFromUb,
    kFromL0c,
};

constexpr uint32_t EventIndex(Pipe from, Pipe to, uint32_t id) {
    return (from * 8 + to) * 8 + id;
}

struct Order {
    const char* name;
    uint32_t amount;
    Action action;
    Pipe pipe;
};

// `count` runs of `bytes`, `stride` apart.
struct Region {
    uint64_t address;
    uint64_t bytes;
    uint64_t stride;
    uint64_t count;

    uint64_t End() const { return address + (count - 1) * stride + bytes; }
};

struct Transfer {
    Region region;
    bool scratch;
};

struct Program {
    bool cube = false;
    std::vector<Order> orders;
    std::vector<Transfer> transfers;
};

// A cube core and then its two vector cores, or a vector core alone.
using Group = std::vector<Program>;

}  // namespace npu_sim
