#include "products.h"

#include <cstdlib>

namespace tt {
namespace {

// A slab of activations is read once for every few rows, so it should stay in the L2 cache.
constexpr int64_t kSlabBytes = 800 << 10;
// Each slab reads and unpacks the weights again, which takes this many tokens to pay for.
constexpr int64_t kFewestSlabTokens = 96;
constexpr int64_t kMostSlabBytes = 3 << 20;
// A matrix of this size would not stay in the caches, and only drives everything else out.
constexpr int64_t kUncachedBytes = 24 << 20;

// What a waiting thread may fetch ahead, and its L2 cache still holds.
constexpr int64_t kFetchedBytes = 384 << 10;

// A step of shared work takes some microseconds: more than it costs to hand over.
constexpr int64_t kStepActivations = 1 << 14;
constexpr int64_t kStepWeights = 1 << 17;

int64_t panel_step(int64_t cols, int64_t tokens) {
    return divide_up(kStepWeights / kPanel / divide_up(tokens, 4), most(cols, 1));
}

void multiply_plain(const KernelSet& kernels, const tt_matrix& matrix, const tt_floats& x,
                    const Widened& widened, const Output& output) {
    share(widened.tokens, token_step(matrix.cols), [&](int64_t begin, int64_t end) {
        for (int64_t t = begin; t < end; ++t) kernels.widen_token(x, matrix.cols, t, widened);
    });
    share(divide_up(matrix.rows, kPanel), panel_step(matrix.cols, 4 * widened.tokens),
          [&](int64_t begin, int64_t end) {
              kernels.multiply_plain(matrix, widened, output, begin, end);
          });
}

}  // namespace

int64_t token_step(int64_t cols) { return divide_up(kStepActivations, most(cols, 1)); }

int64_t slab_tokens(int64_t tokens, int64_t token_bytes, int64_t group) {
    int64_t limit = most(kSlabBytes / token_bytes, kFewestSlabTokens);
    limit = most(1, least(least(limit, kMostSlabBytes / token_bytes), kMostTokens));
    if (tokens <= limit) return tokens;
    int64_t even = divide_up(tokens, divide_up(tokens, limit));
    return least(limit, divide_up(even, group) * group);
}

Rounded rounded_in(const KernelSet& kernels, RoundedBlock* room, int64_t tokens, int64_t cols) {
    int64_t group = tokens <= kernels.direct_tokens ? tokens : kernels.tile_tokens;
    const int64_t blocks = divide_up(cols, kInputBlock);
    auto* data = reinterpret_cast<InputBlock*>(room);
    return {data, reinterpret_cast<Outlier*>(data + tokens * blocks), tokens, blocks, group, false};
}

int64_t packed_step(const KernelSet& kernels, int64_t cols, int64_t tokens) {
    int64_t unit = tokens <= kernels.direct_tokens ? kStreams : kernels.tile_panels;
    return divide_up(panel_step(cols, tokens), unit) * unit;
}

Reads first_reads(const tt_matrix* const* matrices, int count, int64_t rank, int64_t threads) {
    int64_t total = 0;
    for (int i = 0; i < count; ++i) total += matrices[i]->nbytes;
    int64_t at = total * rank / threads, i = 0;
    for (; i < count - 1 && at >= matrices[i]->nbytes; ++i) at -= matrices[i]->nbytes;
    // Its panels lie in turn in the first and in the second half.
    const int64_t nbytes = matrices[i]->nbytes, own = least(least(nbytes - at, total / threads), kFetchedBytes);
    const uintptr_t start = reinterpret_cast<uintptr_t>(matrices[i]->data) + uintptr_t(at / kStreams);
    return {{start, start + uintptr_t(nbytes / kStreams)}, own / kStreams};
}

void multiply(const KernelSet& kernels, const Rounded& x, const Product* products, int count) {
    int64_t step = packed_step(kernels, products->matrix.cols, x.tokens);
    // The matrices' panels count on from one to the next, each starting at a whole step.
    auto span = [&](int i) { return divide_up(products[i].matrix.rows, kPanel * step) * step; };
    int64_t total = 0;
    for (int i = 0; i < count; ++i) total += span(i);
    share(total, step, [&](int64_t begin, int64_t end) {
        for (int i = 0; i < count; begin -= span(i), end -= span(i), ++i) {
            const auto& [matrix, output] = products[i];
            int64_t first = most(begin, 0), last = least(end, divide_up(matrix.rows, kPanel));
            if (first < last) kernels.multiply_packed(matrix, x, output, first, last);
        }
    });
}

bool linear(const KernelSet& kernels, const tt_linear_call& call) {
    const tt_matrix& matrix = call.matrix;
    if (call.tokens == 0 || matrix.rows == 0) return true;
    bool plain = is_plain(matrix.format);
    // Tokens an odd number of blocks apart fall in different cache sets.
    int64_t blocks = divide_up(matrix.cols, kInputBlock) | 1;
    int64_t token_bytes =
        blocks * int64_t(plain ? kInputBlock * sizeof(float) : sizeof(RoundedBlock));
    int64_t slab = slab_tokens(call.tokens, token_bytes, kernels.tile_tokens);
    // Aligned by hand: glibc's aligned allocations fragment its heap, which then keeps growing.
    void* memory = std::malloc(size_t(slab * token_bytes) + 63);
    if (!memory) return false;
    void* room = static_cast<uint8_t*>(memory) + (-reinterpret_cast<uintptr_t>(memory) & 63);

    for (int64_t first = 0; first < call.tokens; first += slab) {
        int64_t tokens = least(slab, call.tokens - first);
        tt_floats x = call.x;
        if (matrix.cols) x.data = element(call.x, first, 0);
        Output output{call.out, call.bias, call.bias_dtype};
        output.out.data = element(call.out, first, 0);
        if (plain) {
            Widened widened{static_cast<float*>(room), tokens, blocks * kInputBlock};
            multiply_plain(kernels, matrix, x, widened, output);
        } else {
            auto* into = static_cast<RoundedBlock*>(room);
            Rounded rounded = rounded_in(kernels, into, tokens, matrix.cols);
            each_token(rounded, [&](int64_t t) { kernels.round_token(x, matrix.cols, t, rounded); });
            rounded.spares_caches = matrix.nbytes >= kUncachedBytes && streams_at_full_speed();
            Product product{matrix, output};
            multiply(kernels, rounded, &product, 1);
        }
    }
    std::free(memory);
    return true;
}

bool add_transposed(const KernelSet& kernels, const tt_transposed_call& call) {
    const tt_matrix& matrix = call.matrix;
    if (call.tokens == 0 || matrix.nbytes == 0) return true;
    constexpr int64_t run = kMostBoundedBlocks * kInputBlock;
    const int64_t group = kernels.tile_tokens, size = panel_bytes(matrix.format, matrix.cols);
    const int64_t token_bytes = kMostBoundedBlocks * sizeof(BoundedBlock);
    const int64_t slab = slab_tokens(call.tokens, token_bytes, group);
    auto* room = static_cast<BoundedBlock*>(std::malloc(size_t((slab + group) * token_bytes)));
    if (!room) return false;

    for (int64_t first = 0; first < call.tokens; first += slab) {
        tt_floats x = call.x, out = call.out;
        out.data = element(call.out, first, 0);
        for (int64_t row = 0; row < matrix.rows; row += run) {
            const int64_t rows = least(run, matrix.rows - row);
            tt_matrix part{matrix.data + row / kPanel * size, divide_up(rows, kPanel) * size,
                           matrix.format, rows, matrix.cols};
            Bounded bounded{room, least(slab, call.tokens - first), divide_up(rows, kInputBlock)};
            x.data = element(call.x, first, row);
            int64_t step = divide_up(token_step(rows), group) * group;
            share(bounded.tokens, step, [&](int64_t begin, int64_t end) {
                for (int64_t t = begin; t < end; ++t) kernels.bound_token(x, rows, t, bounded);
            });
            step = divide_up(panel_step(rows, bounded.tokens), kTile / kPanel);
            share(divide_up(matrix.cols, kTile), step, [&](int64_t begin, int64_t end) {
                kernels.multiply_transposed(part, bounded, out, begin, end);
            });
        }
    }
    std::free(room);
    return true;
}

}  // namespace tt
