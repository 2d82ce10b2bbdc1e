// Picking each token's experts.
#pragma once

#include "op_kernels.h"

namespace tt {

// TT_ROUTE or TT_PICK.
void route(const KernelSet&, const Frame&, const tt_op&, int64_t token);

static inline float* wide_row(const Frame& frame, const tt_span& span, int64_t token) {
    return reinterpret_cast<float*>(element(rows_of(frame, span), token, 0));
}

// TT_ACTIVATE with the function and form of `like`, for one row. `other` is optional, and it and
// `out` are fp32.
void map_row(const KernelSet&, Frame, const tt_op& like, const tt_floats& in, void* other, void* out, int64_t cols);

constexpr tt_op kCopy = {};
static_assert(kCopy.kind == TT_IDENTITY && kCopy.form == TT_USUAL);

}  // namespace tt
