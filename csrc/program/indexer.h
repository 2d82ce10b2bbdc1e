// TT_POOL and TT_INDEX, which pick the tokens that sparse attention sees. Sizes are trusted.
#pragma once

#include <algorithm>

#include "../threads.h"
#include "kv_layout.h"
#include "spilled.h"

namespace tt {

// The segment with the indexer's keys as its cache. A tree has a slot for each of its rows.
static inline Segment index_keys_of(const Segment& segment, const tt_op& op) {
    Segment keys = segment;
    keys.cache = segment.index.keys;
    keys.cache.past = segment.cache.past / op.count;
    keys.cache.length = segment.parents ? keys.cache.past + segment.known + segment.tokens : segment.cache.length / op.count;
    return keys;
}

// Otherwise every row picks all groups, and no key is read.
static inline bool has_to_score(const Segment& segment, const tt_op& op) { return segment.cache.length / op.count > op.kind; }

// `input(i)` is the row of the i-th of so many `tokens` after the cache.
template <class Input>
void update_tail(const tt_op& op, const Segment& segment, int64_t sample, int64_t tokens, Input input) {
    const int64_t row_bytes = op.in.cols * element_bytes(segment.dtype), past = segment.cache.past, end = past + tokens;
    for (int64_t i = 0, position = end - end % op.count; i < op.count; ++i, ++position) {
        uint8_t* row = segment.index.tail + (sample * op.count + i) * row_bytes;
        if (position >= end) {
            std::memset(row, 0, size_t(row_bytes));
        } else if (position >= past) {
            std::memcpy(row, input(position - past), size_t(row_bytes));
        }
    }
}

static inline void pool_groups(const KernelSet& kernels, const Frame& frame, const tt_op& op, const Segment& segment, int64_t sample) {
    const int64_t size = element_bytes(segment.dtype), row_bytes = op.in.cols * size, past = segment.cache.past;
    const int64_t first_row = segment.first_row + sample * segment.tokens;
    auto given = [&](int64_t token) { return element(rows_of(frame, op.in), first_row + token, 0); };
    for (int64_t token = 0; token < segment.tokens; ++token) {
        const int64_t own = segment.known + token, end = past + segment.depth(own) + 1;
        if (segment.parents) std::memcpy(segment.index.noted + own * row_bytes, given(token), size_t(row_bytes));
        if (end % op.count) {
            std::memset(element(rows_of(frame, op.out), first_row + token, 0), 0, size_t(op.out.cols * size));
            continue;
        }
        const Path path = segment.parents ? segment.path(own) : Path{};
        uint8_t* members[TT_MOST_POOLED];
        for (int64_t i = 0, after = end - op.count - past; i < op.count; ++i, ++after) {
            members[i] = after < 0        ? segment.index.tail + (sample * op.count + i) * row_bytes
                         : segment.parents ? segment.index.noted + path.rows[after] * row_bytes
                                           : given(after);
        }
        kernels.ops->pool(frame, op, segment.dtype, members, first_row + token);
    }
    if (!segment.parents) update_tail(op, segment, sample, segment.tokens, given);
}

// A row's best groups so far, as a heap in its columns of TT_INDEX's `out`. Of two that tie, the
// earlier wins, so the result does not depend on the order in which they are offered.
class Ranking {
  public:
    Ranking(const Frame& frame, const tt_op& op, int64_t row)
        : scores(reinterpret_cast<uint32_t*>(element(rows_of(frame, op.out), row, 0))), size(scores[TT_SCORED_KEYS]),
          heap(reinterpret_cast<Entry*>(scores + TT_SCORED_KEYS + 1)), most(uint32_t(op.kind)) {}

    void clear() { size = 0; }

    void offer(int64_t group, int64_t col) {
        const Entry entry{scores[col] >> 31 ? ~scores[col] : scores[col] | 1u << 31, int32_t(group)};
        if (size == most) {
            if (!(entry < heap[0])) return;
            std::pop_heap(heap, heap + size--);
        }
        heap[size++] = entry;
        std::push_heap(heap, heap + size);
    }

    // Writes the tokens of its groups in order, and gives their end.
    int32_t* write(int32_t* picks, int32_t group_tokens) {
        std::sort(heap, heap + size, [](Entry a, Entry b) { return a.group < b.group; });
        for (const Entry* entry = heap; entry < heap + size; ++entry) {
            for (int32_t i = 0; i < group_tokens; ++i) *picks++ = entry->group * group_tokens + i;
        }
        return picks;
    }

  private:
    struct Entry {
        uint32_t rank;  // The score's bits, changed so that they sort as it does.
        int32_t group;

        // The better one is the lesser, which puts the worst on top.
        bool operator<(const Entry& other) const { return rank != other.rank ? rank > other.rank : group < other.group; }
    };

    uint32_t* const scores;
    uint32_t& size;
    Entry* const heap;
    const uint32_t most;
};

// Scores the slots from `begin` to `end`, and offers each row those that it may see.
static inline void rank_keys(const KernelSet& kernels, const Frame& frame, const tt_op& op, const Segment& segment,
                             const Segment& keys, int64_t begin, int64_t end) {
    constexpr int64_t kSharingRows = 32;  // Of one widened tile.
    const int64_t tiles = divide_up(end - begin, kTileKeys), runs = divide_up(segment.tokens, kSharingRows);
    share(segment.batch * runs * tiles, 1, [&](int64_t job, int64_t stop) {
        for (; job < stop; ++job) {
            const int64_t sample = job / tiles / runs, token = job / tiles % runs * kSharingRows, col = job % tiles * kTileKeys;
            const int64_t row = segment.first_row + sample * segment.tokens + token;
            kernels.ops->score_index_keys(frame, op, keys, sample, begin + col, row, row + least(kSharingRows, segment.tokens - token), col);
        }
    });
    share(segment.batch * segment.tokens, 1, [&](int64_t place, int64_t stop) {
        for (; place < stop; ++place) {
            const int64_t token = segment.known + place % segment.tokens, past = segment.cache.past;
            const int64_t in_place = segment.parents ? keys.cache.past : (past + token + 1) / op.count;
            Ranking ranking(frame, op, segment.first_row + place);
            for (int64_t slot = begin; slot < least(end, in_place); ++slot) ranking.offer(slot, slot - begin);
            const Path path = segment.parents ? segment.path(token) : Path{};
            for (int64_t i = 0; i < path.count; ++i) {
                const int64_t slot = in_place + path.rows[i];
                if ((past + i + 1) % op.count == 0 && slot >= begin && slot < end) ranking.offer((past + i) / op.count, slot - begin);
            }
        }
    });
}

// Gives a status.
static inline int32_t pick_tokens(const KernelSet& kernels, const Frame& frame, const tt_op& op, const Segment& segment, const Feed& feed) {
    const Segment keys = index_keys_of(segment, op);
    const int64_t rows = segment.batch * segment.tokens, width = picks_width(op);
    auto end_of = [&](int64_t place) { return segment.cache.past + segment.depth(segment.known + place % segment.tokens) + 1; };
    for (int64_t place = 0; place < rows; ++place) {
        const int64_t row = segment.first_row + place, end = end_of(place);
        const int64_t slot = segment.parents ? keys.cache.past + segment.known + place : end / op.count - 1;
        if (end % op.count == 0) kernels.ops->store_index_key(frame, op, keys, place / segment.tokens, row, slot);
        Ranking(frame, op, row).clear();
    }
    const bool scores = has_to_score(segment, op);
    auto rank = [&](int64_t begin, int64_t end) -> int32_t {
        for (end = least(end, keys.cache.length); begin < end; begin += TT_SCORED_KEYS) {
            rank_keys(kernels, frame, op, segment, keys, begin, least(begin + TT_SCORED_KEYS, end));
        }
        return TT_OK;
    };
    if (int32_t status = scores ? each_part(keys.cache, feed, rank) : TT_OK) return status;
    share(rows, scores ? 1 : 16, [&](int64_t place, int64_t stop) {
        for (; place < stop; ++place) {
            const int32_t end = int32_t(end_of(place)), size = int32_t(op.count);
            int32_t *first = segment.index.picks + place * width, *picks = first;
            if (scores) picks = Ranking(frame, op, segment.first_row + place).write(picks, size);
            for (int32_t token = scores ? end - end % size : 0; token < end; ++token) *picks++ = token;
            std::fill(picks, first + width, -1);
        }
    });
    return TT_OK;
}

// Keeps what TT_POOL or TT_INDEX has made of a tree's accepted rows.
static inline void accept_index_rows(const tt_op& op, const Segment& segment) {
    const Path path = segment.path(segment.accepted);
    if (op.code == TT_POOL) {
        const int64_t row_bytes = op.in.cols * element_bytes(segment.dtype);
        return update_tail(op, segment, 0, path.count, [&](int64_t i) { return segment.index.noted + path.rows[i] * row_bytes; });
    }
    const tt_cache keys = index_keys_of(segment, op).cache;
    const KvLayout layout = kv_layout(keys, segment.dtype, op);
    for (int64_t i = 0, end = segment.cache.past + 1; i < path.count; ++i, ++end) {
        if (end % op.count == 0) move_token(keys, layout, segment.dtype, 0, keys.past + path.rows[i], end / op.count - 1);
    }
}

}  // namespace tt
