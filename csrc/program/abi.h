// The C ABI of the decoder program: a list of ops over numbered buffers and weights.
// torch_tiers/kernels/decoder.py is the other side; change the two together.
#pragma once

#include "../chunks.h"

#ifdef __cplusplus
extern "C" {
#endif

// Each buffer has a row for every token. The last two are the workspace, and TT_WIDE is fp32.
enum { TT_NONE = -1, TT_X, TT_OUT, TT_EXTRA, TT_ROW, TT_WIDE, TT_BUFFERS };

// `groups` runs of `cols` floats in a token's row, such as its heads, each `stride` after the last.
typedef struct {
    int64_t buffer, col, groups, cols, stride;
} tt_span;

enum {
    // out = normalized(in) * (weight + scale) + bias, group by group. `kind` 1 subtracts the mean.
    // Under TT_BY_FEATURE each group has weights of its own.
    TT_NORM,
    // out = function(in) * other, where `kind` is the function and `other` is optional.
    // TT_CLAMPED first keeps `in` below `limit`, and `other` within it on both sides. TT_CAPPED also
    // multiplies by `in` capped softly at `limit`, and caps `other` at `bound`.
    TT_ACTIVATE,
    // out = in + other * scale.
    TT_ADD,
    // out = in * scale * weight * other, where the last two are single numbers and optional.
    // Under TT_BY_FEATURE `weight` has a number for each column.
    TT_SCALE,
    // Multiplies `out` in place by the scale of its position.
    TT_SCALE_BY_POSITION,
    // Turns `out` in place by the angles of its position, of which a token has `count`.
    // Under TT_GIVEN_ANGLES they are those in `in`.
    TT_ROTATE,
    // out = the cosines of the token's `count` angles, and then their sines.
    TT_ANGLES,
    // Writes the keys `in` and the values `other` to the cache. Only pages take two widths.
    TT_STORE,
    // Picks the largest of the scores `in`. `out` gets their numbers and then their softmax, over
    // the scores that `kind` says, times each one's entry in `weight` if any. Both lie in TT_WIDE.
    TT_ROUTE,
    // Picks as TT_ROUTE does, by the scores `in` plus the optional biases `weight`, which it sums in
    // `other`. Only the `count` best groups of `in` take part, each ranked by the sum of its `kind`
    // best. A pick's share is its score times `scale`, and unless `limit` is 0, over the sum of
    // `limit` and the picked scores. TT_SOFTMAX first replaces the scores by their softmax.
    TT_PICK,
    // out = scale * the sum of the groups of `in`, each times its number in `other` if any.
    TT_COLLAPSE,
    // Each group of `out` is that of `in`, plus `other` times its number in `third`. If a square
    // follows those numbers, the group's column of it weighs all groups of `in` instead.
    TT_SPREAD,
    // Turns `out`, in TT_WIDE, into the numbers of those two ops for `count` groups. Its three parts
    // are multiplied by `second`, and `weight` is added. The first becomes sigmoid + limit, the next
    // 2 * sigmoid, and the square's softmax goes through `kind` rounds of Sinkhorn's iteration.
    TT_BALANCE,
    // Rounds `in` for the products that follow it.
    TT_ROUND,
    // out = weight @ in + bias.
    TT_PRODUCT,
    // out += scale * second @ weight @ in, by way of `other`, which lies in TT_WIDE.
    TT_LOW_RANK,
    // The queries `in` attend to `count` heads of the cache. Scores are multiplied by `scale`, and
    // capped softly at `limit` unless it is 0. `weight` optionally holds a sink for each head.
    // With `other`, the cache is latent and in pages: its keys serve as the values too, and what it
    // holds in their place are further features of the keys, which the queries' `other` meet.
    // There may be no such features. Under TT_PICKED a row sees only its `kind` picks.
    TT_ATTEND,
    // Tokens come in groups of `count`. For a group's last, `out` is the mean of the group's first
    // `kind` columns of `in`, and then the other columns of its first token. With `weight`, those
    // others are gates: the mean is weighted by their softmax, after that bias for each place.
    TT_POOL,
    // Keeps the `other` of a group's last token as the group's key. A row picks the tokens of the
    // `kind` whole groups that score best, and those after the last whole group. A score is the sum
    // of relu(query . key) over the queries `in`, each times its number in `third` if any. `out` is
    // room to work in, in TT_WIDE: TT_SCORED_KEYS + 1 + 2 * kind columns.
    TT_INDEX,
    // Each group of `in` has `count` rows of `weight`. out = in @ the first of them, in TT_WIDE.
    TT_ABSORB,
    // The same rows, of which this takes the last: out = those @ in.
    TT_EXPAND,
    // out = silu(the last `count` values of each column of `in`, weighted), plus the bias within.
    // TT_LINEAR leaves the silu out.
    TT_CONVOLVE,
    // The gated delta rule. `in` is the queries and then the keys, `other` the values, and `third`
    // the write gates and then the decay gates. `weight` is the log rates and `second` their biases.
    // Under TT_BY_FEATURE `third` is one group, with a decay gate and a bias for each feature of each
    // key, and unless `bound` is 0 the log of a decay is bound * sigmoid(rate * gate).
    TT_DELTA_RULE,
    // Mamba-2's scan. `in` is each group's B and then each one's C, `other` the heads' inputs, and
    // `third` their time steps. `weight` is the log rates, `second` the steps' biases, and the next D.
    TT_SCAN,
    // out = the weighted sum of what the experts make of `in` that the route `other` names. Both
    // `out` and `other` lie in TT_WIDE. The stacks of `count` experts are `weight` (the gates, then
    // the ups) and the next, and their optional biases are `second` and the next. `kind` is the
    // function. With a `limit`, gates and ups alternate and are clamped to it, and an expert's
    // hidden value is function(gate * scale) / scale * (up + 1). That is TT_USUAL. TT_CLAMPED and
    // TT_CAPPED are as for TT_ACTIVATE, TT_UNGATED has no ups, and under TT_SCALES_INPUT a pick's
    // share multiplies what goes into its expert, and not what comes out.
    TT_EXPERTS,
    // out = the row of `weight`, which is in one piece, that the pass picks for each token.
    // Without a weight it is that row of `in`, which lies in TT_X.
    TT_GATHER,
    TT_OPS
};
enum { TT_OVER_PICKED, TT_OVER_ALL, TT_SOFTMAXES };
enum { TT_IDENTITY, TT_SILU, TT_SIGMOID, TT_GELU, TT_GELU_TANH, TT_RELU, TT_RELU2, TT_ROOT_SOFTPLUS, TT_FUNCTIONS };
// Variants of ops. Each op names those that it has.
enum { TT_USUAL, TT_CLAMPED, TT_CAPPED, TT_UNGATED, TT_SCALES_INPUT, TT_BY_FEATURE, TT_LINEAR, TT_SOFTMAX, TT_PICKED, TT_GIVEN_ANGLES };
// Which features turn together, and whether the angles are given for each or once for both.
// TT_PARTED moves the even features to the first half, and then turns as TT_HALVES_ONCE.
enum { TT_HALVES, TT_HALVES_ONCE, TT_NEIGHBOURS, TT_NEIGHBOURS_ONCE, TT_PARTED, TT_ROTATIONS };
enum { TT_SEE_ALL, TT_SEE_EARLIER, TT_SEE_WHERE_TRUE, TT_ADD_TO_SCORES };
enum { TT_MOST_HEAD_WIDTH = 512, TT_MOST_TAPS = 4, TT_TILE_KEYS = 64, TT_MOST_TREE_ROWS = 64 };
// The groups of TT_PICK, and the features that a latent cache has beside the latent.
enum { TT_MOST_GROUPS = 64, TT_MOST_BESIDE_LATENT = 128 };
// The groups of TT_COLLAPSE, the tokens of a group of TT_POOL, and the keys that TT_INDEX scores at once.
enum { TT_MOST_STREAMS = 8, TT_MOST_POOLED = 128, TT_SCORED_KEYS = 1024 };

typedef struct {
    int64_t code, kind, count;
    tt_span out, in, other, third;
    int64_t weight, second;  // Numbers of weights, or TT_NONE. `second` is mostly the bias.
    double scale, limit;     // A norm's epsilon is its `limit`.
    int64_t form;
    double bound;
} tt_op;

typedef struct {
    int64_t kernel;
    const tt_op* ops;
    int64_t op_count;
    // A vector is a float matrix of one row. A matrix that is not in one piece has no data.
    const tt_matrix* weights;
    tt_chunks* const* chunks;  // Null, or for each weight null or its chunks.
    int64_t weight_count;
    int64_t cols[TT_BUFFERS];
} tt_program;

// [batch, positions, count], from the position of the cache's `past` on. Here and below, strides
// count elements.
typedef struct {
    const uint8_t *cos, *sin;
    int64_t dtype, batch_stride, positions;
} tt_angles;

// [batch, positions] in fp32, from the same position on.
typedef struct {
    const uint8_t* data;
    int64_t batch_stride, positions;
} tt_scales;

// [batch, heads, tokens, length], of bytes or floats. Under TT_SEE_EARLIER a token sees `window`
// positions, its own included, or all if that is 0. If positions come in runs of `chunk`, it sees
// none before its own run; the cache's token 0 then has position `origin`.
typedef struct {
    int64_t kind;
    const uint8_t* data;
    int64_t batch_stride, head_stride, token_stride, window, chunk, origin;
} tt_mask;

// New tokens are stored after `past`. Those from `first` to `length` are attended to, and are the
// columns of a mask. They are rows, as [batch, heads, capacity, width], unless there are `pages`.
typedef struct {
    uint8_t *keys, *values;
    int64_t capacity, past, length;
    // Each has `capacity` tokens, a multiple of TT_TILE_KEYS: see kv_layout.h. One that is only
    // read may be null, and is then the next of `spilled`, which the call's reading brings in.
    uint8_t** pages;
    int64_t page_count, format, first;
    tt_chunk* spilled;
    // The features of a key that pages keep in the tokens' dtype, whatever their format.
    const int64_t* exact;
    int64_t exact_count;
} tt_cache;

// Both states are updated in place. The rows of a tree leave them alone, and note in fp32 what
// `tt_accept` needs to update them.
typedef struct {
    uint8_t* window;  // [batch, cols, taps]: the last inputs of the convolution.
    uint8_t* memory;  // [batch, heads, key width, value width] in fp32. A scan's keys are its inputs.
    uint8_t* noted_inputs;   // [noted_rows, cols]
    uint8_t* noted_changes;  // [noted_rows, heads, key width + value width + decays]: one, or one a feature.
    int64_t noted_rows;
} tt_recurrence;

// What sparse attention has beside its cache, which must be in pages and have all tokens.
typedef struct {
    // A key for each whole group, in the tokens' dtype and without values. Its `past` and `length`
    // follow from the cache's. A tree needs a slot for each of its rows.
    tt_cache keys;
    uint8_t* tail;   // [batch, group, cols]: TT_POOL's inputs since the last whole group, then zeros.
    uint8_t* noted;  // [noted_rows, cols]: those of a tree's rows.
    int64_t noted_rows;
    // [pick_rows, picks]: for each row of a pass, positions in rising order, and then -1. Layers
    // without an indexer have those of an earlier one.
    int32_t* picks;
    int64_t pick_rows;
} tt_index;

// What one layer has of one sequence. What its ops do not use may be zeros.
typedef struct {
    tt_angles angles;
    tt_mask mask;
    tt_cache cache;
    tt_recurrence recurrence;
    tt_scales scales;
    tt_index index;
} tt_context;

// Some rows of one sequence. Or of `batch` sequences, one after another, that share their pages.
typedef struct {
    int64_t batch, tokens;
    // The tokens that it has gained since its contexts were written. So a caller writes those once
    // for many passes, and then only counts. This needs TT_SEE_EARLIER.
    int64_t advanced;
    // Null if each row follows the one before. Otherwise the rows are a tree of guesses, and each
    // follows this earlier row, or with -1 the cache. A row's position is one after its parent's, and it
    // has the bits that it would have if its ancestors were all the rows.
    const int64_t* parents;
    int64_t known;     // How many rows of the tree earlier passes have run. The others are `tokens`.
    int64_t accepted;  // For `tt_accept`: the row that stays, with its ancestors.
    const tt_context* contexts;  // By layer.
    int64_t context_count;
} tt_sequence;

// The rows of all these sequences, one after another.
typedef struct {
    int64_t dtype;
    const tt_sequence* sequences;
    int64_t sequence_count;
    uint8_t* workspace;  // Starts with the rows of TT_ROW, and carries results from op to op.
    int64_t workspace_bytes;
} tt_batch;

// One run of a program.
typedef struct {
    const tt_program* program;
    const tt_batch* batch;
    int64_t layer;     // Which of a sequence's contexts it has, or TT_NONE.
    uint8_t *x, *out;  // Contiguous. A block's may be the same.
    tt_floats extra;
    const int64_t* picks;  // For TT_GATHER, one for each row.
    int64_t x_rows;        // How many rows of `x` there are to pick from.
} tt_pass;

// Is told, on the calling thread, when a call turns to a matrix or from it. The weights of all the
// passes are numbered as one list.
enum { TT_GOES_ON, TT_WAITS, TT_COMPUTES };
typedef void (*tt_observer)(int64_t event, int64_t weight);

// The workspace for `tokens` in all; negative if the program or the sizes are not valid.
TT_EXPORT int64_t tt_workspace_bytes(const tt_program*, int64_t dtype, int64_t tokens);
// Checks every pass, and then runs them one after another, reading ahead through all of them.
// The reading may be null if no chunk is on disk, and the observer always.
TT_EXPORT int32_t tt_run(const tt_pass* passes, int64_t count, tt_reading*, tt_observer);
// After those passes, leaves each sequence that is a tree as if only its accepted rows had run.
TT_EXPORT int32_t tt_accept(const tt_pass* passes, int64_t count);

#ifdef __cplusplus
}
#endif
