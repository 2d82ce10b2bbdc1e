// Products with small float matrices of any dtype, such as the two of an adapter.
//
// Each output has its sums to itself, so its bits do not depend on the tile that it falls in.
#pragma once

namespace tt {
namespace {

constexpr int kFloatRows = 4, kFloatTokens = kRegisters / 8;

// A lane is a column. A row past the end repeats the last one.
template <int T>
void multiply_float_rows(const tt_matrix& matrix, int64_t first, const tt_floats& x, int64_t token,
                         const Output& output) {
    const int64_t cols = matrix.cols, row_bytes = cols * element_bytes(matrix.format);
    Row rows[kFloatRows], inputs[T];
    TT_UNROLL for (int r = 0; r < kFloatRows; ++r) {
        rows[r] = {matrix.data + least(first + r, matrix.rows - 1) * row_bytes, matrix.format, cols};
    }
    TT_UNROLL for (int t = 0; t < T; ++t) inputs[t] = {element(x, token + t, 0), x.dtype, cols};
    Floats sums[T][kFloatRows] = {};
    each_vector(cols, [&](auto at) TT_INLINE_LAMBDA {
        Floats weights[kFloatRows];
        TT_UNROLL for (int r = 0; r < kFloatRows; ++r) {
            prefetch<2>(rows[r].data, kFloatRows * row_bytes + at.at * element_bytes(matrix.format));
            weights[r] = rows[r][at];
        }
        TT_UNROLL for (int t = 0; t < T; ++t) {
            Floats input = inputs[t][at];
            TT_UNROLL for (int r = 0; r < kFloatRows; ++r) {
                sums[t][r] = multiply_add(weights[r], input, sums[t][r]);
            }
        }
    });
    TT_UNROLL for (int t = 0; t < T; ++t) {
        Floats results = {};
        TT_UNROLL for (int r = 0; r < kFloatRows; ++r) results[r] = sum_lanes<float>(sums[t][r]);
        const tt_floats& out = output.out;
        int64_t end = least(first + kFloatRows, matrix.rows);
        if (output.bias) results += load_part(output.bias, output.bias_dtype, 1, first, end);
        store_part(element(out, token + t, 0), out.dtype, first, end, results);
    }
}

void multiply_floats(const tt_matrix& matrix, const tt_floats& x, int64_t tokens,
                     const Output& output, int64_t begin, int64_t end) {
    for (int64_t token = 0; token < tokens; token += kFloatTokens) {
        for (int64_t row = begin; row < end; row += kFloatRows) {
            with_count<kFloatTokens>(tokens - token, [&](auto count) {
                multiply_float_rows<decltype(count)::value>(matrix, row, x, token, output);
            });
        }
    }
}

// The matrix is narrow, so it is transposed a square at a time, and a lane is a row.
void add_low_rank(const Frame& frame, const tt_op& op, int64_t tokens, int64_t begin, int64_t end) {
    constexpr int64_t kTokens = 32, kAheadBytes = 2048;
    const Row matrix = vector_of(frame, op.second);
    const int64_t rank = op.other.cols, rows = op.out.cols;
    const tt_floats hidden = rows_of(frame, op.other), out = rows_of(frame, op.out);
    const float scale = float(op.scale);
    for (int64_t first = 0; first < tokens; first += kTokens) {
        const int64_t count = least(kTokens, tokens - first);
        for (int64_t row = begin; row < end; row += kLanes) {
            Floats sums[kTokens];
            each_vector(rank, [&](auto at) TT_INLINE_LAMBDA {
                Floats square[kLanes];
                TT_UNROLL for (int i = 0; i < kLanes; ++i) {
                    const Row line = matrix.part(least(row + i, rows - 1) * rank, rank);
                    prefetch<2>(line.data, kAheadBytes);
                    square[i] = line[at];
                }
                transpose(square);
                for (int64_t t = 0; t < count; ++t) {
                    float factors[kLanes];
                    store(factors, Row{element(hidden, first + t, 0), TT_FP32, rank}[at]);
                    Floats even = at.at ? sums[t] : Floats{}, odd = {};
                    TT_UNROLL for (int i = 0; i < kLanes; i += 2) {
                        even = multiply_add(square[i], splat(factors[i]), even);
                        odd = multiply_add(square[i + 1], splat(factors[i + 1]), odd);
                    }
                    sums[t] = even + odd;
                }
            });
            for (int64_t t = 0; t < count; ++t) {
                const Row y{element(out, first + t, 0), out.dtype, rows};
                y.set(Place<false>{row}, y[row] + sums[t] * scale);
            }
        }
    }
}

}  // namespace
}  // namespace tt
