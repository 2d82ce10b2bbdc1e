// The ops of a block that trains, forward and backward. torch_tiers/kernels/training.py is the
// other side. Every `tt_floats` here has a unit column stride unless it says otherwise, and a call
// whose `gradient` has no data is a forward one.
#pragma once

#include "../kernels.h"

// out = x / root(mean(x * x) + epsilon) * (weight + offset), or the gradient of x.
struct tt_norm_call {
    int64_t kernel, tokens, cols;
    tt_floats x, weight, gradient, out;
    double epsilon, offset;
};

// out = function(gate) * up, or the gradients of both in `out` and `up_out`.
struct tt_gate_call {
    int64_t kernel, tokens, cols, function;
    tt_floats gate, up, gradient, out, up_out;
};

// out = start + scale * factors @ x, where `out` may be `start`.
struct tt_mix_call {
    int64_t kernel, rows, depth, cols;
    tt_floats factors;  // [rows, depth] of fp32, with any strides.
    tt_floats x;        // [depth, cols]
    tt_floats start;    // [rows, cols], or without data.
    tt_floats out;
    double scale;
};

// out = x @ matrix.T, for a contiguous float matrix of few rows.
struct tt_narrow_call {
    int64_t kernel, tokens;
    tt_matrix matrix;
    tt_floats x, out;
};

// Samples attend to themselves. A row is a token of a sample, with its heads side by side.
struct tt_attention_call {
    int64_t kernel, samples, tokens, heads, kv_heads, head_cols;
    tt_floats query, key, value, out;
    float* logsumexp;     // [samples, heads, tokens]. It is infinite for a query that sees nothing.
    int64_t turned_cols;  // The first of each head, whose halves rotate together.
    int64_t angle_rows;   // From one sample's angles to the next one's.
    tt_floats cos, sin;
    const uint8_t* mask;  // Whether a query sees a key. If null, it sees itself and earlier ones.
    int64_t mask_sample_stride, mask_query_stride;
    // Those of the keys and values have a head for each head of the queries.
    tt_floats gradient, for_query, for_key, for_value;
    double scale;
};

namespace tt {

constexpr int64_t kSquare = 64;  // The side of a tile of a mix, or of attention's scores.

// Of scratch for one head: keys and values, their gradients, and a tile of queries in five forms.
static inline int64_t head_scratch_floats(const tt_attention_call& call) {
    const int64_t rows = (call.gradient.data ? 4 : 2) * call.tokens + 5 * kSquare;
    return rows * divide_up(call.head_cols, kSquare) * kSquare;
}

// These run on one thread and trust their arguments.
struct TrainingKernels {
    void (*norm)(const tt_norm_call&, int64_t token);
    void (*gate)(const tt_gate_call&, int64_t token);
    void (*mix)(const tt_mix_call&, int64_t row, int64_t col);
    void (*attention)(const tt_attention_call&, int64_t sample, int64_t head, float* scratch);
};

}  // namespace tt
