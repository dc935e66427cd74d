// The state of a core, and how the model tells whether two accesses are ordered.
//
// Instructions take effect at once, in program order. Each also gets a stamp, and each pipe has a vector clock: for
// every pipe of the three cores that work together, the last stamp known to be complete. Only events, barriers and
// flags advance a clock. So a missing one is found on every run, not only when the timing is unlucky.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <optional>

#include "launch.h"

namespace npu_sim {

constexpr uint32_t kDataBlock = 32;      // bytes. The model knows no cache pages, and its blocks are AscendC's
constexpr uint32_t kWhole = 0xFFFFFFFF;  // every byte of a block
constexpr uint32_t kEventIds = 6;
constexpr uint32_t kFlagIds = 11;
constexpr uint32_t kGroupCores = 3;
constexpr uint32_t kAgents = 32;  // an agent is a pipe of a core: 8 * core + pipe

using Stamp = uint32_t;  // kAgents * serial number + agent; 0 is before everything
using Clock = std::array<Stamp, 8 * kGroupCores>;

// The last accesses to 32 bytes.
struct History {
    Stamp write;
    Stamp reads[3];  // one for each pipe that can read them
};

struct Shadow {
    History history;
    uint32_t written;  // a bit for each byte
};

struct LocalMemory {
    std::vector<uint8_t> bytes;
    std::vector<Shadow> shadows;
    uint64_t placed = 0;  // no tensor has reached beyond this
};

struct Core {
    uint32_t member = 0;  // 0 is the cube core, 1 and 2 its vector cores
    uint32_t block = 0;   // what GetBlockIdx returns
    bool initialized = false;
    bool fullFloats = false;  // HF32 is known to be off
    std::array<Clock, kAllPipes> known{};
    std::array<Stamp, kAllPipes> issued{};
    std::optional<Clock> events[kAllPipes][kAllPipes][kEventIds];
    std::deque<Clock> flags[kFlagIds][2];  // set for this core; a cube core has a queue for each vector core
    std::array<uint64_t, 256> cachedLines{};
    LocalMemory memories[kMemories];
    Counts counts;
    Program program;

    bool Cube() const { return member == 0; }
};

Core& CurrentCore();
Core& GroupCore(uint32_t member);
const Launch& CurrentLaunch();
Stamp NextStamp(uint32_t agent);
Stamp GroupStart();  // earlier stamps are those of other groups of cores
void NameInstruction(const char* name);

// Adds the instruction that was last named to the core's program, if the launch keeps those.
void Note(Action action, Pipe pipe, uint32_t amount = 0);

// Lets the group's other cores run until `ready`.
void WaitUntil(const std::function<bool()>& ready, const std::string& waitsFor);

void CheckAllConsumed(const Core& core);
std::string PipeName(uint32_t pipe);
uint32_t SizeOf(Type type);
void CheckRange(const char* name, uint64_t value, uint64_t low, uint64_t high);

inline uint32_t LowBits(uint32_t count) {
    return count >= 32 ? kWhole : (1u << count) - 1;
}

// An instruction that is being executed, and its checked access to on-chip memory.
class Instruction {
public:
    Instruction(const char* name, Pipe pipe);

    // Puts it on the timeline. Returns whether it is to be carried out, on data of this type.
    bool Schedule(Action action, uint32_t amount, Type type) const;

    void Require(const Local& x, Memory memory, uint32_t alignment, const char* operand) const;

    // The shadow of the block at `offset` bytes into `x`.
    Shadow& Read(const Local& x, uint64_t offset) const {
        Shadow& shadow = Find(x, offset);
        After(shadow.history.write, "reads", "wrote");
        shadow.history.reads[reader_] = stamp;
        return shadow;
    }

    Shadow& Write(const Local& x, uint64_t offset) const {
        Shadow& shadow = Find(x, offset);
        Overwrite(shadow.history);
        return shadow;
    }

    Shadow& Find(const Local& x, uint64_t offset) const {
        if (x.address + offset >= x.end) {
            Fail("capacity", "an access goes past the end of its LocalTensor");
        }
        return core.memories[x.memory].shadows[(x.address + offset) / kDataBlock];
    }

    void Overwrite(History& history) const {
        After(history.write, "writes", "wrote");
        for (Stamp read : history.reads) {
            After(read, "writes", "read");
        }
        history = {stamp, {}};
    }

    void After(Stamp earlier, const char* does, const char* did) const {
        if (earlier > known[earlier % kAgents]) {
            Unordered(earlier, does, did);
        }
    }

    uint8_t* Bytes(const Local& x, uint64_t offset) const {
        return core.memories[x.memory].bytes.data() + x.address + offset;
    }

    static void Use(const Shadow& shadow, uint32_t bytes) {
        if ((shadow.written & bytes) != bytes) {
            Fail("unwritten", "computes on memory that nothing wrote");
        }
    }

    Core& core;
    const Stamp stamp;
    const Clock& known;

private:
    [[noreturn]] void Unordered(Stamp earlier, const char* does, const char* did) const;

    const uint32_t reader_;
};

}  // namespace npu_sim
