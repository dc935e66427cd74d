// Replays what the cores did against clocks, to estimate how long a chip would take. See docs/ascend-timeline.md.
#pragma once

#include <map>
#include <string>

#include "program.h"
#include "rates.h"

namespace npu_sim {

// A pipe's time on one instruction, in microseconds from the launch.
struct Span {
    const char* name;
    std::string track;  // such as "vector 1 MTE2"
    double start;
    double stop;
};

struct Estimate {
    double microseconds = 0;

    // For how long "HBM", "L2" and each pipe, such as "cube FIX", worked. A pipe's figure is that of the core where it
    // worked longest, and leaves out its waits for shared memory.
    std::map<std::string, double> busy;

    std::vector<Span> spans;  // of the first group of cores, if asked for
};

Estimate Replay(const std::vector<Group>& groups, End end, bool withSpans = false);

}  // namespace npu_sim
