// Runs a launch one group of cores after another. The cores of a group are coroutines that yield only at a flag.
#include <ucontext.h>

#include <mutex>

#include "global.h"

namespace npu_sim {
namespace {

constexpr size_t kStackBytes = 1 << 20;

struct Thread {
    ucontext_t context;
    std::vector<char> stack;
    std::function<bool()> ready;  // empty unless it is blocked
    std::string waitsFor;
    bool done;
};

struct Machine {
    const Launch* launch = nullptr;
    std::optional<GlobalMemory> global;
    Core cores[kGroupCores];
    Thread threads[kGroupCores];
    ucontext_t scheduler;
    Core* current = nullptr;
    const char* instruction = "";
    uint32_t serial = 0;
    Stamp groupStart = 0;
    std::optional<Fault> fault;
};

Machine machine;
std::mutex machineMutex;

void RunKernel() {
    try {
        machine.launch->kernel();
    } catch (const Fault& fault) {
        machine.fault = fault;
    }
    machine.threads[machine.current->member].done = true;
}

void Start(uint32_t member, uint32_t block) {
    Core& core = machine.cores[member];
    core.member = member;
    core.block = block;
    core.initialized = core.fullFloats = false;
    core.known = {};
    core.issued = {};
    core.cachedLines = {};
    core.counts = {};
    core.program = {};
    core.counts.cube = core.program.cube = core.Cube();
    for (LocalMemory& memory : core.memories) {
        std::fill_n(memory.shadows.begin(), (memory.placed + kDataBlock - 1) / kDataBlock, Shadow{});
        memory.placed = 0;
    }

    Thread& thread = machine.threads[member];
    thread.stack.resize(kStackBytes);
    thread.ready = nullptr;
    thread.done = false;
    getcontext(&thread.context);
    thread.context.uc_stack.ss_sp = thread.stack.data();
    thread.context.uc_stack.ss_size = kStackBytes;
    thread.context.uc_link = &machine.scheduler;
    makecontext(&thread.context, RunKernel, 0);
}

// Returns whether the core could run.
bool Resume(uint32_t member) {
    Thread& thread = machine.threads[member];
    if (thread.done || (thread.ready && !thread.ready())) {
        return false;
    }
    thread.ready = nullptr;
    machine.current = &machine.cores[member];
    swapcontext(&machine.scheduler, &thread.context);
    if (machine.fault) {
        throw *machine.fault;
    }
    return true;
}

void RunGroup(uint32_t block, std::vector<Counts>& counts) {
    const bool mixed = machine.launch->type == KernelType::kMixed;
    const std::vector<uint32_t> members = mixed ? std::vector<uint32_t>{0, 1, 2} : std::vector<uint32_t>{1};
    machine.groupStart = ++machine.serial * kAgents;
    for (uint32_t member : members) {
        Start(member, mixed && member > 0 ? 2 * block + member - 1 : block);
    }
    while (std::count_if(members.begin(), members.end(), Resume) > 0) {
    }
    for (uint32_t member : members) {
        machine.current = &machine.cores[member];
        if (!machine.threads[member].done) {
            NameInstruction("CrossCoreWaitFlag");
            Fail("deadlock", "waits for " + machine.threads[member].waitsFor + ", which no core will set");
        }
    }
    Group group;
    for (uint32_t member : members) {
        machine.current = &machine.cores[member];
        CheckAllConsumed(*machine.current);
        counts.push_back(machine.current->counts);
        group.push_back(std::move(machine.current->program));
    }
    if (machine.launch->programs) {
        machine.launch->programs->push_back(std::move(group));
    }
    machine.current = nullptr;
}

}  // namespace

Core& CurrentCore() {
    return *machine.current;
}

Core& GroupCore(uint32_t member) {
    return machine.cores[member];
}

const Launch& CurrentLaunch() {
    return *machine.launch;
}

GlobalMemory& Global() {
    return *machine.global;
}

Stamp GroupStart() {
    return machine.groupStart;
}

Stamp NextStamp(uint32_t agent) {
    if (++machine.serial >= kWhole / kAgents) {
        Fail("model", "the launch has more instructions than the model can number");
    }
    return machine.serial * kAgents + agent;
}

void NameInstruction(const char* name) {
    machine.instruction = name;
}

void Note(Action action, Pipe pipe, uint32_t amount) {
    if (machine.launch->programs) {
        machine.current->program.orders.push_back({machine.instruction, amount, action, pipe});
    }
}

void Fail(const char* rule, const std::string& what) {
    std::string where = machine.launch->name;
    if (const Core* core = machine.current) {
        where += (core->Cube() ? ", cube core " : ", vector core ") + std::to_string(core->block) + ", " +
                 machine.instruction;
    }
    throw Fault(std::string(rule) + ": " + what + " (" + where + ")");
}

void WaitUntil(const std::function<bool()>& ready, const std::string& waitsFor) {
    Thread& thread = machine.threads[machine.current->member];
    thread.ready = ready;
    thread.waitsFor = waitsFor;
    swapcontext(&thread.context, &machine.scheduler);
}

void DeclareKernelType(KernelType type) {
    if (type != machine.launch->type) {
        Fail("core", "the kernel was launched as another type than it declares");
    }
}

bool OnCube() {
    return machine.current->Cube();
}

int64_t BlockIndex() {
    return machine.current->block;
}

int64_t BlockCount() {
    return machine.launch->blocks;
}

std::vector<Counts> Run(const Chip& chip, const Launch& launch) {
    const std::lock_guard<std::mutex> lock(machineMutex);
    machine.launch = &launch;
    machine.current = nullptr;
    machine.serial = 0;
    if (machine.fault) {  // it may have left events behind
        std::fill_n(machine.cores, kGroupCores, Core{});
        machine.fault.reset();
    }
    std::vector<Counts> counts;
    try {
        CheckRange("the number of blocks", launch.blocks, 1,
                   launch.type == KernelType::kMixed ? chip.cubeCores : 2 * chip.cubeCores);
        machine.global.emplace(launch);
        for (uint32_t block = 0; block < launch.blocks; ++block) {
            RunGroup(block, counts);
        }
        machine.global->CheckLog();
    } catch (const Fault& fault) {
        machine.fault = fault;
        throw;
    }
    machine.global.reset();
    return counts;
}

}  // namespace npu_sim
