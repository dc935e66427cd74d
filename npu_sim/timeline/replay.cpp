// A core's scalar unit hands instructions to its pipes' queues, and each pipe works through its own in order. Only
// shared memory makes the order of different groups' instructions matter, so a group runs ahead until all its pipes
// are blocked, and then the earliest request to memory is served.
#include "replay.h"

#include <algorithm>
#include <queue>

#include "memory.h"

namespace npu_sim {
namespace {

constexpr const char* kPipeNames[] = {"S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX"};

// The times at which an event or a flag was set, and how many of them have been waited for.
struct Signals {
    std::vector<double> times;
    size_t taken = 0;

    bool Empty() const { return taken == times.size(); }
    double Take() { return times[taken++]; }
};

struct PipeClock {
    double free = 0;  // when it can start another instruction
    double done = 0;  // when the results of all that it started can be used
    double busy = 0;

    struct Entry {
        const Order* order = nullptr;
        double issued = 0;
        double left = 0;
    } queue[kQueueDepth];
    uint64_t entered = 0;
    uint64_t finished = 0;

    uint64_t turns = 0;  // that the DMA at the head of the queue still needs
    Demand turn{};

    Entry& Head() { return queue[finished % kQueueDepth]; }
};

struct CoreClock {
    const Program* program = nullptr;
    size_t next = 0;
    PipeClock pipes[kAllPipes];
    Signals events[EventIndex(kAllPipes, kScalar, 0)];
    Signals flags[16][2];  // a cube core has one for each vector core
};

struct Request {
    double time;
    uint32_t group;
    uint32_t member;
    Pipe pipe;

    auto operator<=>(const Request&) const = default;
};

class Timeline {
public:
    Timeline(const std::vector<Group>& groups, End end, bool withSpans)
        : rates_{end}, memory_(rates_), withSpans_(withSpans) {
        for (const Group& group : groups) {
            std::vector<CoreClock>& cores = groups_.emplace_back(group.size());
            for (size_t member = 0; member < group.size(); ++member) {
                cores[member].program = &group[member];
            }
        }
    }

    Estimate Run() {
        for (group_ = 0; group_ < groups_.size(); ++group_) {
            RunAhead();
        }
        while (!requests_.empty()) {
            const Request request = requests_.top();
            requests_.pop();
            Serve(request);
        }
        estimate_.busy = {{"HBM", memory_.hbm.busy / kCyclesPerMicrosecond},
                          {"L2", memory_.l2.busy / kCyclesPerMicrosecond}};
        for (const std::vector<CoreClock>& cores : groups_) {
            std::for_each(cores.begin(), cores.end(), [this](const CoreClock& core) { Summarize(core); });
        }
        return std::move(estimate_);
    }

private:
    CoreClock& Core() { return groups_[group_][member_]; }

    void RunAhead() {
        for (bool moved = true; moved;) {
            moved = false;
            for (member_ = 0; member_ < groups_[group_].size(); ++member_) {
                CoreClock& core = Core();
                for (; core.next < core.program->orders.size() && Issue(core.program->orders[core.next]); ++core.next) {
                    moved = true;
                }
                for (PipeClock& pipe : core.pipes) {
                    for (; pipe.finished < pipe.entered && pipe.turns == 0 && Execute(pipe); ++pipe.finished) {
                        moved = true;
                    }
                }
            }
        }
    }

    // The scalar unit's part. Returns false if it is blocked.
    bool Issue(const Order& order) {
        PipeClock& scalar = Core().pipes[kScalar];
        double start = scalar.free;
        if (order.pipe == kScalar || order.pipe == kAllPipes) {
            if (!Await(order, start)) {
                return false;
            }
        } else {
            PipeClock& pipe = Core().pipes[order.pipe];
            const unsigned depth = order.pipe == kMte1 ? kQueueDepth : rates_.otherQueues;
            if (pipe.entered - pipe.finished == depth) {
                return false;
            }
            start = std::max(start, pipe.queue[(pipe.entered + kQueueDepth - depth) % kQueueDepth].left);
            PipeClock::Entry& entry = pipe.queue[pipe.entered++ % kQueueDepth];
            entry = {&order, start + IssueCycles(order), 0};
        }
        Work(kScalar, order.name, start, IssueCycles(order), 0);
        return true;
    }

    double IssueCycles(const Order& order) const {
        if (order.action == Action::kReadIndex) {
            return rates_.readIndex + order.amount * rates_.memoryLatency;
        }
        return order.action < Action::kReadIndex ? rates_.issueSync : rates_.issue;
    }

    // Moves `now` past what the scalar unit itself waits for.
    bool Await(const Order& order, double& now) {
        CoreClock& core = Core();
        if (order.action == Action::kBarrier) {
            for (const PipeClock& pipe : core.pipes) {
                if (pipe.finished < pipe.entered) {
                    return false;
                }
                now = std::max(now, pipe.done);
            }
        } else if (order.action == Action::kWaitFlag) {
            Signals* senders = core.flags[order.amount];
            if (senders[0].Empty() || (core.program->cube && senders[1].Empty())) {
                return false;
            }
            now = std::max({now, senders[0].Take(), core.program->cube ? senders[1].Take() : 0});
        } else if (order.action == Action::kWaitEvent) {
            if (core.events[order.amount].Empty()) {
                return false;
            }
            now = std::max(now, core.events[order.amount].Take());
        } else if (order.action == Action::kSetEvent) {
            core.events[order.amount].times.push_back(now);
        }
        return true;
    }

    // The instruction at the head of a pipe's queue. Returns false if it waits, for an event or for memory.
    bool Execute(PipeClock& pipe) {
        const Order& order = *pipe.Head().order;
        double now = std::max(pipe.free, pipe.Head().issued);
        if (order.action == Action::kWaitEvent && !Await(order, now)) {
            return false;
        }
        pipe.Head().left = pipe.free = now;
        if (order.action >= Action::kToL1) {
            requests_.push({now, group_, member_, order.pipe});
            pipe.turns = kUnpriced;
            return false;
        }
        const double drained = std::max(now, pipe.done);
        if (order.action == Action::kSetEvent) {
            Core().events[order.amount].times.push_back(drained);
        } else if (order.action == Action::kSetFlag) {
            SetFlag(order.amount, drained + rates_.flagLatency);
        } else if (order.action == Action::kBarrier) {
            Work(order.pipe, order.name, now, drained - now, 0);
        } else if (order.action != Action::kWaitEvent) {
            Work(order.pipe, order.name, now, Cycles(order), order.pipe == kVector ? rates_.vectorLatency : 0);
        }
        return true;
    }

    void SetFlag(uint32_t id, double time) {
        for (CoreClock& other : groups_[group_]) {
            if (other.program->cube != Core().program->cube) {
                other.flags[id][member_ / 2].times.push_back(time);
            }
        }
    }

    double Cycles(const Order& order) const {
        switch (order.action) {
            case Action::kMultiply:
                return rates_.multiplyStart + order.amount;
            case Action::kToL0a:
                return rates_.loadStart + order.amount / rates_.toL0a;
            case Action::kToL0b:
                return rates_.loadStart + order.amount / rates_.toL0b;
            case Action::kSlowRepeats:
                return order.amount * rates_.slowRepeat;
            case Action::kReductions:
                return order.amount * rates_.reduction;
            case Action::kGather:
                return order.amount * rates_.gathered;
            default:
                return order.amount;
        }
    }

    // One turn of a DMA. It is priced at its first, because what L2 holds depends on the time.
    void Serve(Request request) {
        group_ = request.group;
        member_ = request.member;
        PipeClock& pipe = Core().pipes[request.pipe];
        const Order& order = *pipe.Head().order;
        if (pipe.turns == kUnpriced) {
            const Transfer& transfer = Core().program->transfers[order.amount];
            const Demand all = memory_.Price(order.action, transfer);
            pipe.turns = (transfer.region.count * transfer.region.bytes + kTurnBytes - 1) / kTurnBytes;
            pipe.turn = {all.pipe / pipe.turns, all.l2 / pipe.turns, all.hbm / pipe.turns};
        }
        const double now = request.time;
        request.time = std::max(
            {now + pipe.turn.pipe, memory_.l2.Serve(now, pipe.turn.l2), memory_.hbm.Serve(now, pipe.turn.hbm)});
        pipe.busy += pipe.turn.pipe;
        if (--pipe.turns > 0) {
            requests_.push(request);
            return;
        }
        Show(request.pipe, order.name, pipe.free, request.time);
        pipe.free = request.time;
        pipe.done = request.time + rates_.memoryLatency;
        ++pipe.finished;
        RunAhead();
    }

    void Work(Pipe which, const char* name, double start, double cycles, double latency) {
        PipeClock& pipe = Core().pipes[which];
        pipe.free = start + cycles;
        pipe.done = std::max(pipe.done, pipe.free + latency);
        pipe.busy += cycles;
        Show(which, name, start, pipe.free);
    }

    void Show(Pipe pipe, const char* name, double start, double stop) {
        if (withSpans_ && group_ == 0 && stop > start) {
            const std::string core = Core().program->cube ? "cube " : "vector " + std::to_string(member_ / 2) + " ";
            estimate_.spans.push_back(
                {name, core + kPipeNames[pipe], start / kCyclesPerMicrosecond, stop / kCyclesPerMicrosecond});
        }
    }

    void Summarize(const CoreClock& core) {
        if (core.next < core.program->orders.size()) {
            throw Fault("deadlock: once its queues are full, a core never ends");
        }
        for (uint32_t index = 0; index < kAllPipes; ++index) {
            const PipeClock& pipe = core.pipes[index];
            estimate_.microseconds = std::max(estimate_.microseconds, pipe.done / kCyclesPerMicrosecond);
            if (pipe.busy > 0) {
                double& most =
                    estimate_.busy[std::string(core.program->cube ? "cube " : "vector ") + kPipeNames[index]];
                most = std::max(most, pipe.busy / kCyclesPerMicrosecond);
            }
        }
    }

    static constexpr uint64_t kUnpriced = ~uint64_t{0};

    const Rates rates_;
    SharedMemory memory_;
    const bool withSpans_;
    std::vector<std::vector<CoreClock>> groups_;
    std::priority_queue<Request, std::vector<Request>, std::greater<>> requests_;
    uint32_t group_ = 0;  // whose turn it is
    uint32_t member_ = 0;
    Estimate estimate_;
};

}  // namespace

Estimate Replay(const std::vector<Group>& groups, End end, bool withSpans) {
    return Timeline(groups, end, withSpans).Run();
}

}  // namespace npu_sim
