// Running a kernel on the host model.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "../timeline/program.h"

namespace npu_sim {

struct Chip {
    uint32_t cubeCores;  // each has two vector cores
};

// What one core did. These are counts; times come from timeline/.
struct Counts {
    bool cube = false;
    uint64_t inputBytes = 0;  // the scalar unit's too, by cache line
    uint64_t outputBytes = 0;
    uint64_t workspaceBytes = 0;  // both ways
    uint64_t dmas = 0;            // instructions that read or write global memory
    uint64_t dmaBytes = 0;
    uint64_t multiplyAdds = 0;  // m n k
    uint64_t cubeTiles = 0;     // the same in whole 16 x 16 x 16 tiles
    uint64_t vectorRepeats = 0;
};

// Global memory that starts out unwritten. It keeps what has been written from one kernel to the next.
class Scratch {
public:
    Scratch(uint64_t address, uint64_t bytes);

    const uint64_t begin;
    const uint64_t end;
    const std::unique_ptr<uint32_t[], void (*)(void*)> written;  // a bit for each byte
};

struct Launch {
    const char* name;
    KernelType type;
    uint32_t blocks;
    std::function<void()> kernel;
    std::shared_ptr<Scratch> scratch;
    std::vector<Remote> unordered;                      // where writes may collide by contract
    std::function<bool(uint64_t, uint64_t)> allocated;  // whether the device owns [begin, end)
    std::vector<Group>* programs = nullptr;             // if given, gets what each core did, for the timeline

    // Nothing is then computed, and floating-point data is neither moved nor checked. No kernel branches on those, so
    // the programs are the same, and come far sooner.
    bool dry = false;
};

// Throws Fault. Kernels from different threads run one at a time.
std::vector<Counts> Run(const Chip& chip, const Launch& launch);

}  // namespace npu_sim
