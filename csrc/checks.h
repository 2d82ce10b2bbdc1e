// Checks of sizes that the entry points share.
#pragma once

#include "layout.h"

namespace tt {

// Larger than any address space, and small enough that no later sum or small multiple overflows.
constexpr int64_t kLimit = int64_t(1) << 56;

// a * b, or -1 if either is negative or anything passes the limit.
static inline int64_t product(int64_t a, int64_t b) {
    int64_t result;
    bool bad = a < 0 || b < 0 || a > kLimit || b > kLimit || __builtin_mul_overflow(a, b, &result);
    return bad || result > kLimit ? -1 : result;
}

static inline bool is_float(int64_t dtype) { return dtype == TT_FP32 || is_plain(dtype); }

static inline bool valid(const tt_matrix& matrix) {
    int64_t weights = product(matrix.rows, matrix.cols), nbytes = -1;
    if (weights < 0) return false;
    const Halves halves(matrix.format);
    if (halves.panels > 0 && matrix.rows % (2 * kPanel * halves.panels)) return false;
    for (int64_t format : halves.formats) {
        if (has_codebook(format) && !codebook_of(format).is_set) return false;
    }
    if (is_plain(matrix.format)) nbytes = product(weights, 2);
    if (is_packed(matrix.format)) {
        nbytes = product(divide_up(matrix.rows, kPanel), panel_bytes(matrix.format, matrix.cols));
    }
    return nbytes >= 0 && nbytes == matrix.nbytes && (matrix.data || nbytes == 0);
}

}  // namespace tt
