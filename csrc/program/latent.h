// The two products that let attention work on a latent cache, without making its keys and values.
#pragma once

#include "op_kernels.h"

namespace tt {

// TT_ABSORB or TT_EXPAND, as far as `piece` goes, which is the weight from `first_row` on.
// Pieces come in their order, and no bit depends on where they are cut.
void multiply_by_head(const KernelSet&, const Frame&, const tt_op&, const tt_matrix& piece, int64_t first_row);

}  // namespace tt
