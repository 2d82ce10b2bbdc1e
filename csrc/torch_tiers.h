// The C ABI. Every field is 64 bits wide, so a caller packs a call as one array of integers.
// torch_tiers/kernels/native.py does that; change the two together, and TT_ABI_VERSION with them.
#pragma once

#include <stdint.h>

#define TT_ABI_VERSION 1
#define TT_EXPORT __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

enum {
    TT_FP32, TT_FP16, TT_BF16, TT_INT8, TT_Q4, TT_Q4_MIN, TT_Q5, TT_Q5_MIN,
    TT_Q2_K, TT_Q3_K, TT_Q4_K, TT_Q5_K, TT_Q6_K, TT_IQ4_NL, TT_IQ4_XS, TT_MXFP4
};
enum { TT_OK, TT_BAD_CALL, TT_BAD_INDEX, TT_NO_MEMORY };

// A stored matrix. `nbytes` must be exactly what the other fields imply.
typedef struct {
    uint8_t* data;
    int64_t nbytes, format, rows, cols;
} tt_matrix;

// Floats in two dimensions, of any alignment. Strides count elements.
typedef struct {
    uint8_t* data;
    int64_t dtype, row_stride, col_stride;
} tt_floats;

// The quantizer tries level = round(x / extent * steps - shift).
typedef struct {
    float steps, shift;
} tt_trial;

typedef struct {
    int64_t kernel;
    tt_matrix matrix;
    tt_floats values;
    const uint8_t* previous;  // Null, or as many bytes as `matrix`.
    const uint8_t* prices;    // Null, or a float for each column: what its squared error counts.
    const uint8_t* trials;    // This and the rest are an `Effort` of kernels/block_search.py.
    int64_t trial_count, reach;
    double emphasis;
} tt_quantize_call;

typedef struct {
    int64_t kernel;
    tt_matrix matrix;
    tt_floats out;           // [count, cols], with unit column stride.
    const uint8_t* indices;  // `count` int64 row numbers; null for every row in order.
    int64_t count;
} tt_unpack_call;

typedef struct {
    int64_t kernel;
    tt_matrix matrix;
    int64_t tokens;
    tt_floats x;          // [tokens, cols]
    tt_floats out;        // [tokens, rows], with unit column stride.
    const uint8_t* bias;  // Null, or `rows` contiguous floats.
    int64_t bias_dtype;
} tt_linear_call;

// A decoder block is these steps in order. A product's step names its matrix.
enum {
    TT_NORMALIZE, TT_QUERY, TT_KEY, TT_VALUE, TT_ATTEND, TT_OUTPUT,
    TT_ADD_AND_NORMALIZE, TT_GATE, TT_UP, TT_ACTIVATE, TT_DOWN, TT_ADD, TT_STEPS
};
enum { TT_PRODUCTS = 7, TT_NORMS = 4, TT_MOST_HEAD_WIDTH = 256 };
enum { TT_SEE_ALL, TT_SEE_EARLIER, TT_SEE_WHERE_TRUE, TT_ADD_TO_SCORES };

// Contiguous floats, or null.
typedef struct {
    const uint8_t* data;
    int64_t dtype;
} tt_vector;

// torch_tiers/kernels/decoder.py packs this and the next two.
typedef struct {
    int64_t kernel;
    int64_t width, inner_width, heads, kv_heads, head_width;
    int64_t formats[TT_PRODUCTS];  // All packed.
    double score_scale, residual_scale;
    double epsilons[TT_NORMS];
    // Before attention, before the MLP, and optionally of each query and each key.
    tt_vector norms[TT_NORMS];
    tt_vector biases[TT_PRODUCTS];
    uint8_t* matrices[TT_PRODUCTS];  // Null for one that comes in pieces.
} tt_block;

// What one run of a block works on. Floats are of `dtype`, and strides count elements.
typedef struct {
    int64_t dtype, batch, tokens;
    uint8_t *x, *out;    // [batch, tokens, width]; they may be the same.
    uint8_t *cos, *sin;  // [batch, tokens, head_width]; null for no rotation.
    int64_t angle_batch_stride;
    // [batch, kv_heads, capacity, head_width]. The new tokens are written after `past`.
    uint8_t *keys, *values;
    int64_t capacity, past;
    int64_t mask_kind;
    uint8_t* mask;  // [batch, heads, tokens, past + tokens], of bytes or floats.
    int64_t mask_batch_stride, mask_head_stride, mask_token_stride;
    uint8_t* workspace;  // Carries each step's results to the next.
    int64_t workspace_bytes;
} tt_pass;

typedef struct {
    int64_t first, end;
    // Unless null, whole panels from `first_row` on of the matrix of the one step to run.
    uint8_t* piece;
    int64_t piece_bytes, first_row, rows;
} tt_steps;

typedef void (*tt_range_function)(int64_t begin, int64_t end, void* context);
typedef int32_t (*tt_parallel_for)(int64_t begin, int64_t end, int64_t grain, tt_range_function,
                                   void* context);
typedef int32_t (*tt_thread_count)(uint32_t* count);

TT_EXPORT int32_t tt_abi_version(void);

// Kernels are numbered from 0, slowest first, and only those that this CPU runs. Null past the end.
TT_EXPORT const char* tt_kernel_name(int64_t kernel);

// Lends the library a thread pool, such as torch's. Until then it runs on the calling thread.
TT_EXPORT void tt_use_threads(tt_parallel_for, tt_thread_count);

// `sums` gets the squared error and the squared norm; NaN if the format cannot hold the values.
TT_EXPORT int32_t tt_quantize(const tt_quantize_call*, double* sums);
TT_EXPORT int32_t tt_unpack(const tt_unpack_call*);
TT_EXPORT int32_t tt_linear(const tt_linear_call*);

// The workspace for `tokens` in all; negative if the sizes are not valid.
TT_EXPORT int64_t tt_workspace_bytes(const tt_block*, int64_t dtype, int64_t tokens);
TT_EXPORT int32_t tt_run_block(const tt_block*, const tt_pass*, const tt_steps*);

#ifdef __cplusplus
}
#endif
