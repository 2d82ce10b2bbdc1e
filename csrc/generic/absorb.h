// Takes queries into the space of a latent cache: x @ rows, for one head's rows of a weight.
//
// The sums run down the columns, so each panel is unpacked once for all the tokens. A lane is a
// column, and an output is one chain of multiply-adds however the rows and tokens are cut.
#pragma once

namespace tt {
namespace {

template <int T>
void absorb_panel(const float* lines, int64_t depth, int64_t cols, const tt_floats& x, const tt_floats& out, bool is_first,
                  Fetch fetch) {
    constexpr int V = span_vectors(T);
    float factors[T][kPanel];
    for (int t = 0; t < T; ++t) {
        for (int at = 0; at < kPanel; at += kLanes) store(factors[t] + at, Row{element(x, t, 0), x.dtype, depth}[at]);
    }
    for (int64_t col = 0; col < cols; col += V * kLanes) {
        Floats sums[T][V];
        auto each_sum = [&](auto visit) TT_INLINE_LAMBDA {
            TT_UNROLL for (int t = 0; t < T; ++t) {
                TT_UNROLL for (int v = 0; v < V; ++v) visit(Row{element(out, t, 0), TT_FP32, cols}, col + v * kLanes, sums[t][v]);
            }
        };
        each_sum([&](Row row, int64_t at, Floats& sum) TT_INLINE_LAMBDA { sum = is_first ? Floats{} : row[at]; });
        add_products(sums, factors[0], kPanel, lines + col, kMostWidth, depth, fetch);
        each_sum([&](Row row, int64_t at, Floats& sum) TT_INLINE_LAMBDA { row.set(Place<false>{at}, sum); });
    }
}

void absorb(const tt_matrix& rows, const tt_floats& x, int64_t tokens, const tt_floats& out, bool is_first) {
    alignas(64) float lines[kPanel * kMostWidth];
    const tt_floats unpacked{reinterpret_cast<uint8_t*>(lines), TT_FP32, kMostWidth, 1};
    if (rows.cols % kWidestSpan) std::memset(lines, 0, sizeof lines);
    for (int64_t first = 0; first < rows.rows; first += kPanel) {
        const int64_t depth = least(kPanel, rows.rows - first);
        if (is_packed(rows.format)) {
            unpack_rows(rows, first, depth, unpacked, 0);
        } else {
            for (int64_t i = 0; i < depth; ++i) {
                const Row row = Row{rows.data, rows.format, 0}.part((first + i) * rows.cols, rows.cols);
                each_vector(rows.cols, [&](auto at) TT_INLINE_LAMBDA { store(lines + i * kMostWidth + at.at, row[at]); });
            }
        }
        const int64_t nbytes = rows.nbytes / rows.rows * kPanel, steps = divide_up(rows.cols, kWidestSpan) * kPanel;
        const Fetch next = {rows.data, first / kPanel * nbytes + nbytes, least(divide_up(nbytes, steps), 64)};
        for (int64_t token = 0; token < tokens; token += kGroupQueries) {
            tt_floats own_x = x, own_out = out;
            own_x.data = element(x, token, first), own_out.data = element(out, token, 0);
            with_count<kGroupQueries>(tokens - token, [&](auto count) {
                absorb_panel<decltype(count)::value>(lines, depth, rows.cols, own_x, own_out, is_first && first == 0, next);
            });
        }
    }
}

}  // namespace
}  // namespace tt
