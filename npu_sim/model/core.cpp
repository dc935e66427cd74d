// On-chip memory, and the events, barriers and flags that order access to it.
#include "core.h"

namespace npu_sim {
namespace {

constexpr uint64_t kCapacity[kMemories] = {184 << 10, (512 << 10) - 128, 64 << 10, 64 << 10, 128 << 10};
constexpr const char* kMemoryNames[kMemories] = {"UB", "L1", "L0A", "L0B", "L0C"};
constexpr uint32_t kMaxOutstandingFlags = 15;

void Join(Clock& into, const Clock& other) {
    for (size_t i = 0; i < into.size(); ++i) {
        into[i] = std::max(into[i], other[i]);
    }
}

// All that is complete once `pipe` has finished what it was given.
Clock Drained(const Core& core, Pipe pipe) {
    Clock clock = core.known[pipe];
    clock[8 * core.member + pipe] = core.issued[pipe];
    return clock;
}

// The scalar unit issues every instruction, so what it waits for, all pipes wait for.
void Learn(Core& core, Pipe pipe, const Clock& clock) {
    for (uint32_t other = 0; other < kAllPipes; ++other) {
        if (other == pipe || pipe == kScalar) {
            Join(core.known[other], clock);
        }
    }
}

void CheckPipe(const Core& core, Pipe pipe) {
    const bool has = core.Cube() ? pipe != kVector : pipe != kCube && pipe != kMte1 && pipe != kFix;
    if (!has) {
        Fail("core", "this kind of core has no " + PipeName(pipe));
    }
}

std::optional<Clock>& Event(Core& core, Pipe from, Pipe to, int32_t id) {
    CheckPipe(core, from);
    CheckPipe(core, to);
    if (core.Cube() && (from == kScalar || to == kScalar)) {
        Fail("core", "a cube core has no events for PIPE_S");
    }
    CheckRange("the event id", id, 0, kEventIds - 1);
    return core.events[from][to][id];
}

std::string EventName(uint32_t from, uint32_t to, uint32_t id) {
    return "event " + std::to_string(id) + " from " + PipeName(from) + " to " + PipeName(to);
}

}  // namespace

std::string PipeName(uint32_t pipe) {
    constexpr const char* kNames[] = {"S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX"};
    return std::string("PIPE_") + kNames[pipe];
}

uint32_t SizeOf(Type type) {
    constexpr uint32_t kSizes[] = {1, 2, 4, 4, 8, 2, 2, 4};
    return kSizes[static_cast<int>(type)];
}

void CheckRange(const char* name, uint64_t value, uint64_t low, uint64_t high) {
    if (value < low || value > high) {
        Fail("range", std::string(name) + " must be in " + std::to_string(low) + ".." + std::to_string(high) +
                          ", got " + std::to_string(value));
    }
}

Instruction::Instruction(const char* name, Pipe pipe)
    : core(CurrentCore()),
      stamp(NextStamp(8 * core.member + pipe)),
      known(core.known[pipe]),
      reader_(pipe == kScalar ? 2 : (pipe == kMte3 || pipe == kFix ? 1 : 0)) {
    NameInstruction(name);
    CheckPipe(core, pipe);
    if (!core.initialized) {
        Fail("state", "InitSocState must come first");
    }
    core.issued[pipe] = stamp;
    if (pipe == kScalar) {  // it runs in order
        core.known[kScalar][stamp % kAgents] = stamp;
    }
}

bool Instruction::Schedule(Action action, uint32_t amount, Type type) const {
    Note(action, static_cast<Pipe>(stamp % 8), amount);
    return !CurrentLaunch().dry || type < Type::kHalf;
}

void Instruction::Require(const Local& x, Memory memory, uint32_t alignment, const char* operand) const {
    if (x.memory != memory) {
        Fail("layout", std::string(operand) + " must be in " + kMemoryNames[memory]);
    }
    if (x.address % alignment != 0) {
        Fail("alignment", std::string(operand) + " must start on a multiple of " + std::to_string(alignment) +
                              " bytes, got " + std::to_string(x.address));
    }
}

void Instruction::Unordered(Stamp earlier, const char* does, const char* did) const {
    if (earlier == stamp) {
        Fail("overlap", "operands must overlap wholly or not at all");
    }
    const uint32_t agent = earlier % kAgents;
    Fail("hazard", PipeName(stamp % 8) + " " + does + " what " + PipeName(agent % 8) +
                       (agent / 8 == core.member ? " " : " of another core ") + did + ", and nothing orders them");
}

void CheckPlacement(const Local& tensor) {
    NameInstruction("LocalTensor");
    Core& core = CurrentCore();
    if (core.Cube() == (tensor.memory == kUb)) {
        Fail("core", std::string("this kind of core has no ") + kMemoryNames[tensor.memory]);
    }
    if (tensor.address % kDataBlock != 0 || tensor.end % kDataBlock != 0) {
        Fail("alignment", "a LocalTensor must start and end on multiples of 32 bytes");
    }
    CheckRange("tileSize", tensor.end - tensor.address, 1, kWhole);
    if (tensor.end > kCapacity[tensor.memory]) {
        Fail("capacity", std::string(kMemoryNames[tensor.memory]) + " has " + std::to_string(kCapacity[tensor.memory]) +
                             " bytes, and a tensor ends at " + std::to_string(tensor.end));
    }
    LocalMemory& memory = core.memories[tensor.memory];
    memory.bytes.resize(kCapacity[tensor.memory]);
    memory.shadows.resize(kCapacity[tensor.memory] / kDataBlock);
    memory.placed = std::max(memory.placed, tensor.end);
}

void InitState() {
    CurrentCore().initialized = true;
}

void ScalarRead(const Local& from, void* value) {
    const Instruction op("GetValue", kScalar);
    const uint32_t size = SizeOf(from.type);
    op.Require(from, kUb, size, "the tensor");
    Note(Action::kScalar, kScalar);
    op.Use(op.Read(from, 0), LowBits(size) << from.address % kDataBlock);
    std::memcpy(value, op.Bytes(from, 0), size);
}

void ScalarWrite(const Local& to, const void* value) {
    const Instruction op("SetValue", kScalar);
    const uint32_t size = SizeOf(to.type);
    op.Require(to, kUb, size, "the tensor");
    Note(Action::kScalar, kScalar);
    op.Write(to, 0).written |= LowBits(size) << to.address % kDataBlock;
    std::memcpy(op.Bytes(to, 0), value, size);
}

void SetEvent(Pipe from, Pipe to, int32_t id) {
    NameInstruction("SetFlag");
    Core& core = CurrentCore();
    std::optional<Clock>& event = Event(core, from, to, id);
    if (event) {
        Fail("event", EventName(from, to, id) + " is set twice");
    }
    event = Drained(core, from);
    Note(Action::kSetEvent, from, EventIndex(from, to, id));
}

void WaitEvent(Pipe from, Pipe to, int32_t id) {
    NameInstruction("WaitFlag");
    Core& core = CurrentCore();
    std::optional<Clock>& event = Event(core, from, to, id);
    if (!event) {
        Fail("deadlock", "waits for " + EventName(from, to, id) + ", which is not set");
    }
    Learn(core, to, *event);
    event.reset();
    Note(Action::kWaitEvent, to, EventIndex(from, to, id));
}

void Barrier(Pipe pipe) {
    NameInstruction("PipeBarrier");
    Note(Action::kBarrier, pipe);
    Core& core = CurrentCore();
    if (pipe == kScalar) {
        Fail("range", "there is no barrier for PIPE_S");
    } else if (pipe != kAllPipes) {
        CheckPipe(core, pipe);
        core.known[pipe][8 * core.member + pipe] = core.issued[pipe];
    } else {
        for (uint8_t each = 0; each < kAllPipes; ++each) {
            Learn(core, kScalar, Drained(core, static_cast<Pipe>(each)));
        }
    }
}

void SetCrossFlag(uint8_t mode, Pipe pipe, uint16_t id) {
    NameInstruction("CrossCoreSetFlag");
    Core& core = CurrentCore();
    if (CurrentLaunch().type != KernelType::kMixed) {
        Fail("core", "flags between cores need a MIX kernel");
    }
    CheckRange("the mode that the model covers", mode, 2, 2);
    CheckRange("the flag id", id, 0, kFlagIds - 1);
    if (pipe == kScalar || pipe == kAllPipes) {
        Fail("range", "a flag cannot follow PIPE_S or PIPE_ALL");
    }
    CheckPipe(core, pipe);
    Note(Action::kSetFlag, pipe, id);
    for (uint32_t member = 0; member < kGroupCores; ++member) {
        if (core.Cube() != (member == 0)) {
            std::deque<Clock>& queue = GroupCore(member).flags[id][core.member / 2];
            queue.push_back(Drained(core, pipe));
            if (queue.size() > kMaxOutstandingFlags) {
                Fail("event", "flag " + std::to_string(id) + " has more than 15 sets outstanding");
            }
        }
    }
}

void WaitCrossFlag(uint16_t id) {
    NameInstruction("CrossCoreWaitFlag");
    Core& core = CurrentCore();
    CheckRange("the flag id", id, 0, kFlagIds - 1);
    Note(Action::kWaitFlag, kScalar, id);
    for (uint32_t sender = 0; sender < (core.Cube() ? 2 : 1); ++sender) {
        std::deque<Clock>& queue = core.flags[id][sender];
        if (queue.empty()) {
            WaitUntil([&] { return !queue.empty(); }, "flag " + std::to_string(id));
        }
        Learn(core, kScalar, queue.front());
        queue.pop_front();
    }
}

void CheckAllConsumed(const Core& core) {
    NameInstruction("the kernel's end");
    for (uint32_t from = 0; from < kAllPipes; ++from) {
        for (uint32_t to = 0; to < kAllPipes; ++to) {
            for (uint32_t id = 0; id < kEventIds; ++id) {
                if (core.events[from][to][id]) {
                    Fail("event", EventName(from, to, id) + " is left set");
                }
            }
        }
    }
    for (uint32_t id = 0; id < kFlagIds; ++id) {
        if (!core.flags[id][0].empty() || !core.flags[id][1].empty()) {
            Fail("event", "flag " + std::to_string(id) + " is left set");
        }
    }
    for (uint32_t pipe = 0; pipe < kAllPipes; ++pipe) {
        if (core.issued[pipe] > core.known[kScalar][8 * core.member + pipe]) {
            Fail("state", PipeName(pipe) + " may still be running; PipeBarrier<PIPE_ALL> must come last");
        }
    }
}

}  // namespace npu_sim
