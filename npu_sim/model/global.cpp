#include "global.h"

#include <cstdlib>

namespace npu_sim {
namespace {

// calloc, because a kernel touches little of its scratch and untouched pages cost nothing.
template <typename T>
std::unique_ptr<T[], void (*)(void*)> ZerosPerDataBlock(uint64_t bytes) {
    return {static_cast<T*>(std::calloc(bytes / kDataBlock + 2, sizeof(T))), std::free};
}

}  // namespace

Scratch::Scratch(uint64_t address, uint64_t bytes)
    : begin(address), end(address + bytes), written(ZerosPerDataBlock<uint32_t>(bytes)) {}

GlobalMemory::GlobalMemory(const Launch& launch)
    : launch_(launch),
      histories_(ZerosPerDataBlock<History>(launch.scratch ? launch.scratch->end - launch.scratch->begin : 0)) {}

void CheckBounds(const Remote& tensor, const Region& region) {
    if (region.address < tensor.begin || region.address > tensor.end || region.End() > tensor.end) {
        Fail("bounds", "bytes " + std::to_string(static_cast<int64_t>(region.address - tensor.begin)) + " to " +
                           std::to_string(static_cast<int64_t>(region.End() - tensor.begin)) +
                           " are not all in a GlobalTensor of " + std::to_string(tensor.end - tensor.begin));
    }
}

void CheckAllocated(const Remote& tensor) {
    NameInstruction("SetGlobalBuffer");
    const Launch& launch = CurrentLaunch();
    const Scratch* scratch = launch.scratch.get();
    if (scratch && tensor.begin >= scratch->begin && tensor.begin < scratch->end && tensor.end > scratch->end) {
        Fail("bounds", "a GlobalTensor goes past the end of the workspace");
    }
    if (tensor.begin != tensor.end && launch.allocated && !launch.allocated(tensor.begin, tensor.end)) {
        Fail("bounds", "a GlobalTensor is not within memory that this device has allocated");
    }
}

bool GlobalMemory::InScratch(uint64_t address) const {
    return launch_.scratch && address >= launch_.scratch->begin && address < launch_.scratch->end;
}

bool GlobalMemory::Schedule(const Instruction& op, Action action, Type type, const Region& region) const {
    std::vector<npu_sim::Transfer>& transfers = op.core.program.transfers;
    if (launch_.programs) {
        transfers.push_back({region, InScratch(region.address)});
    }
    return op.Schedule(action, transfers.size() - 1, type);
}

bool GlobalMemory::Transfer(const Instruction& op, const Remote& tensor, const Region& region, bool writes) {
    CheckBounds(tensor, region);
    Counts& counts = op.core.counts;
    const uint64_t bytes = region.count * region.bytes;
    ++counts.dmas;
    counts.dmaBytes += bytes;
    if (InScratch(region.address)) {
        counts.workspaceBytes += bytes;
        TouchScratch(op, region, writes);
        return true;
    }
    (writes ? counts.outputBytes : counts.inputBytes) += bytes;
    (writes ? writes_ : reads_).push_back({region, op.stamp, GroupStart(), op.known, false});
    return false;
}

void GlobalMemory::ReadLine(const Instruction& op, const Remote& tensor, uint64_t line) {
    const uint64_t begin = std::max(line * kLineBytes, tensor.begin);
    const uint64_t end = std::min((line + 1) * kLineBytes, tensor.end);
    if (InScratch(begin)) {
        Fail("hazard", "the scalar cache is not coherent, so it must not read the workspace");
    }
    op.core.counts.inputBytes += kLineBytes;
    reads_.push_back({{begin, end - begin, 0, 1}, op.stamp, GroupStart(), op.known, true});
}

void GlobalMemory::TouchScratch(const Instruction& op, const Region& region, bool writes) {
    const Stamp groupStart = GroupStart();
    const auto foreign = [&](Stamp stamp) { return stamp != 0 && stamp < groupStart; };
    for (uint64_t run = 0; run < region.count; ++run) {
        const uint64_t offset = region.address + run * region.stride - launch_.scratch->begin;
        for (uint64_t block = offset / kDataBlock; block * kDataBlock < offset + region.bytes; ++block) {
            History& history = histories_[block];
            if (foreign(history.write) || (writes && std::any_of(history.reads, history.reads + 3, foreign))) {
                Fail("hazard", "cores that no flag joins share a part of the workspace");
            }
            if (!writes) {
                op.After(history.write, "reads", "wrote");
                Stamp& read = history.reads[op.core.member];
                read = foreign(read) ? read : op.stamp;
            } else if (history.write != op.stamp) {
                op.Overwrite(history);
            }
        }
    }
}

uint32_t GlobalMemory::Written(uint64_t address, uint32_t bytes) const {
    const uint64_t offset = address - launch_.scratch->begin;
    const uint32_t* bits = &launch_.scratch->written[offset / kDataBlock];
    return (uint64_t{bits[1]} << 32 | bits[0]) >> offset % kDataBlock & LowBits(bytes);
}

void GlobalMemory::Put(bool scratch, uint64_t address, const uint8_t* data, uint32_t bytes, uint32_t written) {
    written &= LowBits(bytes);
    if (scratch) {
        const uint64_t offset = address - launch_.scratch->begin;
        uint32_t* bits = &launch_.scratch->written[offset / kDataBlock];
        uint64_t both = uint64_t{bits[1]} << 32 | bits[0];
        both = (both & ~(uint64_t{LowBits(bytes)} << offset % kDataBlock)) | uint64_t{written} << offset % kDataBlock;
        bits[0] = both;
        bits[1] = both >> 32;
    } else if (written != LowBits(bytes)) {
        Fail("unwritten", "memory that nothing wrote reaches a tensor");
    }
    std::memcpy(reinterpret_cast<void*>(address), data, bytes);
}

void GlobalMemory::CheckOrdered(const Access& write, const Access& other) {
    if (other.scalar) {
        Fail("hazard", "the scalar cache is not coherent, and it reads what this kernel writes");
    }
    const Access& earlier = write.stamp < other.stamp ? write : other;
    const Access& later = write.stamp < other.stamp ? other : write;
    const bool oneCore = write.groupStart == other.groupStart && write.stamp % kAgents / 8 == other.stamp % kAgents / 8;
    if (write.groupStart != other.groupStart || earlier.stamp > later.known[earlier.stamp % kAgents]) {
        Fail("hazard", PipeName(earlier.stamp % 8) + " and " + PipeName(later.stamp % 8) +
                           (oneCore ? "" : " of another core") +
                           " use the same bytes of a tensor, one writes them, and nothing orders the two");
    }
}

void GlobalMemory::CheckLog() const {
    struct Run {
        uint64_t begin;
        uint64_t end;
        uint64_t reach;  // the greatest end so far
        const Access* access;
    };
    std::vector<Run> runs;
    for (const Access& write : writes_) {
        for (uint64_t i = 0; i < write.region.count; ++i) {
            const uint64_t begin = write.region.address + i * write.region.stride;
            runs.push_back({begin, begin + write.region.bytes, 0, &write});
        }
    }
    std::sort(runs.begin(), runs.end(), [](const Run& a, const Run& b) { return a.begin < b.begin; });

    // Against the runs before `stop`.
    const auto judge = [&](size_t stop, uint64_t begin, const Access& access) {
        for (size_t i = stop; i > 0 && runs[i - 1].reach > begin; --i) {
            if (runs[i - 1].end > begin) {
                CheckOrdered(*runs[i - 1].access, access);
            }
        }
    };
    const auto before = [&](uint64_t end) -> size_t {
        return std::partition_point(runs.begin(), runs.end(), [&](const Run& x) { return x.begin < end; }) -
               runs.begin();
    };
    for (size_t i = 0; i < runs.size(); ++i) {
        Run& run = runs[i];
        run.reach = std::max(run.end, i == 0 ? 0 : runs[i - 1].reach);
        const auto holds = [&](const Remote& x) { return run.begin >= x.begin && run.end <= x.end; };
        if (std::none_of(launch_.unordered.begin(), launch_.unordered.end(), holds)) {
            judge(i, run.begin, *run.access);
        }
    }
    for (const Access& read : reads_) {
        const size_t stop = before(read.region.End());
        if (stop == 0 || runs[stop - 1].reach <= read.region.address) {
            continue;
        }
        for (uint64_t i = 0; i < read.region.count; ++i) {
            const uint64_t begin = read.region.address + i * read.region.stride;
            judge(before(begin + read.region.bytes), begin, read);
        }
    }
}

}  // namespace npu_sim
