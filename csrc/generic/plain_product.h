// Row-major fp16 or bf16 weights times fp32 activations.
//
// A lane is a column. Each output has one vector of sums to itself, whatever the tile's shape.
#pragma once

namespace tt {
namespace {

constexpr int kPlainTokens = kRegisters / 4;

// R rows from `row` on; a row past the end repeats the last one.
template <int Dtype, int T, int R>
TT_INLINE void multiply_rows(const tt_matrix& matrix, int64_t row, const float* x, int64_t stride,
                             float (*results)[kPanel]) {
    constexpr int kLineColumns = 32;
    const int64_t cols = matrix.cols;
    const uint8_t* rows[R];
    TT_UNROLL for (int r = 0; r < R; ++r) {
        rows[r] = matrix.data + least(row + r, matrix.rows - 1) * cols * 2;
    }
    Floats sums[T][R] = {};
    auto add = [&](int64_t at, auto read) TT_INLINE_LAMBDA {
        Floats weights[R];
        TT_UNROLL for (int r = 0; r < R; ++r) weights[r] = read(rows[r], at);
        TT_UNROLL for (int t = 0; t < T; ++t) {
            Floats inputs = load<Floats>(x + t * stride + at);
            TT_UNROLL for (int r = 0; r < R; ++r) {
                sums[t][r] = multiply_add(weights[r], inputs, sums[t][r]);
            }
        }
    };
    auto whole = [](const uint8_t* from, int64_t at) { return load_floats(from + at * 2, Dtype); };
    auto part = [=](const uint8_t* from, int64_t at) {
        return load_part(from, Dtype, 1, at, cols);
    };

    int64_t at = 0;
    for (; at + kLineColumns <= cols; at += kLineColumns) {
        TT_UNROLL for (int r = 0; r < R; ++r) prefetch<2>(rows[r], (R * cols + at) * 2);
        TT_UNROLL for (int i = 0; i < kLineColumns; i += kLanes) add(at + i, whole);
    }
    for (; at < cols; at += kLanes) add(at, part);
    TT_UNROLL for (int t = 0; t < T; ++t) {
        TT_UNROLL for (int r = 0; r < R; ++r) {
            results[t][row % kPanel + r] = sum_lanes<float>(sums[t][r]);
        }
    }
}

template <int Dtype, int T>
void multiply_panel(const tt_matrix& matrix, int64_t panel, const Widened& x, int64_t token,
                    const Output& output) {
    constexpr int R = T * 4 <= kRegisters / 2 ? 4 : 2;
    float results[T][kPanel] = {};
    int64_t first = panel * kPanel;
    for (int64_t row = first; row < least(first + kPanel, matrix.rows); row += R) {
        multiply_rows<Dtype, T, R>(matrix, row, x.data + token * x.stride, x.stride, results);
    }
    for (int t = 0; t < T; ++t) {
        for (int at = 0; at < kPanel; at += kLanes) {
            emit(output, token + t, first + at, matrix.rows, load<Floats>(results[t] + at));
        }
    }
}

void multiply_plain(const tt_matrix& matrix, const Widened& x, const Output& output, int64_t begin,
                    int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
        for (int64_t token = 0; token < x.tokens; token += kPlainTokens) {
            with_count<kPlainTokens>(x.tokens - token, [&](auto count) {
                constexpr int T = decltype(count)::value;
                if (matrix.format == TT_FP16) {
                    multiply_panel<TT_FP16, T>(matrix, panel, x, token, output);
                } else {
                    multiply_panel<TT_BF16, T>(matrix, panel, x, token, output);
                }
            });
        }
    }
}

}  // namespace
}  // namespace tt
