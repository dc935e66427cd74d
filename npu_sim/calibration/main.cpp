// Prints the timeline's estimates beside the published times, as a table. timeline/rates.h names the sources.
#include <cstdio>

#include "../model/launch.h"
#include "../timeline/replay.h"
#include "examples.h"

using namespace calibration;
using namespace npu_sim;

namespace {

using Times = std::pair<double, double>;  // kind and harsh

Times Time(KernelType type, uint32_t blocks, const std::function<void()>& kernel) {
    const auto whole = [&] {
        InitSocState();
        kernel();
        PipeBarrier<PIPE_ALL>();
    };
    std::vector<Group> programs;
    const auto workspace = std::make_shared<Scratch>(kWorkspace, kWorkspaceBytes);
    Run({24}, {"calibration", type, blocks, whole, workspace, {}, nullptr, &programs, true});
    return {Replay(programs, kKind).microseconds, Replay(programs, kHarsh).microseconds};
}

void Print(const std::string& name, double published, const Times& ours) {
    std::printf("| %s | %.*f | %.*f to %.*f | %+.0f%% to %+.0f%% |\n", name.c_str(), published < 10, published,
                published < 10, ours.first, published < 10, ours.second, 100 * (ours.first / published - 1),
                100 * (ours.second / published - 1));
}

void PrintCopy(const Copy& copy, double published, const char* how = "") {
    const std::string name = std::string("Copy to ") + (copy.toL1 ? "L1" : "UB") + ", tiles of " +
                             std::to_string(copy.tileRows) + " x " + std::to_string(copy.tileCols) + how;
    const KernelType type = copy.toL1 ? KernelType::kMixed : KernelType::kVectorOnly;
    Print(name, published, Time(type, copy.toL1 ? 24 : 48, [&] { CopyKernel(copy); }));
}

// The times are for 4096 and 8192 keys, on a 910B2. Their difference leaves the launch out.
void PrintFlash(uint32_t cores, double published, double publishedLonger) {
    const Times shorter = Time(KernelType::kMixed, cores, [] { FlashKernel(4096); });
    const Times longer = Time(KernelType::kMixed, cores, [] { FlashKernel(8192); });
    Print("Held out: 512 keys of flash attention, " + std::to_string(cores) + " of 24 cube cores",
          (publishedLonger - published) / 8,
          {(longer.first - shorter.first) / 8, (longer.second - shorter.second) / 8});
}

}  // namespace

int main() {
    std::puts("| Example | Published | Estimate | Error |\n|---|---|---|---|");
    PrintCopy({false, 12288, 1, 64}, 564.84);
    PrintCopy({false, 12288, 64, 64}, 233.54);
    PrintCopy({false, 12288, 64, 1024}, 215.82);
    PrintCopy({false, 12287, 64, 1024}, 275.3, ", odd width");
    PrintCopy({false, 12288, 64, 1024, 1, 4}, 828.06, ", four times");
    PrintCopy({false, 12288, 64, 1024, 4, 4}, 365.74, ", each quarter four times");
    PrintCopy({true, 12288, 64, 64}, 300.7);
    PrintCopy({true, 12288, 64, 256}, 230.24);
    PrintCopy({true, 12287, 64, 256}, 438.76, ", odd width");
    PrintCopy({true, 12288, 64, 1024, 1, 4}, 899.34, ", four times");
    PrintCopy({true, 12288, 64, 1024, 4, 4}, 414.96, ", each quarter four times");
    Print("Matmul", 4121.16, Time(KernelType::kMixed, 24, [] { MatmulKernel(1); }));
    Print("Matmul in two rounds", 4081.64, Time(KernelType::kMixed, 24, [] { MatmulKernel(2); }));
    PrintFlash(1, 38.317, 68.778);
    PrintFlash(16, 59.690, 107.780);
}
