// Summing what the picked experts of a mixture give.
#pragma once

#include "feed.h"
#include "op_kernels.h"

namespace tt {

int64_t experts_workspace_bytes(const tt_program&, const tt_op&, int64_t tokens);

// Gives a status.
int32_t run_experts(const KernelSet&, const Frame&, const tt_op&, uint8_t* workspace, const Feed&);

}  // namespace tt
