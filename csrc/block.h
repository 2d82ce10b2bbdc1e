// A decoder block, step by step on the thread pool. Sizes are trusted.
#pragma once

#include "kernels.h"

namespace tt {

// The number of the matrix that a step multiplies by, or -1.
int product_of(int64_t step);

// That matrix, without its size in bytes.
tt_matrix matrix_of(const tt_block&, int product);

int64_t workspace_bytes(const tt_block&, int64_t dtype, int64_t tokens);

void run_block(const KernelSet&, const tt_block&, const tt_pass&, const tt_steps&);

}  // namespace tt
