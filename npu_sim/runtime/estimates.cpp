#include "estimates.h"

#include <mutex>
#include <sstream>
#include <utility>

#include "../timeline/replay.h"
#include "device.h"

namespace npu_sim {
namespace {

struct Wanted {
    bool estimates = false;
    bool dry = false;
    bool spans = false;
};

struct Estimates {
    std::mutex mutex;
    Wanted wanted;
    std::string lines;  // of JSON, for each launch and end
}& estimates = *new Estimates;

std::string Line(const char* kernel, End end, const Estimate& estimate) {
    std::ostringstream line;
    line.precision(12);
    line << "[\"" << kernel << "\", " << end << ", " << estimate.microseconds << ", {";
    const char* comma = "";
    for (const auto& [name, busy] : estimate.busy) {
        line << std::exchange(comma, ", ") << '"' << name << "\": " << busy;
    }
    line << '}';
    for (const Span& span : estimate.spans) {
        line << ", [\"" << span.name << "\", \"" << span.track << "\", " << span.start << ", " << span.stop << ']';
    }
    return line.str() + "]\n";
}

}  // namespace

std::vector<Counts> RunAndEstimate(Launch launch) {
    const std::lock_guard<std::mutex> lock(estimates.mutex);
    if (!estimates.wanted.estimates) {
        return Run(CurrentChip(), launch);
    }
    std::vector<Group> programs;
    launch.programs = &programs;
    launch.dry = estimates.wanted.dry;
    const std::vector<Counts> counts = Run(CurrentChip(), launch);
    for (End end : {kKind, kHarsh}) {
        estimates.lines += Line(launch.name, end, Replay(programs, end, estimates.wanted.spans));
    }
    return counts;
}

// Returns the lines since the last call. They last until the next.
extern "C" const char* npu_sim_estimate(bool on, bool dry, bool spans) {
    static std::string& text = *new std::string;
    const std::lock_guard<std::mutex> lock(estimates.mutex);
    estimates.wanted = {on, dry, spans};
    text = std::exchange(estimates.lines, {});
    return text.c_str();
}

}  // namespace npu_sim
