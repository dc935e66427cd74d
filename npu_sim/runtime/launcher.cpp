#include "launcher.h"

#include <cstring>
#include <map>
#include <mutex>
#include <sstream>

#include "device.h"
#include "estimates.h"

namespace npu_sim {
namespace {

struct Records {
    std::mutex mutex;
    std::map<std::string, uint64_t> launches;
    bool detailed = false;
    std::string details;  // a line of JSON for each launch
}& records = *new Records;

void Record(const char* kernel, const std::vector<Counts>& cores) {
    const std::lock_guard<std::mutex> lock(records.mutex);
    ++records.launches[kernel];
    if (!records.detailed) {
        return;
    }
    std::ostringstream line;
    line << "[\"" << kernel << '"';
    for (const Counts& core : cores) {
        line << ", [" << core.cube;
        for (uint64_t count : {core.inputBytes, core.outputBytes, core.workspaceBytes, core.dmas, core.dmaBytes,
                               core.multiplyAdds, core.cubeTiles, core.vectorRepeats}) {
            line << ", " << count;
        }
        line << ']';
    }
    records.details += line.str() + "]\n";
}

}  // namespace

// The combining kernel reads what the attention kernel before it, on the same thread, left in the workspace.
void Annotate(Launch& launch, const NpoAttentionArgs& args) {
    thread_local std::shared_ptr<Scratch> latest;
    if (std::strcmp(launch.name, "npo_attention_combine") != 0 || !latest || latest->begin != args.workspace.address) {
        latest = std::make_shared<Scratch>(args.workspace.address, args.workspace.span);
    }
    launch.scratch = latest;
}

// A slot that repeats holds unspecified values.
void Annotate(Launch& launch, const NpoTokenArgs& args) {
    for (const NpoTokenPass& pass : args.pass) {
        if (pass.paged) {
            launch.unordered.push_back({0, pass.target.address, pass.target.address + pass.target.span});
        }
    }
}

uint32_t Enqueue(void* stream, std::function<Launch()> prepare) {
    if (!KernelsLoad()) {
        return 0;  // as CANN's launch functions do
    }
    return Submit(stream, [stream, prepare] {
        Launch launch = prepare();
        launch.allocated = [stream](uint64_t begin, uint64_t end) { return Allocated(stream, begin, end); };
        if (std::string_view(launch.name).starts_with("npo_probe")) {  // no part of the call that happens to be first
            Run(CurrentChip(), launch);
        } else {
            Record(launch.name, RunAndEstimate(launch));
        }
    });
}

// For site/npu_sim_counts.py. The strings last until the next call.
extern "C" const char* npu_sim_launches() {
    static std::string& text = *new std::string;
    const std::lock_guard<std::mutex> lock(records.mutex);
    text.clear();
    for (const auto& [kernel, count] : records.launches) {
        text += kernel + " " + std::to_string(count) + "\n";
    }
    return text.c_str();
}

extern "C" const char* npu_sim_record(bool on) {
    static std::string& text = *new std::string;
    const std::lock_guard<std::mutex> lock(records.mutex);
    records.detailed = on;
    text = std::move(records.details);
    records.details.clear();
    return text.c_str();
}

}  // namespace npu_sim
