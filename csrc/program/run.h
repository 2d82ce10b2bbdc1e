// Runs a program's ops on the thread pool. Sizes are trusted.
#pragma once

#include "feed.h"
#include "op_kernels.h"

namespace tt {

int64_t workspace_bytes(const tt_program&, int64_t dtype, int64_t tokens);

// Gives a status.
int32_t run_passes(const tt_pass* passes, int64_t count, tt_reading*, tt_observer);

void accept_trees(const tt_pass&);

}  // namespace tt
