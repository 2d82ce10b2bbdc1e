#include "mixers.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <vector>

#include "../threads.h"
#include "indexer.h"

namespace tt {
namespace {

// Fewer elements of keys than this are not worth handing to another thread.
constexpr int64_t kStepElements = 1 << 13;

using Memory = std::unique_ptr<uint8_t, decltype(&std::free)>;

Memory allocate(int64_t nbytes) { return {nbytes ? static_cast<uint8_t*>(std::malloc(size_t(nbytes))) : nullptr, std::free}; }

// Shares `work(index, spare)`, with so many bytes for each thread. Gives a status.
template <class Work>
int32_t share_with_spare(int64_t count, int64_t step, int64_t spare_bytes, Work work) {
    std::atomic<int32_t> status{TT_OK};
    share(count, step, [&](int64_t i, int64_t end) {
        const Memory spare = allocate(spare_bytes);
        if (spare_bytes && !spare) return status.store(TT_NO_MEMORY);
        for (; i < end; ++i) work(i, spare.get());
    });
    return status;
}

// A segment's queries, as `parts` runs of `each` for every key head.
struct Queries {
    const Segment* segment;
    int64_t count, parts, each, end_job;
};

int32_t attend(const KernelSet& kernels, const Frame& frame, const tt_op& op, const std::vector<const Segment*>& segments) {
    int64_t heads = 0, jobs = 0, elements = 0, spare_bytes = 0;
    for (const Segment* segment : segments) heads += segment->batch * op.count;
    std::vector<Queries> all;
    for (const Segment* segment : segments) {
        const int64_t count = segment->tokens * (op.in.groups / op.count), own_heads = segment->batch * op.count;
        // A head's queries are kept together, as they share its reads, until threads would idle.
        const int64_t each = divide_up(count, most(divide_up(count, most_queries(op.in.cols)), team_size() / heads));
        const int64_t parts = divide_up(count, each);
        all.push_back({segment, count, parts, each, jobs += own_heads * parts});
        elements = most(elements, least(each * segment->cache.length, kStepElements) * op.in.cols);
        if (!segment->parents) continue;
        spare_bytes = most(spare_bytes, kTileKeys / kPanel * kv_layout(segment->cache, segment->dtype, op).panel_bytes);
    }
    return share_with_spare(jobs, divide_up(kStepElements, most(elements, 1)), spare_bytes, [&](int64_t job, uint8_t* spare) {
        auto own = std::partition_point(all.begin(), all.end(), [&](const Queries& each) { return each.end_job <= job; });
        job -= own == all.begin() ? 0 : own[-1].end_job;
        const int64_t first = job % own->parts * own->each;
        kernels.ops->attend(frame, op, *own->segment, job / own->parts, first, least(own->each, own->count - first), spare);
    });
}

// Into how many jobs, at the least, the queries of one row and key head are cut.
int64_t fewest_cuts(const tt_op& op) { return divide_up(op.in.groups / op.count, most_queries(op.in.cols)); }

int64_t carried_bytes(const tt_op& op) { return op.in.groups * carried_floats(op.in.cols) * 4; }

// Of a tile. No format takes more, even with every feature of a key exact.
int64_t gathered_bytes(const tt_op& op, int64_t dtype) {
    const int64_t cols = op.in.cols + (op.other.buffer == TT_NONE ? op.in.cols : op.other.cols) + 2 * kKvBlock;
    return kTileKeys * cols * (element_bytes(dtype) + 2);
}

// Each row gathers its own keys. With `tiles`, each job has one of those for all the parts.
int32_t attend_picked(const KernelSet& kernels, const Frame& frame, const tt_op& op, const Segment& segment, uint8_t* tiles) {
    const int64_t sharing = op.in.groups / op.count, rows = segment.batch * op.count * segment.tokens;
    const int64_t each = divide_up(sharing, most(fewest_cuts(op), tiles ? 1 : team_size() / rows)), cuts = divide_up(sharing, each);
    const int64_t tile_bytes = gathered_bytes(op, segment.dtype);
    return share_with_spare(rows * cuts, 1, tiles ? 0 : tile_bytes, [&](int64_t job, uint8_t* spare) {
        const int64_t first = job % cuts * each, token = job / cuts % segment.tokens;
        kernels.ops->attend_picked(frame, op, segment, job / cuts / segment.tokens, token * sharing + first,
                                   least(each, sharing - first), tiles ? tiles + job * tile_bytes : spare);
    });
}

// Otherwise the rows can share their tiles, which gives the same bits.
bool leaves_tokens_out(const tt_op& op, const Segment& segment) {
    for (int64_t place = 0; op.form == TT_PICKED && place < segment.batch * segment.tokens; ++place) {
        const int64_t own = segment.cache.past + segment.depth(segment.known + place % segment.tokens);
        if (own >= op.kind || segment.index.picks[place * op.kind + own] != own) return true;
    }
    return false;
}

int32_t attend_in_parts(const KernelSet& kernels, Frame& frame, const tt_op& op, const Segment& segment, uint8_t* room, const Feed& feed) {
    const int64_t nbytes = segment.batch * segment.tokens * carried_bytes(op);
    const bool has_room = op.form == TT_PICKED, gathers = leaves_tokens_out(op, segment);
    const Memory own = allocate(has_room ? 0 : nbytes);
    if (!has_room && !own) return TT_NO_MEMORY;
    const int32_t status = each_part(segment.cache, feed, [&](int64_t begin, int64_t end) {
        frame.part = {begin, end, reinterpret_cast<float*>(has_room ? room : own.get())};
        return gathers ? attend_picked(kernels, frame, op, segment, room + nbytes) : attend(kernels, frame, op, {&segment});
    });
    frame.part = {};
    return status;
}

int32_t attend_all(const KernelSet& kernels, Frame& frame, const tt_op& op, uint8_t* room, const Feed& feed) {
    std::vector<const Segment*> together;
    int32_t status = TT_OK;
    for (const Segment* segment = frame.segments; segment < frame.segments_end && status == TT_OK; ++segment) {
        if (segment->cache.spilled) {
            status = attend_in_parts(kernels, frame, op, *segment, room, feed);
        } else if (leaves_tokens_out(op, *segment)) {
            status = attend_picked(kernels, frame, op, *segment, nullptr);
        } else {
            together.push_back(segment);
        }
    }
    return status == TT_OK ? attend(kernels, frame, op, together) : status;
}

int32_t run_indexer(const KernelSet& kernels, const Frame& frame, const tt_op& op, const Feed& feed) {
    int32_t status = TT_OK;
    for (const Segment* segment = frame.segments; segment < frame.segments_end && status == TT_OK; ++segment) {
        if (op.code == TT_INDEX) status = pick_tokens(kernels, frame, op, *segment, feed);
        for (int64_t sample = 0; op.code == TT_POOL && sample < segment->batch; ++sample) pool_groups(kernels, frame, op, *segment, sample);
    }
    return status;
}

void convolve(const KernelSet& kernels, const Frame& frame, const tt_op& op) {
    const int64_t step = divide_up(kStepElements / 2, op.count * least(frame.tokens(), 4) * 4 * kPanel) * 4 * kPanel;
    share(op.in.cols, step, [&](int64_t begin, int64_t end) {
        for (const Segment* segment = frame.segments; segment < frame.segments_end; ++segment) {
            for (int64_t sample = 0; sample < segment->batch; ++sample) {
                kernels.ops->convolve(frame, op, *segment, sample, begin, end);
            }
        }
    });
}

int32_t recur(const KernelSet& kernels, const Frame& frame, const tt_op& op) {
    const int64_t heads = op.out.groups;
    std::vector<std::pair<const Segment*, int64_t>> samples;
    int64_t spare_bytes = 0;
    for (const Segment* segment = frame.segments; segment < frame.segments_end; ++segment) {
        for (int64_t sample = 0; sample < segment->batch; ++sample) samples.emplace_back(segment, sample);
        if (segment->parents) spare_bytes = op.in.cols * op.out.cols * 4;
    }
    return share_with_spare(int64_t(samples.size()) * heads, 1, spare_bytes, [&](int64_t i, uint8_t* spare) {
        const auto [segment, sample] = samples[size_t(i / heads)];
        kernels.ops->recur(frame, op, *segment, sample, i % heads, spare);
    });
}

// No row lies before its position, so none is overwritten before it has moved.
void move_to_positions(const tt_op& op, const Segment& segment) {
    const tt_cache& cache = segment.cache;
    const KvLayout layout = kv_layout(cache, segment.dtype, op);
    const Path path = segment.path(segment.accepted);
    for (int64_t i = 0; i < path.count; ++i) {
        for (int64_t head = 0; head < op.in.groups; ++head) {
            move_token(cache, layout, segment.dtype, head, cache.past + path.rows[i], cache.past + i);
        }
    }
}

}  // namespace

int32_t run_mixer(const KernelSet& kernels, Frame& frame, const tt_op& op, uint8_t* room, const Feed& feed) {
    if (op.code == TT_ATTEND) return attend_all(kernels, frame, op, room, feed);
    if (op.code == TT_POOL || op.code == TT_INDEX) return run_indexer(kernels, frame, op, feed);
    if (op.code != TT_CONVOLVE) return recur(kernels, frame, op);
    return convolve(kernels, frame, op), TT_OK;
}

int64_t mixer_room_bytes(const tt_op& op, int64_t dtype) {
    if (op.code != TT_ATTEND || op.form != TT_PICKED) return 0;
    return carried_bytes(op) + op.count * fewest_cuts(op) * gathered_bytes(op, dtype);
}

void ask_for_pages(const tt_op& op, const Segment& segment, tt_reader& reader) {
    if (op.code == TT_ATTEND) ask_for_pages(segment.cache, reader);
    if (op.code == TT_INDEX && has_to_score(segment, op)) ask_for_pages(index_keys_of(segment, op).cache, reader);
}

void accept_rows(const KernelSet& kernels, const tt_op& op, const Segment& segment) {
    if (op.code == TT_STORE) move_to_positions(op, segment);
    if (op.code == TT_POOL || op.code == TT_INDEX) accept_index_rows(op, segment);
    if (op.code == TT_CONVOLVE) kernels.ops->accept(op, segment, 0);
    if (op.code != TT_DELTA_RULE && op.code != TT_SCAN) return;
    share(op.out.groups, 1, [&](int64_t head, int64_t end) {
        for (; head < end; ++head) kernels.ops->accept(op, segment, head);
    });
}

}  // namespace tt
