#include "mixers.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <vector>

#include "../threads.h"
#include "kv_layout.h"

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

// Each part ends with a page that has just been read, or with the last.
int32_t attend_in_parts(const KernelSet& kernels, Frame& frame, const tt_op& op, const Segment& segment, const Feed& feed) {
    const tt_cache& cache = segment.cache;
    const Memory carried = allocate(segment.batch * segment.tokens * op.in.groups * carried_floats(op.in.cols) * 4);
    int32_t status = carried ? TT_OK : TT_NO_MEMORY;
    frame.part.carried = reinterpret_cast<float*>(carried.get());
    const int64_t last = (cache.length - 1) / cache.capacity;
    for (int64_t page = cache.first / cache.capacity; page <= last && status == TT_OK; ++page) {
        uint8_t* const resident = cache.pages[page];
        if (resident && page < last) continue;
        if (!resident) cache.pages[page] = feed.reader->take(tt_reader::kKnown);
        frame.part.end = (page + 1) * cache.capacity;
        status = cache.pages[page] ? attend(kernels, frame, op, {&segment}) : TT_BAD_READ;
        frame.part.begin = frame.part.end, cache.pages[page] = resident;
    }
    frame.part = {};
    return status;
}

int32_t attend_all(const KernelSet& kernels, Frame& frame, const tt_op& op, const Feed& feed) {
    std::vector<const Segment*> in_memory;
    for (const Segment* segment = frame.segments; segment < frame.segments_end; ++segment) {
        if (!segment->cache.spilled) {
            in_memory.push_back(segment);
        } else if (int32_t status = attend_in_parts(kernels, frame, op, *segment, feed)) {
            return status;
        }
    }
    return attend(kernels, frame, op, in_memory);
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
        const int64_t from = cache.past + path.rows[i], to = cache.past + i;
        for (int64_t head = 0; from != to && head < op.in.groups; ++head) {
            copy_token(layout, segment.dtype, panel_of(cache, layout, head, from), from % kPanel,
                       panel_of(cache, layout, head, to), to % kPanel);
        }
    }
}

}  // namespace

int32_t run_mixer(const KernelSet& kernels, Frame& frame, const tt_op& op, const Feed& feed) {
    if (op.code == TT_ATTEND) return attend_all(kernels, frame, op, feed);
    if (op.code != TT_CONVOLVE) return recur(kernels, frame, op);
    return convolve(kernels, frame, op), TT_OK;
}

void ask_for_pages(const Segment& segment, tt_reader& reader) {
    const tt_cache& cache = segment.cache;
    tt_chunk* chunk = cache.spilled;
    if (!chunk) return;
    for (int64_t page = cache.first / cache.capacity; page <= (cache.length - 1) / cache.capacity; ++page) {
        if (!cache.pages[page]) reader.ask(tt_reader::kKnown, chunk++);
    }
}

void accept_rows(const KernelSet& kernels, const tt_op& op, const Segment& segment) {
    if (op.code == TT_STORE) move_to_positions(op, segment);
    if (op.code == TT_CONVOLVE) kernels.ops->accept(op, segment, 0);
    if (op.code != TT_DELTA_RULE && op.code != TT_SCAN) return;
    share(op.out.groups, 1, [&](int64_t head, int64_t end) {
        for (; head < end; ++head) kernels.ops->accept(op, segment, head);
    });
}

}  // namespace tt
