// L2 and HBM, which all cores share. L2 starts cold, except that it always holds the workspace.
#pragma once

#include <array>
#include <unordered_map>

#include "program.h"
#include "rates.h"

namespace npu_sim {

// What a DMA asks of its own pipe, and of the two memories, in cycles.
struct Demand {
    double pipe;
    double l2;
    double hbm;
};

// Serves requests in the order of their arrival.
struct Channel {
    double free = 0;
    double busy = 0;

    double Serve(double now, double cycles);
};

class SharedMemory {
public:
    explicit SharedMemory(const Rates& rates) : rates_(rates) {}

    // Also brings the transfer's bytes into L2.
    Demand Price(Action action, const Transfer& transfer);

    Channel l2;
    Channel hbm;

private:
    static constexpr uint64_t kPageSectors = 4096;

    uint64_t Touch(uint64_t address, uint64_t bytes);

    const Rates& rates_;
    std::unordered_map<uint64_t, std::array<uint32_t, kPageSectors>> lastUse_;  // `fills_` then; 0 for never
    uint32_t fills_ = 1;
};

}  // namespace npu_sim
