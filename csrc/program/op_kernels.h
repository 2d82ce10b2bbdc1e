// What an instruction set provides for the ops. These run on one thread and trust their arguments.
#pragma once

#include "../kernels.h"
#include "segment.h"

namespace tt {

// A pass, with the place of each buffer worked out. Tokens count through the whole batch.
struct Frame {
    const tt_pass& pass;
    const tt_matrix* weights;
    const Segment *segments, *segments_end;
    tt_floats buffers[TT_BUFFERS];
    // Unless `carried` is null, attention visits only the keys from `begin` to `end`, which are
    // whole tiles. Its sums wait there for the next part, and the last part gives the result.
    struct {
        int64_t begin, end;
        float* carried;
    } part = {};

    int64_t tokens() const { return segments_end[-1].end_row(); }
    const Segment& segment_at(int64_t row) const {
        const Segment* segment = segments;
        while (row >= segment->end_row()) ++segment;
        return *segment;
    }
};

// A span's group, as a row for each token.
static inline tt_floats rows_of(const Frame& frame, const tt_span& span, int64_t group = 0) {
    tt_floats rows = frame.buffers[span.buffer];
    rows.data = element(rows, 0, span.col + group * span.stride);
    return rows;
}

// The queries that share a key head count token by token, and within a token head by head.
static inline int64_t most_queries(int64_t width) { return width > 256 ? 48 : 96; }

// How many tokens a row of TT_INDEX may pick.
static inline int64_t picks_width(const tt_op& op) { return (op.kind + 1) * op.count - 1; }

// One head's memory under TT_DELTA_RULE or TT_SCAN: lines of fp32, and how many decays a token has.
struct MemoryShape {
    int64_t lines, cols, decays;
};

static inline MemoryShape memory_shape(const tt_op& op) {
    if (op.code == TT_SCAN) return {op.out.cols, op.in.cols, 1};
    return {op.in.cols, op.out.cols, op.form == TT_BY_FEATURE ? op.in.cols : 1};
}

struct OpKernels {
    // Any op before TT_ROUND, for one token.
    void (*apply)(const Frame&, const tt_op&, int64_t token);
    // Rows `begin` to `end` of a float matrix, where `begin` is a multiple of 4.
    void (*multiply_floats)(const tt_matrix&, const tt_floats& x, int64_t tokens, const Output&,
                            int64_t begin, int64_t end);
    // The second half of TT_LOW_RANK, for rows from a multiple of kPanel on.
    void (*add_low_rank)(const Frame&, const tt_op&, int64_t tokens, int64_t begin, int64_t end);
    // `head` counts the key heads of all the segment's samples. A tree needs `spare` for a tile.
    void (*attend)(const Frame&, const tt_op&, const Segment&, int64_t head, int64_t first_query,
                   int64_t queries, uint8_t* spare);
    // Columns from a multiple of kPanel on.
    void (*convolve)(const Frame&, const tt_op&, const Segment&, int64_t sample, int64_t begin, int64_t end);
    // TT_DELTA_RULE or TT_SCAN. A tree needs `spare` for one head's memory.
    void (*recur)(const Frame&, const tt_op&, const Segment&, int64_t sample, int64_t head, uint8_t* spare);
    // Updates the window of TT_CONVOLVE, or one head's memory, by accepted rows.
    void (*accept)(const tt_op&, const Segment&, int64_t head);
    // out += x @ rows, in fp32 and row after row. With `is_first`, `out` starts from zero.
    void (*absorb)(const tt_matrix& rows, const tt_floats& x, int64_t tokens, const tt_floats& out, bool is_first);
    // As `attend`, for queries of one row, whose picks it gathers in `tile`. A tile that is not full
    // waits there for the next part.
    void (*attend_picked)(const Frame&, const tt_op&, const Segment&, int64_t head, int64_t first_query,
                          int64_t queries, uint8_t* tile);
    // TT_POOL for a row that ends a group, from the inputs of the group's tokens.
    void (*pool)(const Frame&, const tt_op&, int64_t dtype, uint8_t* const* members, int64_t row);
    // These two take a segment whose cache is the keys of TT_INDEX. The second scores the tile at
    // `key` for some rows of one sample, into their `out` from `col` on.
    void (*store_index_key)(const Frame&, const tt_op&, const Segment&, int64_t sample, int64_t row, int64_t slot);
    void (*score_index_keys)(const Frame&, const tt_op&, const Segment&, int64_t sample, int64_t key,
                             int64_t first_row, int64_t end_row, int64_t col);
};

}  // namespace tt
