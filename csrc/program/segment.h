// A sequence's part in one pass, with its positions worked out.
#pragma once

#include "../layout.h"
#include "abi.h"

namespace tt {

// The rows from a tree's first to one of the others.
struct Path {
    int64_t rows[TT_MOST_TREE_ROWS], count = 0;
};

struct Segment : tt_context {
    int64_t dtype, first_row, batch, tokens, advanced, known, accepted;
    const int64_t* parents;

    int64_t end_row() const { return first_row + batch * tokens; }

    // How many positions a token lies after the cache. Here and below, it counts the known too.
    int64_t depth(int64_t token) const {
        int64_t steps = parents ? 0 : token;
        while (parents && (token = parents[token]) >= 0) ++steps;
        return steps;
    }

    Path path(int64_t token) const {
        Path path;
        path.count = depth(token) + 1;
        for (int64_t i = path.count - 1; i >= 0; --i, token = parents[token]) path.rows[i] = token;
        return path;
    }
};

static inline Segment segment_of(const tt_pass& pass, const tt_sequence& sequence, int64_t first_row) {
    Segment segment{pass.layer == TT_NONE ? tt_context{} : sequence.contexts[pass.layer],
                    pass.batch->dtype, first_row, sequence.batch, sequence.tokens, sequence.advanced,
                    sequence.known, sequence.accepted, sequence.parents};
    segment.cache.past += sequence.advanced;
    if (segment.mask.kind == TT_SEE_EARLIER) segment.cache.length = segment.cache.past + sequence.known + sequence.tokens;
    return segment;
}

}  // namespace tt
