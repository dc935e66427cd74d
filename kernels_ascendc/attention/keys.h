// Query tiles, and the keys that each takes, a step at a time.
#pragma once

#include "../common/base.h"

namespace npo {

struct Interval {
    uint32_t lo, hi;
};

// Dense attention's one rule: the query in row `token`, at `position`, sees lo <= j < hi of `keys`, with j counted from
// their first. Without key ranges, neither bound falls from one query to the next.
__aicore__ inline Interval Visible(const NpoAttentionArgs& args, uint32_t token, int64_t position, const Range& keys) {
    const int64_t i = position - keys.first;
    const uint32_t lo = args.window > 0 ? Within<int64_t>(i - args.window + 1, 0, keys.count) : 0;
    const int32_t ahead = args.causal ? 1 : args.window;
    const uint32_t hi = ahead > 0 ? Within<int64_t>(i + ahead, 0, keys.count) : keys.count;
    if (!Given(args.keyRanges)) {
        return {lo, hi};
    }
    const Indices ranges(args.keyRanges);
    const int64_t first = keys.first;
    const uint32_t start = Within<int64_t>(ranges.At(token, 0), first + lo, first + hi) - first;
    return {start, static_cast<uint32_t>(Within<int64_t>(ranges.At(token, 1), first + start, first + hi) - first)};
}

// A query tile. Row r is token r / heads.count, head r % heads.count.
struct Tile {
    Range tokens;  // rows of the query tensor
    Range heads;

    __aicore__ inline uint32_t RowCount() const { return tokens.count * heads.count; }

    // Consecutive rows, for one of `parts` cores.
    __aicore__ inline Tile Part(uint32_t index, uint32_t parts) const {
        Tile part = *this;
        Range& axis = tokens.count > 1 ? part.tokens : part.heads;
        const Range share = EvenPart(axis.count, index, parts);
        axis = {axis.first + share.first, share.count};
        return part;
    }

    __aicore__ inline uint32_t FirstRowOf(const Tile& part) const {
        return (part.tokens.first - tokens.first) * heads.count + part.heads.first - heads.first;
    }
};

// A query tile and one key tile.
struct Step {
    Tile tile;
    int32_t seq;
    Range kvHeads;
    int32_t position;     // of the tile's first token in its sequence
    uint32_t length;      // of its context
    uint32_t queries;     // of the whole sequence
    Range keys;           // empty for a tile that sees none
    uint32_t buffer;      // which of a ring the step uses, in the workspace and in UB
    uint32_t lastBuffer;  // the step before's
    bool first;           // of this core's piece of the tile
    bool last;
    Range cores;  // all that have a piece of the tile
    uint32_t phase;

    // Of the first token of a part of the tile.
    __aicore__ inline int64_t PositionOf(const Tile& part) const {
        return position + static_cast<int32_t>(part.tokens.first - tile.tokens.first);
    }
};

// The last tokens of a sequence of `length` keys, or some of those.
struct Queries {
    Range tokens;
    int32_t position;  // of the first
    uint32_t length;
};

// A tile takes, in order, the keys that any of its queries sees.
class VisibleKeys {
public:
    __aicore__ inline explicit VisibleKeys(const NpoAttentionArgs& args) : args_(args) {}

    // Only key ranges need a look at the queries between the first and the last.
    __aicore__ inline Range Of(const Queries& queries) const {
        const int32_t last = queries.tokens.count - 1;
        if (!Given(args_.keyRanges)) {
            const uint32_t lo = Seen(queries, 0).lo;
            return {lo, Seen(queries, last).hi - lo};
        }
        Interval span{queries.length, 0};
        for (int32_t i = 0; i <= last; ++i) {
            const Interval seen = Seen(queries, i);
            span = seen.lo < seen.hi ? Interval{Least(span.lo, seen.lo), Most(span.hi, seen.hi)} : span;
        }
        return span.lo < span.hi ? Range{span.lo, span.hi - span.lo} : Range{0, 0};
    }

    // Removes a step's keys from the front of `left`.
    __aicore__ inline Range Take(const Step&, Range& left) const {
        const Range keys{left.first, Least(left.count, args_.tiling.kvTile)};
        left = {left.first + keys.count, left.count - keys.count};
        return keys;
    }

private:
    __aicore__ inline Interval Seen(const Queries& queries, int32_t index) const {
        return Visible(args_, queries.tokens.first + index, queries.position + index, {0, queries.length});
    }

    const NpoAttentionArgs& args_;
};

}  // namespace npo
