// An indexer's keys: how a group of tokens makes one, and how queries score them.
#pragma once

namespace tt {
namespace {

void pool(const Frame& frame, const tt_op& op, int64_t dtype, uint8_t* const* members, int64_t row) {
    const Row out = row_of(frame, op.out, row);
    const int64_t cols = op.kind;
    const Row pooled = out.part(0, cols), biases = vector_of(frame, op.weight);
    auto member = [&](int64_t i, int64_t first) TT_INLINE_LAMBDA { return Row{members[i], dtype, 0}.part(first, cols); };
    for (int64_t at = 0; at < cols; at += kLanes) {
        auto gate = [&](int64_t i) { return member(i, cols)[at] + biases.part(i * cols, cols)[at]; };
        Floats peak = splat(-kInfinity), sum = {}, total = {};
        for (int64_t i = 0; biases.data && i < op.count; ++i) peak = greater(peak, gate(i));
        for (int64_t i = 0; i < op.count; ++i) {
            const Floats weight = biases.data ? exponential(gate(i) - peak) : splat(1.0f);
            sum = multiply_add(weight, member(i, 0)[at], sum), total += weight;
        }
        pooled.set(Place<false>{at}, sum / total);
    }
    std::memcpy(out.part(cols, 0).data, member(0, cols).data, size_t((out.cols - cols) * element_bytes(dtype)));
}

void store_index_key(const Frame& frame, const tt_op& op, const Segment& keys, int64_t sample, int64_t row, int64_t slot) {
    store_in_cache(keys, op, sample, slot - keys.cache.past, row_of(frame, op.other, row), {});
}

// A lane is a key, so a score's bits depend on no other key.
void score_index_keys(const Frame& frame, const tt_op& op, const Segment& keys, int64_t sample, int64_t key,
                      int64_t first_row, int64_t end_row, int64_t col) {
    constexpr int Q = 4, V = span_vectors(Q);
    const KvLayout layout = kv_layout(keys.cache, keys.dtype, op);
    const int64_t width = layout.keys.width;
    alignas(64) float tile[kMostWidth * kTileKeys], queries[Q * kMostWidth];
    uint8_t* panels = panel_of(keys.cache, layout, sample, key);
    for (int64_t i = 0; i < kTileKeys / kPanel; ++i) {
        panel_widener(layout)(layout, panels + i * layout.panel_bytes, tile + i * kPanel, queries, 0);
    }
    Fetch fetch = {panels, 0, 0};
    for (int64_t row = first_row; row < end_row; ++row) {
        const Row weights = row_of(frame, op.third, row);
        Floats totals[kKeyVectors] = {};
        for (int64_t head = 0; head < op.in.groups; head += Q) {
            const int64_t heads = least(Q, op.in.groups - head);
            float factors[Q] = {};
            for (int64_t q = 0; q < Q; ++q) {
                widen_row(layout, width, row_of(frame, op.in, row, head + q % heads), queries + q * width);
                if (q < heads) factors[q] = weights.data ? weights.number(head + q) : 1;
            }
            for (int at = 0; at < kKeyVectors; at += V) {
                Floats sums[Q][V] = {};
                add_products(sums, queries, width, tile + at * kLanes, kTileKeys, width, fetch);
                TT_UNROLL for (int q = 0; q < Q; ++q) {
                    TT_UNROLL for (int v = 0; v < V; ++v) {
                        totals[at + v] = multiply_add(splat(factors[q]), activated(TT_RELU, sums[q][v]), totals[at + v]);
                    }
                }
            }
        }
        std::memcpy(row_of(frame, op.out, row).part(col, 0).data, totals, sizeof totals);
    }
}

}  // namespace
}  // namespace tt
