#include "memory.h"

#include <algorithm>
#include <cmath>

namespace npu_sim {

double Channel::Serve(double now, double cycles) {
    if (cycles == 0) {
        return now;
    }
    busy += cycles;
    return free = std::max(free, now) + cycles;
}

// Returns the bytes that were absent. A sector stays until an L2's worth of others has come in since its last use.
uint64_t SharedMemory::Touch(uint64_t address, uint64_t bytes) {
    const uint32_t capacity = rates_.l2Bytes / kSectorBytes;
    uint64_t absent = 0;
    uint32_t* page = nullptr;
    for (uint64_t sector = address / kSectorBytes; sector * kSectorBytes < address + bytes; ++sector) {
        if (!page || sector % kPageSectors == 0) {
            page = lastUse_[sector / kPageSectors].data();
        }
        uint32_t& used = page[sector % kPageSectors];
        if (used == 0 || fills_ - used >= capacity) {
            absent += kSectorBytes;
            ++fills_;
        }
        used = fills_;
    }
    return absent;
}

Demand SharedMemory::Price(Action action, const Transfer& transfer) {
    const Region& region = transfer.region;
    const bool toL1 = action == Action::kToL1;
    const bool reads = toL1 || action == Action::kToUb;
    double far = 0;
    double wasted = 0;
    for (uint64_t row = 0; row < region.count && !transfer.scratch; ++row) {
        const uint64_t address = region.address + row * region.stride;
        const uint64_t absent = Touch(address, region.bytes);
        const double moved = reads ? absent : region.bytes;  // what is written must reach HBM some time
        if (moved > 0) {
            far += moved;
            wasted += std::ceil(moved / rates_.burstBytes) * (toL1 ? rates_.burstToL1 : rates_.burstElsewhere);
            wasted += address % 32 == 0 ? 0 : rates_.misalignedRow;
        }
    }
    const double bytes = region.count * region.bytes;
    const double cold = std::min(far, bytes);
    double own = bytes / (action == Action::kFromUb ? rates_.fromUb : rates_.fromL0c);
    if (reads) {
        own = cold / (toL1 ? rates_.hbmToL1 : rates_.hbmToUb) + (bytes - cold) / (toL1 ? rates_.l2ToL1 : rates_.l2ToUb);
    }
    return {std::max(own, rates_.leastTransfer), bytes * (reads ? 1 : rates_.l2Writes) / rates_.l2,
            (far + wasted) / rates_.hbm};
}

}  // namespace npu_sim
