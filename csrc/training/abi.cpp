// The entry points of training's ops: each checks its call before any memory is touched.
#include <cstdlib>

#include "../checks.h"
#include "../products.h"
#include "../program/op_kernels.h"
#include "../threads.h"
#include "calls.h"

using namespace tt;

namespace {

bool holds(const tt_floats& floats, int64_t rows, int64_t cols) {
    return floats.data && is_float(floats.dtype) && floats.col_stride == 1 && product(rows, cols) > 0 &&
           product(rows, floats.row_stride) >= 0 && (rows == 1 || floats.row_stride >= cols);
}

template <class... Floats>
bool all_hold(int64_t rows, int64_t cols, const Floats&... floats) {
    return (holds(floats, rows, cols) && ...);
}

template <class Call>
void each_row(const Call& call, void (*kernel)(const Call&, int64_t)) {
    share(call.tokens, token_step(call.cols), [&](int64_t begin, int64_t end) {
        for (int64_t token = begin; token < end; ++token) kernel(call, token);
    });
}

bool is_valid(const tt_attention_call& call) {
    const int64_t rows = product(call.samples, call.tokens), cols = product(call.heads, call.head_cols);
    const int64_t turned = call.turned_cols, apart = call.angle_rows;
    return all_hold(rows, cols, call.query, call.out) && call.logsumexp &&
           all_hold(rows, product(call.kv_heads, call.head_cols), call.key, call.value) &&
           call.heads % call.kv_heads == 0 && turned >= 0 && turned <= call.head_cols && turned % 2 == 0 &&
           (apart == 0 || apart == call.tokens) &&
           (!turned || all_hold(apart ? rows : call.tokens, turned, call.cos, call.sin)) &&
           product(call.samples, call.mask_sample_stride) >= 0 && product(call.tokens, call.mask_query_stride) >= 0 &&
           (!call.gradient.data || all_hold(rows, cols, call.gradient, call.for_query, call.for_key, call.for_value));
}

}  // namespace

extern "C" TT_EXPORT int32_t tt_train_norm(const tt_norm_call* call) {
    const KernelSet* kernels = find_kernels(call->kernel);
    if (!kernels || !all_hold(call->tokens, call->cols, call->x, call->out) || !holds(call->weight, 1, call->cols) ||
        (call->gradient.data && !holds(call->gradient, call->tokens, call->cols))) {
        return TT_BAD_CALL;
    }
    each_row(*call, kernels->training->norm);
    return TT_OK;
}

extern "C" TT_EXPORT int32_t tt_train_gate(const tt_gate_call* call) {
    const KernelSet* kernels = find_kernels(call->kernel);
    const bool is_known = call->function == TT_SILU || call->function == TT_GELU || call->function == TT_GELU_TANH;
    if (!kernels || !is_known || !all_hold(call->tokens, call->cols, call->gate, call->up, call->out) ||
        (call->gradient.data && !all_hold(call->tokens, call->cols, call->gradient, call->up_out))) {
        return TT_BAD_CALL;
    }
    each_row(*call, kernels->training->gate);
    return TT_OK;
}

extern "C" TT_EXPORT int32_t tt_train_mix(const tt_mix_call* call) {
    const KernelSet* kernels = find_kernels(call->kernel);
    const tt_floats& factors = call->factors;
    if (!kernels || !holds(call->x, call->depth, call->cols) || !holds(call->out, call->rows, call->cols) ||
        (call->start.data && !holds(call->start, call->rows, call->cols)) || !factors.data ||
        factors.dtype != TT_FP32 || product(call->rows, factors.row_stride) < 0 ||
        product(call->depth, factors.col_stride) < 0) {
        return TT_BAD_CALL;
    }
    const int64_t across = divide_up(call->cols, kSquare);
    share(divide_up(call->rows, kSquare) * across, 2, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) kernels->training->mix(*call, i / across * kSquare, i % across * kSquare);
    });
    return TT_OK;
}

extern "C" TT_EXPORT int32_t tt_train_narrow(const tt_narrow_call* call) {
    const KernelSet* kernels = find_kernels(call->kernel);
    const tt_matrix& matrix = call->matrix;
    if (!kernels || !matrix.data || !is_float(matrix.format) || !holds(call->x, call->tokens, matrix.cols) ||
        !holds(call->out, call->tokens, matrix.rows) ||
        matrix.nbytes != product(product(matrix.rows, matrix.cols), element_bytes(matrix.format))) {
        return TT_BAD_CALL;
    }
    share(call->tokens, divide_up(token_step(matrix.cols), 4) * 4, [&](int64_t begin, int64_t end) {
        tt_floats x = call->x, out = call->out;
        x.data = element(x, begin, 0), out.data = element(out, begin, 0);
        kernels->ops->multiply_floats(matrix, x, end - begin, Output{out, nullptr, 0}, 0, matrix.rows);
    });
    return TT_OK;
}

extern "C" TT_EXPORT int32_t tt_train_attention(const tt_attention_call* call) {
    const KernelSet* kernels = find_kernels(call->kernel);
    if (!kernels || !is_valid(*call)) return TT_BAD_CALL;
    bool lacks_memory = false;
    share(call->samples * call->heads, 1, [&](int64_t begin, int64_t end) {
        // Aligned by hand: glibc's aligned allocations fragment its heap.
        void* memory = std::malloc(size_t(head_scratch_floats(*call)) * sizeof(float) + 63);
        if (!memory) return __atomic_store_n(&lacks_memory, true, __ATOMIC_RELAXED);
        auto* scratch = reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(memory) + 63) & ~uintptr_t(63));
        for (int64_t i = begin; i < end; ++i) kernels->training->attention(*call, i / call->heads, i % call->heads, scratch);
        std::free(memory);
    });
    return lacks_memory ? TT_NO_MEMORY : TT_OK;
}
