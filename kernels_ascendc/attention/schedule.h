// Which core attends to what, worked out on the device from the lengths.
//
// Stream-K: query tiles are laid end to end, each as long as its keys cost, and every cube core takes an equal stretch.
// A boundary inside a tile cuts its keys into pieces (split-KV), which are combined afterwards. Sequences with few
// queries are bound by memory and the others by arithmetic, so each kind is shared out in a phase of its own, and their
// relative cost does not affect the balance. A cube core and its vector cores each walk the same schedule.
#pragma once

#include "keys.h"

namespace npo {

// `Source` says which keys a tile takes, as VisibleKeys does.
template <typename Source>
class Schedule {
public:
    __aicore__ inline Schedule(const NpoAttentionArgs& args, uint32_t core, Source& source)
        : args_(args),
          source_(source),
          lengths_(args.lengths),
          queryStarts_(args.queryStarts),
          keyStarts_(args.keyStarts),
          core_(core),
          headTiles_(DivUp(args.group, args.tiling.tileHeads)),
          loneLanes_(args.kvHeads / args.tiling.loneKvHeads * headTiles_) {
        while ((1u << unitShift_) < args.tiling.loadKeys) {
            ++unitShift_;
        }
        const int32_t between = args.batch / kBookmarks + 1;
        for (int32_t due = between - 1; NextSequence();) {
            const uint32_t phase = PhaseOfSequence();
            cost_[phase] += LaneCost() * lanes_;
            heaviest_[phase] = Most(heaviest_[phase], Weight(Least(queries_.count, args.tiling.tileTokens)));
            if (seq_ >= due && seq_ < args.batch) {
                bookmarks_[bookmarkCount_++] = {seq_, queries_, {cost_[0], cost_[1]}};
                due += between;
            }
        }
    }

    __aicore__ inline bool Next(Step& step) {
        step_.first = left_.count == 0;
        if (step_.first && !NextPiece()) {
            return false;
        }
        step_.lastBuffer = step_.buffer;
        step_.buffer = step_.buffer + 1 == args_.tiling.buffers ? 0 : step_.buffer + 1;
        step_.keys = source_.Take(step_, left_);
        step_.last = left_.count == 0;
        step = step_;
        return true;
    }

private:
    static constexpr uint32_t kFewRows = 32;
    static constexpr int32_t kBookmarks = 16;

    // The walk as it stood after a sequence, so that a core need not go through the batch again to find its stretch.
    struct Bookmark {
        int32_t seq;
        Range queries;
        int64_t cost[kPhases];
    };

    // The cost of a unit of `loadKeys` keys, on one KV head. By the chip's nominal rates, loading them costs about what
    // multiplying them with 64 rows does.
    __aicore__ inline int64_t Weight(uint32_t tokens) const {
        return 4 + DivUp(tokens * args_.tiling.tileHeads, kCubeSide);
    }

    // Of starting and finishing a tile. An estimate: no NPU has been timed.
    __aicore__ inline int64_t Overhead(int64_t weight) const { return weight / 2; }

    __aicore__ inline int64_t Units(const Range& keys) const {
        return Most((keys.count + args_.tiling.loadKeys - 1) >> unitShift_, 1u);
    }

    // Goes to the last bookmark before this core's stretch.
    __aicore__ inline void Rewind() {
        uint32_t index = bookmarkCount_ - 1;
        while (bookmarks_[index].cost[step_.phase] > begin_) {
            --index;
        }
        seq_ = bookmarks_[index].seq;
        queries_ = bookmarks_[index].queries;
        cursor_ = begin_ < end_ ? bookmarks_[index].cost[step_.phase] : end_;
    }

    // Skips sequences without queries. Rows that belong to none come last, as a sequence without keys.
    __aicore__ inline bool NextSequence() {
        while (seq_ < args_.batch) {
            const uint32_t taken = queries_.first + queries_.count;
            if (++seq_ == args_.batch) {
                queries_ = {taken, args_.tokens - taken};
                length_ = 0;
            } else {
                queries_ = Given(args_.queryStarts) ? queryStarts_.Between(seq_, taken, args_.tokens) : Range{taken, 1};
                const int64_t length =
                    Given(args_.keyStarts) ? keyStarts_.Between(seq_, 0, args_.pageSize).count : lengths_.At(seq_);
                length_ = Within<int64_t>(length, 0, args_.capacity);
            }
            if (queries_.count > 0) {
                kvHeads_ = queries_.count == 1 ? args_.tiling.loneKvHeads : 1;
                lanes_ = queries_.count == 1 ? loneLanes_ : args_.kvHeads * headTiles_;
                return true;
            }
        }
        return false;
    }

    __aicore__ inline uint32_t PhaseOfSequence() const {
        const bool few = queries_.count == 1 || static_cast<uint64_t>(queries_.count) * args_.group <= kFewRows;
        return few ? 0 : args_.tiling.phases - 1;
    }

    __aicore__ inline uint32_t TokensFrom(uint32_t token) const {
        return Least(args_.tiling.tileTokens, queries_.count - token);
    }

    __aicore__ inline int32_t Position(uint32_t token) const {
        return static_cast<int32_t>(length_) - static_cast<int32_t>(queries_.count - token);
    }

    __aicore__ inline Range KeysOfTile(uint32_t token) const {
        return source_.Of({{queries_.first + token, TokensFrom(token)}, Position(token), length_});
    }

    // A lane is all the sequence's tiles on one run of heads. Its lanes cost the same.
    __aicore__ inline int64_t LaneCost() const {
        int64_t cost = 0;
        for (uint32_t token = 0; token < queries_.count; token += args_.tiling.tileTokens) {
            const int64_t weight = Weight(TokensFrom(token)) * kvHeads_;
            cost += Overhead(weight) + Units(KeysOfTile(token)) * weight;
        }
        return cost;
    }

    // Neighbouring cores take the phases in opposite orders, so that memory and cubes are busy at the same time.
    __aicore__ inline void BeginPhase() {
        const uint32_t phase = step_.phase = (phasesBegun_++ + core_) % kPhases;
        share_ = Most(DivUp<int64_t>(cost_[phase], args_.tiling.cores), kLeastUnits * heaviest_[phase]);
        begin_ = Least(share_ * core_, cost_[phase]);
        end_ = Least(begin_ + share_, cost_[phase]);
        lane_ = lanes_;
        Rewind();
    }

    // Goes to the next lane of this phase that reaches into this core's stretch.
    __aicore__ inline bool SeekLane() {
        while (NextSequence()) {
            if (PhaseOfSequence() != step_.phase) {
                continue;
            }
            lane_ = 0;
            token_ = 0;
            if (cursor_ >= begin_) {
                return true;
            }
            const int64_t cost = LaneCost();
            if (cursor_ + cost * lanes_ > begin_) {
                lane_ = (begin_ - cursor_) / cost;
                cursor_ += cost * lane_;
                return true;
            }
            cursor_ += cost * lanes_;
        }
        return false;
    }

    __aicore__ inline bool NextPiece() {
        while (true) {
            if (cursor_ >= end_ || (lane_ == lanes_ && !SeekLane())) {
                if (phasesBegun_ == kPhases) {
                    return false;
                }
                BeginPhase();
                continue;
            }
            const bool found = ClaimTile();
            token_ += args_.tiling.tileTokens;
            if (token_ >= queries_.count) {
                token_ = 0;
                ++lane_;
            }
            if (found) {
                return true;
            }
        }
    }

    // A unit belongs to the core in whose stretch it starts. A tile that may not be cut goes where its middle is.
    __aicore__ inline bool ClaimTile() {
        const Range keys = KeysOfTile(token_);
        const int64_t units = Units(keys);
        const int64_t weight = Weight(TokensFrom(token_)) * kvHeads_;
        int64_t low = cursor_ + Overhead(weight);
        int64_t high = low + (units - 1) * weight;
        cursor_ = high + weight;
        if (!args_.tiling.splitKv) {
            low = high = low + (units - 1) / 2 * weight;
        }
        if (high < begin_ || low >= end_) {
            return false;
        }
        left_ = keys;
        step_.cores = {core_, 1};
        if (low < begin_ || high >= end_) {
            const uint32_t skipped = low < begin_ ? DivUp(begin_ - low, weight) << unitShift_ : 0;
            const uint32_t stop = high >= end_ ? DivUp(end_ - low, weight) << unitShift_ : keys.count;
            left_ = {keys.first + skipped, stop - skipped};
            step_.cores.first = low / share_;
            step_.cores.count = high / share_ - step_.cores.first + 1;
        }
        const uint32_t head = lane_ % headTiles_ * args_.tiling.tileHeads;
        const uint32_t heads = kvHeads_ * Least(args_.tiling.tileHeads, args_.group - head);
        step_.kvHeads = {lane_ / headTiles_ * kvHeads_, kvHeads_};
        step_.tile = {{queries_.first + token_, TokensFrom(token_)}, {step_.kvHeads.first * args_.group + head, heads}};
        step_.seq = seq_;
        step_.position = Position(token_);
        step_.length = length_;
        step_.queries = queries_.count;
        return true;
    }

    const NpoAttentionArgs& args_;
    Source& source_;
    Indices lengths_;
    Indices queryStarts_;
    Indices keyStarts_;
    uint32_t core_;
    uint32_t headTiles_;
    uint32_t loneLanes_;
    uint32_t unitShift_ = 0;
    int64_t cost_[kPhases] = {0, 0};
    int64_t heaviest_[kPhases] = {0, 0};
    Bookmark bookmarks_[1 + kBookmarks] = {{-1, {0, 0}, {0, 0}}};
    uint32_t bookmarkCount_ = 1;

    uint32_t phasesBegun_ = 0;
    int64_t share_ = 0;
    int64_t begin_ = 0;  // this core's stretch
    int64_t end_ = 0;
    int64_t cursor_ = 0;  // where the next tile starts

    int32_t seq_ = -1;
    Range queries_{};
    uint32_t length_ = 0;
    uint32_t kvHeads_ = 0;  // of each of its tiles
    uint32_t lanes_ = 0;
    uint32_t lane_ = 0;
    uint32_t token_ = 0;

    Step step_{};
    Range left_{};  // keys of the current piece that no step has had yet
};

// Gives each step to `stages` twice. A step finishes only when its ring of buffers is full of later ones that have
// begun, so that the cube and the vector cores always have work that does not wait for the other.
template <typename Source, typename Stages>
__aicore__ inline void RunPipeline(const NpoAttentionArgs& args, uint32_t core, Source& source, Stages& stages) {
    Schedule<Source> schedule(args, core, source);
    Step steps[kMaxBuffers];
    uint32_t begun = 0;
    uint32_t finished = 0;
    do {
        Step& step = steps[begun % kMaxBuffers];
        const bool more = schedule.Next(step);
        if (more) {
            stages.Begin(step);
            ++begun;
        }
        if (begun - finished >= (more ? args.tiling.buffers : 1)) {
            stages.Finish(steps[finished++ % kMaxBuffers]);
        }
    } while (finished < begun);
}

}  // namespace npo
