// Cache load. Each core fills an equal share of the output's rows: it gathers page runs into a buffer, and writes the
// buffer with one DMA while the next ones fill.
#include "common/vector.h"

namespace npo {

class CacheLoad {
public:
    __aicore__ inline explicit CacheLoad(const NpoLoadArgs& args)
        : args_(args),
          table_(args.table),
          lengths_(args.lengths),
          starts_(args.starts),
          ub_(TPosition::VECCALC),
          ring_(ub_, 4, kLoadSlotBytes) {}

    __aicore__ inline void Run() {
        uint32_t allRows = 0;
        uint32_t taken = 0;
        for (int32_t seq = 0; seq < args_.batch; ++seq) {
            allRows += NextRows(seq, taken).count;
        }
        const Range own = OwnPart(allRows);
        const uint32_t stop = own.first + own.count;

        uint32_t before = 0;  // tokens of earlier sequences
        taken = 0;
        for (int32_t seq = 0; seq < args_.batch && before < stop; ++seq) {
            const Range rows = NextRows(seq, taken);
            const uint32_t low = Most(own.first, before);
            const uint32_t high = Least(stop, before + rows.count);
            if (low < high) {
                const int64_t token = FirstToken(seq) + (low - before);
                const Range part{rows.first + (low - before), high - low};
                Copy(args_.pass[0], seq, token, part);
                Copy(args_.pass[1], seq, token, part);
            }
            before += rows.count;
        }
        ring_.Close();
    }

private:
    // A sequence's rows of the output. `taken` is where those of the earlier sequences end.
    __aicore__ inline Range NextRows(int32_t seq, uint32_t& taken) const {
        Range rows{taken, 0};
        if (args_.cumsum) {
            rows = lengths_.Between(seq, taken, args_.rows);
        } else {
            rows.count = Within<int64_t>(lengths_.At(seq), 0, Least<int64_t>(args_.capacity, args_.rows - taken));
        }
        taken = rows.first + rows.count;
        return rows;
    }

    __aicore__ inline int64_t FirstToken(int32_t seq) const {
        const int64_t start = Given(args_.starts) ? starts_.At(seq) : 0;
        return start < 0 || start > args_.capacity ? args_.capacity : start;
    }

    __aicore__ inline void Copy(const NpoLoadPass& pass, int32_t seq, int64_t token, const Range& rows) {
        const NpoChunk& most = pass.chunk;
        for (uint32_t done = 0; done < rows.count; done += most.tokens) {
            const uint32_t tokens = Least(most.tokens, rows.count - done);
            for (uint32_t head = 0; head < args_.heads; head += most.heads) {
                const Range heads{head, Least(most.heads, args_.heads - head)};
                for (uint32_t col = 0; col < pass.size; col += most.cols) {
                    const uint32_t cols = Least(most.cols, pass.size - col);
                    const uint32_t slot = ring_.Acquire();
                    const Rows<uint8_t> buffer{ring_.At<uint8_t>(slot), tokens * heads.count, cols,
                                               PitchOf<uint8_t>(cols)};
                    Collect(buffer, pass.cache, seq, token + done, heads, col);
                    Fence<HardEvent::MTE2_MTE3>();
                    MoveTokens<Way::kOut>(buffer, heads.count, Global<uint8_t>(pass.rows),
                                          PlaceOf(pass.rows, rows.first + done, head, col));
                    ring_.Release(slot);
                }
            }
        }
    }

    __aicore__ inline void Collect(const Rows<uint8_t>& buffer, const NpoTensor& cache, int32_t seq, int64_t token,
                                   const Range& heads, uint32_t col) {
        const GlobalTensor<uint8_t> source = Global<uint8_t>(cache);
        const uint32_t tokens = buffer.rows / heads.count;
        int64_t page = token / args_.pageSize;
        uint32_t row = token - page * args_.pageSize;
        for (uint32_t done = 0; done < tokens; ++page, row = 0) {
            const uint32_t run = Least(tokens - done, args_.pageSize - row);
            const Rows<uint8_t> part = buffer.Slice(done * heads.count, run * heads.count);
            const int64_t block = token + done < args_.capacity ? table_.At(seq, page) : -1;
            if (block >= 0 && block < args_.blocks) {
                MoveTokens<Way::kIn>(part, heads.count, source, PlaceInPage(cache, block, row, heads.first, col));
            } else {
                Clear(part);
            }
            done += run;
        }
    }

    // For tokens that the table or the cache lacks.
    __aicore__ inline void Clear(const Rows<uint8_t>& part) {
        Fence<HardEvent::MTE2_V>();
        Fill(Vector(part.data.ReinterpretCast<int32_t>(), part.rows * part.pitch / 4), 0);
        Fence<HardEvent::V_MTE3>();
    }

    const NpoLoadArgs& args_;
    Indices table_;
    Indices lengths_;
    Indices starts_;
    Arena ub_;
    Ring<HardEvent::MTE3_MTE2> ring_;
};

}  // namespace npo

extern "C" __global__ __aicore__ void npo_cache_load(NpoLoadArgs args) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    AscendC::InitSocState();
    npo::CacheLoad(args).Run();
    AscendC::PipeBarrier<PIPE_ALL>();
}
