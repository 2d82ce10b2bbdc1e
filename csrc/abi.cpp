// The entry points: each checks its call before any memory is touched.
#include <cstdlib>
#include <mutex>

#include "checks.h"
#include "products.h"
#include "threads.h"

using namespace tt;

namespace {

constexpr int64_t kStepWeights = 1 << 15;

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

}  // namespace

Codebook tt::codebooks[kCodebookFormats];

int32_t tt_abi_version() { return TT_ABI_VERSION; }

const char* tt_kernel_name(int64_t kernel) {
    const KernelSet* kernels = find_kernels(kernel);
    return kernels ? kernels->name : nullptr;
}

void tt_use_threads(tt_parallel_for run, tt_thread_count count) { use_threads(run, count); }

int32_t tt_set_codebook(int64_t format, const uint8_t* data, int64_t nbytes) {
    int64_t entry_bytes = 0;
    with_grid(format, [&](auto grid) {
        if constexpr (grid.kCodes == Codes::kCodebook) entry_bytes = 2 * grid.kEntries;
    });
    if (!entry_bytes || !data || nbytes != kTableLevels + entry_bytes) return TT_BAD_CALL;
    static std::mutex lock;
    std::lock_guard guard(lock);
    Codebook& book = codebook_of(format);
    if (book.is_set) return TT_OK;  // Another thread may be reading it.
    for (int offset = 0; offset <= 128; offset += Codebook::kOffsetStep) {
        uint8_t* moved = book.levels[offset / Codebook::kOffsetStep];
        for (int i = 0; i < kTableLevels; ++i) moved[i] = uint8_t(data[i] + offset);
    }
    std::memcpy(book.entries, data + kTableLevels, size_t(entry_bytes));
    for (int i = 0; i < 256; ++i) {
        book.entry_bytes[0][i] = uint8_t(book.entries[i]);
        book.entry_bytes[1][i] = uint8_t(book.entries[i] >> 8);
    }
    book.is_set = true;
    return TT_OK;
}

int32_t tt_quantize(const tt_quantize_call* call, double* sums) {
    const KernelSet* kernels = find_kernels(call->kernel);
    const tt_matrix& matrix = call->matrix;
    if (!kernels || !valid(matrix) || !has_quantizer(matrix.format) ||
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

int32_t tt_convert_moments(const tt_moments_call* call) {
    const KernelSet* kernels = find_kernels(call->kernel);
    if (!kernels || product(call->rows, call->cols) <= 0 || !call->data || !call->values ||
        call->nbytes != call->rows * (call->cols + 2 * divide_up(call->cols, kMomentBlock))) {
        return TT_BAD_CALL;
    }
    share(call->rows, divide_up(kStepWeights, call->cols), [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) kernels->convert_moments(*call, row);
    });
    return TT_OK;
}

int32_t tt_unpack(const tt_unpack_call* call) {
    const KernelSet* kernels = find_kernels(call->kernel);
    const tt_matrix& matrix = call->matrix;
    if (!kernels || !valid(matrix) || !has_grid(matrix.format) ||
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

int32_t tt_add_transposed(const tt_transposed_call* call) {
    const KernelSet* kernels = find_kernels(call->kernel);
    const tt_matrix& matrix = call->matrix;
    if (!kernels || !valid(matrix) || !has_grid(matrix.format) || call->out.dtype != TT_FP32 ||
        !valid_input(call->x, call->tokens, matrix.rows) ||
        !valid_output(call->out, call->tokens, matrix.cols)) {
        return TT_BAD_CALL;
    }
    return add_transposed(*kernels, *call) ? TT_OK : TT_NO_MEMORY;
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
