// Norms, gates and adapters' products of a block that trains. The arithmetic is in fp32.
#pragma once

#include "../training/calls.h"

namespace tt {
namespace {

TT_INLINE Row row_in(const tt_floats& floats, int64_t row, int64_t col, int64_t cols) {
    return {element(floats, row, col), floats.dtype, cols};
}

void train_norm(const tt_norm_call& call, int64_t token) {
    const int64_t cols = call.cols;
    const Row x = row_in(call.x, token, 0, cols), out = row_in(call.out, token, 0, cols);
    const Row weight = row_in(call.weight, 0, 0, cols);
    const float offset = float(call.offset);
    const float scale = 1 / __builtin_sqrtf(sum_of_squares(x) / float(cols) + float(call.epsilon));
    if (!call.gradient.data) {
        return each_vector(cols, [&](auto at) TT_INLINE_LAMBDA { out.set(at, x[at] * scale * (weight[at] + offset)); });
    }
    const Row gradient = row_in(call.gradient, token, 0, cols);
    Floats sums = {};
    each_vector(cols, [&](auto at) TT_INLINE_LAMBDA {
        sums = multiply_add(gradient[at] * (weight[at] + offset), x[at] * scale, sums);
    });
    const float along = sum_lanes<float>(sums) / float(cols);
    each_vector(cols, [&](auto at) TT_INLINE_LAMBDA {
        out.set(at, (gradient[at] * (weight[at] + offset) - x[at] * scale * along) * scale);
    });
}

// An activation is x times this share, whose derivative is the slope.
struct Share {
    Floats value, slope;
};

TT_INLINE Share share_of(int64_t function, Floats x) {
    if (function == TT_GELU) return {normal_share(x), exponential(x * x * -0.5f) * 0.39894228f};
    const bool is_cubic = function == TT_GELU_TANH;
    const Floats inner = is_cubic ? x * (x * x * 0.0713548163f + 1.59576912f) : x;
    const Floats value = 1.0f / (1.0f + exponential(-inner)), slope = value * (1.0f - value);
    // The exponential is clamped, so the share of a very negative x is not yet 0.
    const auto is_zero = inner < -80.0f;
    return {is_zero ? Floats{} : value,
            is_zero ? Floats{} : is_cubic ? slope * (x * x * 0.214064449f + 1.59576912f) : slope};
}

void train_gate(const tt_gate_call& call, int64_t token) {
    const int64_t cols = call.cols, function = call.function;
    const Row gate = row_in(call.gate, token, 0, cols), up = row_in(call.up, token, 0, cols);
    const Row out = row_in(call.out, token, 0, cols);
    if (!call.gradient.data) {
        return each_vector(cols, [&](auto at) TT_INLINE_LAMBDA {
            const Floats x = gate[at];
            out.set(at, x * share_of(function, x).value * up[at]);
        });
    }
    const Row gradient = row_in(call.gradient, token, 0, cols), up_out = row_in(call.up_out, token, 0, cols);
    each_vector(cols, [&](auto at) TT_INLINE_LAMBDA {
        const Floats x = gate[at], seed = gradient[at];
        const Share share = share_of(function, x);
        out.set(at, seed * up[at] * multiply_add(x, share.slope, share.value));
        up_out.set(at, seed * x * share.value);
    });
}

// Rows of fp32 whose length is a multiple of kSquare.
struct Sheet {
    float* data;
    int64_t cols;

    TT_INLINE float* operator[](int64_t row) const { return data + row * cols; }
    TT_INLINE Sheet from(int64_t row) const { return {(*this)[row], cols}; }
    TT_INLINE Row row(int64_t index, int64_t count) const {
        return {reinterpret_cast<uint8_t*>((*this)[index]), TT_FP32, count};
    }
    TT_INLINE void clear(int64_t rows) const { std::memset(data, 0, size_t(rows * cols) * sizeof(float)); }
};

struct Strided {
    const float* data;
    int64_t row_stride, col_stride;
};

TT_INLINE Strided as_it_is(Sheet sheet) { return {sheet.data, sheet.cols, 1}; }
TT_INLINE Strided flipped(Sheet sheet) { return {sheet.data, 1, sheet.cols}; }

// The rows from `row` on, in the `cols` columns from `col` on, with zeros beside them.
[[gnu::noinline]] void fill_sheet(Sheet to, const tt_floats& from, int64_t row, int64_t rows, int64_t col, int64_t cols) {
    for (int64_t r = 0; r < rows; ++r) {
        const Row line = row_in(from, row + r, col, cols);
        for (int64_t at = 0; at < to.cols; at += kLanes) store(to[r] + at, line[at]);
    }
}

// out = factors @ x, or with `adds`, out += that. The factors are [rows, depth].
[[gnu::noinline]] void mix_sheets(Sheet out, bool adds, Strided factors, int64_t rows, int64_t depth, Sheet x) {
    constexpr int kRows = 4, kVectors = kRegisters / 8;
    static_assert(kSquare % (kVectors * kLanes) == 0);
    for (int64_t col = 0; col < x.cols; col += kVectors * kLanes) {
        for (int64_t row = 0; row < rows; row += kRows) {
            // A row past the end repeats the last one.
            const float* lines[kRows];
            float* targets[kRows];
            Floats sums[kRows][kVectors];
            TT_UNROLL for (int r = 0; r < kRows; ++r) {
                const int64_t own = least(row + r, rows - 1);
                lines[r] = factors.data + own * factors.row_stride, targets[r] = out[own] + col;
                TT_UNROLL for (int v = 0; v < kVectors; ++v) {
                    sums[r][v] = adds ? load<Floats>(targets[r] + v * kLanes) : Floats{};
                }
            }
            TT_ROLLED for (int64_t k = 0; k < depth; ++k) {
                Floats values[kVectors];
                TT_UNROLL for (int v = 0; v < kVectors; ++v) values[v] = load<Floats>(x[k] + col + v * kLanes);
                TT_UNROLL for (int r = 0; r < kRows; ++r) {
                    const Floats factor = splat(lines[r][k * factors.col_stride]);
                    TT_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(factor, values[v], sums[r][v]);
                }
            }
            TT_UNROLL for (int r = 0; r < kRows; ++r) {
                TT_UNROLL for (int v = 0; v < kVectors; ++v) store(targets[r] + v * kLanes, sums[r][v]);
            }
        }
    }
}

void train_mix(const tt_mix_call& call, int64_t row, int64_t col) {
    alignas(64) float room[2][kSquare * kSquare];
    const Sheet x{room[0], kSquare}, sums{room[1], kSquare};
    const int64_t rows = least(kSquare, call.rows - row), cols = least(kSquare, call.cols - col);
    for (int64_t k = 0; k < call.depth; k += kSquare) {
        const int64_t depth = least(kSquare, call.depth - k);
        const tt_floats& all = call.factors;
        const Strided factors{reinterpret_cast<const float*>(element(all, row, k)), all.row_stride, all.col_stride};
        fill_sheet(x, call.x, k, depth, col, cols);
        mix_sheets(sums, k > 0, factors, rows, depth, x);
    }
    const float scale = float(call.scale);
    for (int64_t r = 0; r < rows; ++r) {
        const Row out = row_in(call.out, row + r, col, cols), sum = sums.row(r, cols);
        const Row start = call.start.data ? row_in(call.start, row + r, col, cols) : Row{};
        each_vector(cols, [&](auto at) TT_INLINE_LAMBDA {
            out.set(at, start.data ? multiply_add(sum[at], splat(scale), start[at]) : sum[at] * scale);
        });
    }
}

}  // namespace
}  // namespace tt
