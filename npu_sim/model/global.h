// Checked access to global memory during one launch.
#pragma once

#include "core.h"

namespace npu_sim {

// Scratch is reused all the time, so it has a history for each block. Accesses to tensors are logged instead, and
// judged to the byte when the kernel has ended.
class GlobalMemory {
public:
    explicit GlobalMemory(const Launch& launch);

    // Puts a DMA on the timeline. Returns whether it is to be carried out.
    bool Schedule(const Instruction& op, Action action, Type type, const Region& region) const;

    // Checks and counts a DMA. Returns whether it is in scratch.
    bool Transfer(const Instruction& op, const Remote& tensor, const Region& region, bool writes);
    void ReadLine(const Instruction& op, const Remote& tensor, uint64_t line);

    // Which of up to 32 bytes of scratch hold a value.
    uint32_t Written(uint64_t address, uint32_t bytes) const;

    // Only scratch may be given bytes that hold no value.
    void Put(bool scratch, uint64_t address, const uint8_t* data, uint32_t bytes, uint32_t written);

    void CheckLog() const;

    static constexpr uint32_t kLineBytes = 64;

private:
    struct Access {
        Region region;
        Stamp stamp;
        Stamp groupStart;
        Clock known;
        bool scalar;
    };

    bool InScratch(uint64_t address) const;
    void TouchScratch(const Instruction& op, const Region& region, bool writes);
    static void CheckOrdered(const Access& write, const Access& other);

    const Launch& launch_;
    std::unique_ptr<History[], void (*)(void*)> histories_;
    std::deque<Access> reads_;
    std::deque<Access> writes_;
};

GlobalMemory& Global();
void CheckBounds(const Remote& tensor, const Region& region);

}  // namespace npu_sim
