// Matrix products on the thread pool, for callers inside the library. Sizes are trusted.
//
// An input that several matrices share is rounded once:
//
//     Rounded x = round_activations(kernels, hidden, tokens, cols, room);
//     multiply(kernels, query_weight, x, query);
//     multiply(kernels, key_weight, x, key);
#pragma once

#include "kernels.h"

namespace tt {

// `room` holds tokens * divide_up(cols, kBlock) blocks; `tokens` is 1 to kMostTokens.
Rounded round_activations(const KernelSet&, const tt_floats& x, int64_t tokens, int64_t cols,
                          RoundedBlock* room);

// `matrix` is packed, and `x` was rounded by the same kernels.
void multiply(const KernelSet&, const tt_matrix& matrix, const Rounded& x, const Output&);

// Any format and any number of tokens, in slabs. False if there is no memory for one slab.
bool linear(const KernelSet&, const tt_linear_call&);

}  // namespace tt
