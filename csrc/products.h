// Matrix products on the thread pool, for callers inside the library. Sizes are trusted.
#pragma once

#include "kernels.h"
#include "threads.h"

namespace tt {

struct Product {
    tt_matrix matrix;
    Output output;
};

// How many tokens make a step of shared work.
int64_t token_step(int64_t cols);

// Slabs are of equal size, so that no last few tokens pay for a whole pass over the weights.
int64_t slab_tokens(int64_t tokens, int64_t token_bytes, int64_t group);

// `room` holds tokens * divide_up(cols, kInputBlock) blocks; `tokens` is 1 to kMostTokens.
Rounded rounded_in(const KernelSet&, RoundedBlock* room, int64_t tokens, int64_t cols);

// Shares `work(token)` in whole groups, or two threads would write the same cache lines.
template <class Work>
static inline void each_token(const Rounded& x, Work work) {
    int64_t step = divide_up(token_step(x.blocks * kInputBlock), x.group) * x.group;
    share(x.tokens, step, [&](int64_t begin, int64_t end) {
        for (int64_t token = begin; token < end; ++token) work(token);
    });
}

// How many panels of a packed matrix make a step of shared work.
int64_t packed_step(const KernelSet&, int64_t cols, int64_t tokens);

// What thread `rank` of so many will read first in `multiply`, for few tokens.
Reads first_reads(const tt_matrix* const* matrices, int count, int64_t rank, int64_t threads);

// Multiplies packed matrices that share an input, which the same kernels have rounded.
void multiply(const KernelSet&, const Rounded& x, const Product* products, int count);

// Any format and any number of tokens, in slabs. False if there is no memory for one slab.
bool linear(const KernelSet&, const tt_linear_call&);

// The same for `out += x @ matrix`, in a packed format.
bool add_transposed(const KernelSet&, const tt_transposed_call&);

}  // namespace tt
