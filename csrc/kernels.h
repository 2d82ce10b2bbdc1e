// What an instruction set provides. Its functions run on one thread and trust their arguments.
#pragma once

#include "layout.h"

namespace tt {

// The bits of 1.5 * 2^23. Adding an integer below 2^22 to them gives the bits of the float
// 1.5 * 2^23 + that integer, so a dot product that starts here needs no conversion.
constexpr int32_t kFloatOrigin = 0x4B400000;
constexpr float kFloatOriginValue = 12582912.0f;

constexpr int kInputBlock = kTile;  // Activations that share a scale.

// A block of one token's activations, rounded to int8. It serves every packed format.
struct InputBlock {
    int8_t codes[kInputBlock];
    float scale;
    float total;  // scale * sum(codes), which a block's minimum multiplies.
    // Where a dot product starts, if the weights' codes are their levels plus 8 or plus 128.
    int32_t origin_less_8, origin_less_128;
    int32_t half_origins_less_32[2];  // The same for each half, and levels plus 32.
};

// An activation so large that rounding it would flush its neighbours. It is multiplied as it is.
struct Outlier {
    int32_t col;  // Negative after a token's last.
    float value;
};

// The room that a block of one token takes.
struct alignas(InputBlock) RoundedBlock {
    uint8_t room[sizeof(InputBlock) + sizeof(Outlier)];
};

// Tokens are held in groups, each as [block][token], so that a register tile reads straight on.
struct Rounded {
    InputBlock* data;
    Outlier* outliers;  // As [place][token], with `blocks` places, so that the firsts lie together.
    int64_t tokens, blocks, group;
    bool spares_caches;  // Whether weights that meet these tokens once are to bypass the caches.
};

constexpr int64_t kMostTokens = 288;  // In one `Rounded`.

constexpr int kStreams = 2;  // Panels that a product of few tokens reads side by side.

// A block of one token's inputs to a transposed product, rounded to int8.
struct BoundedBlock {
    int8_t codes[kInputBlock];
    float scale;
    int32_t starts[2];  // Where each run of its dot product starts.
};

// Tokens in groups of `tile_tokens`, each as [block][token]. A last group has room for as many.
struct Bounded {
    BoundedBlock* data;
    int64_t tokens, blocks;
};

constexpr int64_t kMostBoundedBlocks = 16;

// Activations as fp32, each token padded with zeros to whole blocks.
struct Widened {
    float* data;
    int64_t tokens, stride;
};

struct Output {
    tt_floats out;
    const uint8_t* bias;
    int64_t bias_dtype;
};

struct SquaredSums {
    double error, norm;
};

constexpr int kMomentBlock = 32;  // Moments that share a header.

struct OpKernels;
struct TrainingKernels;

// The kernels that depend on how a dot product of bytes is taken.
struct DotKernels {
    // Ranges that together cover the matrix's panels make the product. Which panels one range
    // stands for is the kernel's choice. It is fastest at multiples of kStreams and `tile_panels`.
    void (*multiply_packed)(const tt_matrix&, const Rounded&, const Output&, int64_t begin,
                            int64_t end);
    void (*bound_token)(const tt_floats& x, int64_t cols, int64_t token, const Bounded&);
    // Adds to the fp32 `out`, in the columns of tiles `begin` to `end`.
    void (*multiply_transposed)(const tt_matrix&, const Bounded&, const tt_floats& out,
                                int64_t begin, int64_t end);
};

struct KernelSet : DotKernels {
    const char* name;
    int direct_tokens;  // This many tokens or fewer make one group.
    int tile_tokens;    // The size of a group when there are more.
    int tile_panels;    // The panels that such groups are multiplied by at once.

    SquaredSums (*quantize_panel)(const tt_quantize_call&, int64_t panel);
    // Rows `first` to `first + count`, into the rows of `out` from `out_row` on.
    void (*unpack_rows)(const tt_matrix&, int64_t first, int64_t count, const tt_floats& out,
                        int64_t out_row);
    void (*round_token)(const tt_floats& x, int64_t cols, int64_t token, const Rounded&);
    void (*widen_token)(const tt_floats& x, int64_t cols, int64_t token, const Widened&);
    void (*multiply_plain)(const tt_matrix&, const Widened&, const Output&, int64_t begin,
                           int64_t end);

    const OpKernels* ops;
    void (*convert_moments)(const tt_moments_call&, int64_t row);
    const TrainingKernels* training;
};

// The sets that this CPU runs, slowest first. Null for any other number.
const KernelSet* find_kernels(int64_t number);

// Whether non-temporal prefetches read RAM as fast as others. Only AMD's are known to.
bool streams_at_full_speed();

}  // namespace tt
