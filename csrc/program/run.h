// Runs a program's ops on the thread pool. Sizes are trusted.
#pragma once

#include "op_kernels.h"

namespace tt {

int64_t workspace_bytes(const tt_program&, int64_t dtype, int64_t tokens);

// False if there is no memory left.
bool run_ops(const KernelSet&, const tt_pass&, const tt_part&);

}  // namespace tt
