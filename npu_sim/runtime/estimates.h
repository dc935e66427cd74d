// Puts launches on the timeline while site/npu_sim_timeline.py asks for that.
#pragma once

#include "../model/launch.h"

namespace npu_sim {

// Runs a launch on the current chip, whether or not an estimate is wanted.
std::vector<Counts> RunAndEstimate(Launch launch);

}  // namespace npu_sim
