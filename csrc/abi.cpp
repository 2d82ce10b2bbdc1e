// The entry points: each checks its call before any memory is touched.
#include <cstdlib>

#include "block.h"
#include "products.h"
#include "threads.h"

using namespace tt;

namespace {

// Larger than any address space, and small enough that no later sum or small multiple overflows.
constexpr int64_t kLimit = int64_t(1) << 56;
constexpr int64_t kStepWeights = 1 << 15;

// a * b, or -1 if either is negative or anything passes the limit.
int64_t product(int64_t a, int64_t b) {
    int64_t result;
    bool bad = a < 0 || b < 0 || a > kLimit || b > kLimit || __builtin_mul_overflow(a, b, &result);
    return bad || result > kLimit ? -1 : result;
}

bool is_float(int64_t dtype) { return dtype == TT_FP32 || is_plain(dtype); }

bool valid(const tt_matrix& matrix) {
    int64_t weights = product(matrix.rows, matrix.cols), nbytes = -1;
    if (weights < 0) return false;
    if (is_plain(matrix.format)) nbytes = product(weights, 2);
    if (is_packed(matrix.format)) {
        nbytes = product(divide_up(matrix.rows, kPanel), panel_bytes(matrix.format, matrix.cols));
    }
    return nbytes >= 0 && nbytes == matrix.nbytes && (matrix.data || nbytes == 0);
}

bool valid_input(const tt_floats& floats, int64_t rows, int64_t cols) {
    int64_t count = product(rows, cols);
    if (count < 0 || !is_float(floats.dtype)) return false;
    return count == 0 || (floats.data && product(rows - 1, floats.row_stride) >= 0 &&
                          product(cols - 1, floats.col_stride) >= 0);
}

bool valid_output(const tt_floats& floats, int64_t rows, int64_t cols) {
    return valid_input(floats, rows, cols) && floats.col_stride == 1 &&
           (rows <= 1 || floats.row_stride >= cols);
}

bool valid(const tt_vector& vector) { return !vector.data || is_float(vector.dtype); }

// Keeps every product of a few sizes far from overflow.
bool is_size(int64_t size) { return size > 0 && size <= 1 << 24; }

bool valid_sizes(const tt_block& block, int64_t dtype, int64_t tokens) {
    return find_kernels(block.kernel) && is_float(dtype) && is_size(tokens) &&
           is_size(block.width) && is_size(block.inner_width) && is_size(block.heads) &&
           is_size(block.kv_heads) && block.heads % block.kv_heads == 0 &&
           is_size(block.head_width) && block.head_width <= TT_MOST_HEAD_WIDTH &&
           block.head_width % 2 == 0 && is_size(block.heads * block.head_width);
}

bool valid(const tt_block& block, const tt_pass& pass) {
    if (!is_size(pass.batch) || !is_size(pass.tokens) ||
        !valid_sizes(block, pass.dtype, pass.batch * pass.tokens)) {
        return false;
    }
    bool good = block.norms[0].data && block.norms[1].data;
    for (const tt_vector& norm : block.norms) good &= valid(norm);
    for (const tt_vector& bias : block.biases) good &= valid(bias);
    for (int64_t format : block.formats) good &= is_packed(format);
    int64_t cached = product(pass.batch * block.kv_heads * block.head_width, pass.capacity);
    bool has_mask = pass.mask_kind == TT_SEE_WHERE_TRUE || pass.mask_kind == TT_ADD_TO_SCORES;
    return good && pass.x && pass.out && pass.keys && pass.values && !pass.cos == !pass.sin &&
           product(pass.batch, pass.angle_batch_stride) >= 0 && cached >= 0 && pass.past >= 0 &&
           pass.past <= pass.capacity - pass.tokens &&
           (has_mask ? pass.mask && product(pass.batch, pass.mask_batch_stride) >= 0 &&
                           product(block.heads, pass.mask_head_stride) >= 0 &&
                           product(pass.tokens, pass.mask_token_stride) >= 0
                     : pass.mask_kind == TT_SEE_ALL || pass.mask_kind == TT_SEE_EARLIER) &&
           pass.workspace &&
           pass.workspace_bytes >= workspace_bytes(block, pass.dtype, pass.batch * pass.tokens);
}

bool valid(const tt_block& block, const tt_steps& steps) {
    if (steps.first < 0 || steps.first > steps.end || steps.end > TT_STEPS) return false;
    if (!steps.piece) {
        for (int64_t step = steps.first; step < steps.end; ++step) {
            if (product_of(step) >= 0 && !block.matrices[product_of(step)]) return false;
        }
        return true;
    }
    if (steps.end != steps.first + 1 || product_of(steps.first) < 0) return false;
    tt_matrix whole = matrix_of(block, product_of(steps.first));
    return valid(tt_matrix{steps.piece, steps.piece_bytes, whole.format, steps.rows, whole.cols}) &&
           steps.first_row >= 0 && steps.first_row <= whole.rows - steps.rows;
}

}  // namespace

int32_t tt_abi_version() { return TT_ABI_VERSION; }

const char* tt_kernel_name(int64_t kernel) {
    const KernelSet* kernels = find_kernels(kernel);
    return kernels ? kernels->name : nullptr;
}

void tt_use_threads(tt_parallel_for run, tt_thread_count count) { use_threads(run, count); }

int32_t tt_quantize(const tt_quantize_call* call, double* sums) {
    const KernelSet* kernels = find_kernels(call->kernel);
    const tt_matrix& matrix = call->matrix;
    if (!kernels || !valid(matrix) || is_plain(matrix.format) ||
        !valid_input(call->values, matrix.rows, matrix.cols) || call->trial_count < 0 ||
        (call->trial_count && !call->trials) || call->reach < 0 || call->reach > UINT8_MAX) {
        return TT_BAD_CALL;
    }
    sums[0] = sums[1] = 0;
    if (matrix.nbytes == 0) return TT_OK;
    // Summed afterwards and in order, so that the totals do not depend on the threads.
    int64_t panels = divide_up(matrix.rows, kPanel);
    auto* parts = static_cast<SquaredSums*>(std::malloc(size_t(panels) * sizeof(SquaredSums)));
    if (!parts) return TT_NO_MEMORY;
    share(panels, divide_up(kStepWeights / kPanel, matrix.cols), [&](int64_t begin, int64_t end) {
        for (int64_t p = begin; p < end; ++p) parts[p] = kernels->quantize_panel(*call, p);
    });
    for (int64_t p = 0; p < panels; ++p) {
        sums[0] += parts[p].error;
        sums[1] += parts[p].norm;
    }
    std::free(parts);
    return TT_OK;
}

int32_t tt_unpack(const tt_unpack_call* call) {
    const KernelSet* kernels = find_kernels(call->kernel);
    const tt_matrix& matrix = call->matrix;
    if (!kernels || !valid(matrix) || is_plain(matrix.format) ||
        !valid_output(call->out, call->count, matrix.cols) ||
        (!call->indices && call->count != matrix.rows)) {
        return TT_BAD_CALL;
    }
    int64_t step = divide_up(kStepWeights, most(matrix.cols, 1));
    if (!call->indices) {
        if (matrix.nbytes == 0) return TT_OK;
        share(matrix.rows, divide_up(step, kPanel) * kPanel, [&](int64_t begin, int64_t end) {
            kernels->unpack_rows(matrix, begin, end - begin, call->out, begin);
        });
        return TT_OK;
    }
    // Each index is checked as it is used, since another thread may be writing the indices.
    bool outside = false;
    share(call->count, step, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
            int64_t row = load<int64_t>(call->indices + i * 8);
            if (row < 0 || row >= matrix.rows) {
                __atomic_store_n(&outside, true, __ATOMIC_RELAXED);
            } else {
                kernels->unpack_rows(matrix, row, 1, call->out, i);
            }
        }
    });
    return outside ? TT_BAD_INDEX : TT_OK;
}

int32_t tt_linear(const tt_linear_call* call) {
    const KernelSet* kernels = find_kernels(call->kernel);
    const tt_matrix& matrix = call->matrix;
    if (!kernels || !valid(matrix) || !valid_input(call->x, call->tokens, matrix.cols) ||
        !valid_output(call->out, call->tokens, matrix.rows) ||
        (call->bias && !is_float(call->bias_dtype))) {
        return TT_BAD_CALL;
    }
    return linear(*kernels, *call) ? TT_OK : TT_NO_MEMORY;
}

int64_t tt_workspace_bytes(const tt_block* block, int64_t dtype, int64_t tokens) {
    return valid_sizes(*block, dtype, tokens) ? workspace_bytes(*block, dtype, tokens) : -1;
}

int32_t tt_run_block(const tt_block* block, const tt_pass* pass, const tt_steps* steps) {
    if (!valid(*block, *pass) || !valid(*block, *steps)) return TT_BAD_CALL;
    run_block(*find_kernels(block->kernel), *block, *pass, *steps);
    return TT_OK;
}
