// The C ABI. Every field is 64 bits wide, so a caller packs a call as one array of integers.
// torch_tiers/kernels/native.py does that; change the two together, and TT_ABI_VERSION with them.
#pragma once

#include <stdint.h>

#define TT_ABI_VERSION 8
#if defined(_WIN32)
#define TT_EXPORT __declspec(dllexport)
#else
#define TT_EXPORT __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

enum {
    TT_FP32, TT_FP16, TT_BF16, TT_INT8, TT_Q4, TT_Q4_MIN, TT_Q5, TT_Q5_MIN,
    TT_Q2_K, TT_Q3_K, TT_Q4_K, TT_Q5_K, TT_Q6_K, TT_IQ4_NL, TT_IQ4_XS, TT_MXFP4,
    // These have no quantizer.
    TT_Q1_0, TT_Q2_0, TT_TQ2_0, TT_NVFP4, TT_FP8,
    // These also need their codebook.
    TT_TQ1_0, TT_IQ1_S, TT_IQ1_M, TT_IQ2_XXS, TT_IQ2_XS, TT_IQ2_S, TT_IQ3_XXS, TT_IQ3_S
};
// A stack in two formats has the number first | second << 8 | panels << 16: see `Halves`.

enum { TT_OK, TT_BAD_CALL, TT_BAD_INDEX, TT_NO_MEMORY, TT_BAD_READ };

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
    const uint8_t* prices;  // Null, or a float for each column: what its squared error counts.
    const uint8_t* trials;  // This and the rest are an `Effort` of kernels/block_search.py.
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

// Rows of an optimizer's moments, as torch_tiers/kernels/moments.py describes them.
typedef struct {
    int64_t kernel;
    uint8_t* data;
    int64_t nbytes;
    uint8_t* values;  // Contiguous fp32.
    int64_t rows, cols, is_signed;
    int64_t packs;          // Whether `data` is filled from `values`, or the reverse.
    int64_t phase, stride;  // The dither, for packing.
} tt_moments_call;

typedef struct {
    int64_t kernel;
    tt_matrix matrix;
    int64_t tokens;
    tt_floats x;          // [tokens, cols]
    tt_floats out;        // [tokens, rows], with unit column stride.
    const uint8_t* bias;  // Null, or `rows` contiguous floats.
    int64_t bias_dtype;
} tt_linear_call;

typedef struct {
    int64_t kernel;
    tt_matrix matrix;  // Packed.
    int64_t tokens;
    tt_floats x;    // [tokens, rows]
    tt_floats out;  // [tokens, cols] of fp32, with unit column stride. It is added to.
} tt_transposed_call;

typedef void (*tt_range_function)(int64_t begin, int64_t end, void* context);
typedef int32_t (*tt_parallel_for)(int64_t begin, int64_t end, int64_t grain, tt_range_function,
                                   void* context);
typedef int32_t (*tt_thread_count)(uint32_t* count);

TT_EXPORT int32_t tt_abi_version(void);

// Kernels are numbered from 0, slowest first, and only those that this CPU runs. Null past the end.
TT_EXPORT const char* tt_kernel_name(int64_t kernel);

// Lends the library a thread pool, such as torch's. Until then it runs on the calling thread.
TT_EXPORT void tt_use_threads(tt_parallel_for, tt_thread_count);

// Until this is called for a format with a codebook, its matrices are refused. `data` is 16 signed
// levels, then the entries, as `Codebook` in layout.h has them. Only the first call counts.
TT_EXPORT int32_t tt_set_codebook(int64_t format, const uint8_t* data, int64_t nbytes);

// `sums` gets the squared error and the squared norm; NaN if the format cannot hold the values.
TT_EXPORT int32_t tt_quantize(const tt_quantize_call*, double* sums);
TT_EXPORT int32_t tt_convert_moments(const tt_moments_call*);
TT_EXPORT int32_t tt_unpack(const tt_unpack_call*);
TT_EXPORT int32_t tt_linear(const tt_linear_call*);
TT_EXPORT int32_t tt_add_transposed(const tt_transposed_call*);

#ifdef __cplusplus
}
#endif
