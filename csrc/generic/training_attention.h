// Rotation and attention for one head of a sample that trains, forward and backward.
//
// Scores exist for one tile at a time, as [key][query], so that a lane is a query and the softmax
// needs no sum over lanes. Backward makes them again from each query's logsumexp.
#pragma once

namespace tt {
namespace {

constexpr int kSquareVectors = kSquare / kLanes;

// Smaller chances count for nothing, and their products would be slow subnormal numbers.
TT_INLINE Floats chance(Floats x) { return x < -60.0f ? Floats{} : exponential(x); }

// `from` has as many rows as `to` has columns.
[[gnu::noinline]] void transpose_sheet(Sheet to, Sheet from) {
    for (int64_t row = 0; row < to.cols; row += kLanes) {
        for (int64_t col = 0; col < from.cols; col += kLanes) {
            Floats square[kLanes];
            TT_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load<Floats>(from[row + i] + col);
            transpose(square);
            TT_UNROLL for (int i = 0; i < kLanes; ++i) store(to[col + i] + row, square[i]);
        }
    }
}

class TrainedHead {
public:
    TrainedHead(const tt_attention_call& call, int64_t sample, int64_t head, float* scratch)
        : call(call), sample(sample), head(head), cols(call.head_cols), unused(scratch),
          logsumexp(call.logsumexp + (sample * call.heads + head) * call.tokens) {
        const int64_t kv_head = head / (call.heads / call.kv_heads);
        read(keys, call.key, kv_head, 0, call.tokens);
        turn(keys, 0, call.tokens, false);
        read(values, call.value, kv_head, 0, call.tokens);
    }

    void forward() {
        const Sheet mixed = upright();
        for (int64_t first = 0; first < call.tokens; first += kSquare) {
            const int64_t count = take_queries(first);
            Floats peaks[kSquareVectors], totals[kSquareVectors] = {};
            for (Floats& peak : peaks) peak = splat(-__FLT_MAX__);
            mixed.clear(width);
            each_tile(first, count, [&](int64_t key, int64_t seen) {
                for (int v = 0; v < kSquareVectors; ++v) {
                    const int64_t at = v * kLanes;
                    Floats peak = peaks[v], total = {};
                    for (int64_t k = 0; k < seen; ++k) peak = greater(peak, load<Floats>(scores[k] + at));
                    for (int64_t k = 0; k < seen; ++k) {
                        const Floats weight = chance(load<Floats>(scores[k] + at) - peak);
                        store(scores[k] + at, weight);
                        total += weight;
                    }
                    const Floats fading = chance(peaks[v] - peak);
                    for (int64_t d = 0; d < cols; ++d) store(mixed[d] + at, load<Floats>(mixed[d] + at) * fading);
                    peaks[v] = peak, totals[v] = multiply_add(totals[v], fading, total);
                }
                mix_sheets(mixed, true, flipped(values.from(key)), cols, seen, scores);
            });
            transpose_sheet(queries, mixed);
            for (int64_t q = 0; q < count; ++q) {
                const float total = totals[q / kLanes][q % kLanes], peak = peaks[q / kLanes][q % kLanes];
                logsumexp[first + q] = total == 0 ? kInfinity : peak + __builtin_logf(total);
                write(call.out, first + q, queries.row(q, cols), total == 0 ? 0 : 1 / total);
            }
        }
    }

    void backward() {
        const Sheet for_keys = take(call.tokens), for_values = take(call.tokens), seeds = take(kSquare);
        const Sheet upright_seeds = upright(), for_queries = upright();
        alignas(64) float room[kSquare * kSquare], logs[kSquare], means[kSquare];
        const Sheet slopes{room, kSquare};
        for_keys.clear(call.tokens), for_values.clear(call.tokens);
        for (int64_t first = 0; first < call.tokens; first += kSquare) {
            const int64_t count = take_queries(first);
            seeds.clear(kSquare), for_queries.clear(width);
            read(seeds, call.gradient, head, first, count);
            transpose_sheet(upright_seeds, seeds);
            for (int64_t q = 0; q < kSquare; ++q) {
                logs[q] = q < count ? logsumexp[first + q] : kInfinity;
                means[q] = q < count ? dot(seeds.row(q, cols), own_row(call.out, first + q)) : 0;
            }
            each_tile(first, count, [&](int64_t key, int64_t seen) {
                mix_sheets(slopes, false, as_it_is(values.from(key)), seen, cols, upright_seeds);
                for (int64_t k = 0; k < seen; ++k) {
                    for (int64_t at = 0; at < kSquare; at += kLanes) {
                        const Floats weight = chance(load<Floats>(scores[k] + at) - load<Floats>(logs + at));
                        store(scores[k] + at, weight);
                        store(slopes[k] + at, weight * (load<Floats>(slopes[k] + at) - load<Floats>(means + at)));
                    }
                }
                mix_sheets(for_values.from(key), true, as_it_is(scores), seen, count, seeds);
                mix_sheets(for_keys.from(key), true, as_it_is(slopes), seen, count, queries);
                mix_sheets(for_queries, true, flipped(keys.from(key)), cols, seen, slopes);
            });
            transpose_sheet(queries, for_queries);
            turn(queries, first, count, true);
            for (int64_t q = 0; q < count; ++q) write(call.for_query, first + q, queries.row(q, cols), float(call.scale));
        }
        turn(for_keys, 0, call.tokens, true);
        for (int64_t token = 0; token < call.tokens; ++token) {
            write(call.for_key, token, for_keys.row(token, cols), 1);
            write(call.for_value, token, for_values.row(token, cols), 1);
        }
    }

private:
    Sheet take(int64_t rows) { return {std::exchange(unused, unused + rows * width), width}; }
    // A tile of queries as [feature][query].
    Sheet upright() { return {take(kSquare).data, kSquare}; }

    Row own_row(const tt_floats& floats, int64_t token) const {
        return row_in(floats, sample * call.tokens + token, head * cols, cols);
    }

    void read(Sheet to, const tt_floats& from, int64_t own_head, int64_t first, int64_t count) const {
        fill_sheet(to, from, sample * call.tokens + first, count, own_head * cols, cols);
    }

    [[gnu::noinline]] void write(const tt_floats& to, int64_t token, Row from, float scale) const {
        const Row out = own_row(to, token);
        each_vector(cols, [&](auto at) TT_INLINE_LAMBDA { out.set(at, from[at] * scale); });
    }

    static float dot(Row a, Row b) {
        Floats sums = {};
        each_vector(a.cols, [&](auto at) TT_INLINE_LAMBDA { sums = multiply_add(a[at], b[at], sums); });
        return sum_lanes<float>(sums);
    }

    // Rotates rows in place, or takes their gradients back through the rotation.
    [[gnu::noinline]] void turn(Sheet rows, int64_t first, int64_t count, bool is_back) const {
        const int64_t half = call.turned_cols / 2;
        for (int64_t r = 0; half && r < count; ++r) {
            const int64_t token = sample * call.angle_rows + first + r;
            const Row low = rows.row(r, half), high = low.part(half, half);
            const Row cos = row_in(call.cos, token, 0, half), high_cos = cos.part(half, half);
            const Row sin = row_in(call.sin, token, 0, half), high_sin = sin.part(half, half);
            each_vector(half, [&](auto at) TT_INLINE_LAMBDA {
                const Floats a = low[at], b = high[at], down = -sin[at], up = high_sin[at];
                low.set(at, multiply_add(b, is_back ? up : down, a * cos[at]));
                high.set(at, multiply_add(a, is_back ? down : up, b * high_cos[at]));
            });
        }
    }

    // Rotates and scales a tile of queries, in both forms. Gives how many there are.
    int64_t take_queries(int64_t first) const {
        const int64_t count = least(kSquare, call.tokens - first);
        queries.clear(kSquare);
        read(queries, call.query, head, first, count);
        turn(queries, first, count, false);
        for (int64_t at = 0; at < count * width; at += kLanes) {
            store(queries.data + at, load<Floats>(queries.data + at) * float(call.scale));
        }
        transpose_sheet(upright_queries, queries);
        return count;
    }

    const uint8_t* mask_of(int64_t query) const {
        return call.mask + sample * call.mask_sample_stride + query * call.mask_query_stride;
    }

    // Fills the scores for a tile of keys, unless none of the queries sees any of them.
    [[gnu::noinline]] bool score(int64_t first, int64_t count, int64_t key, int64_t seen) const {
        int64_t pairs = 0;
        for (int64_t q = 0; call.mask && q < count; ++q) {
            const uint8_t* flags = mask_of(first + q) + key;
            uint8_t own = 0;
            for (int64_t k = 0; k < seen; ++k) own += flags[k] != 0;
            pairs += own;
        }
        if (call.mask ? pairs == 0 : key > first) return false;
        mix_sheets(scores, false, as_it_is(keys.from(key)), seen, cols, upright_queries);
        if (call.mask ? pairs == count * seen : key < first) return true;
        for (int64_t q = 0; q < count; ++q) {
            const uint8_t* flags = call.mask ? mask_of(first + q) + key : nullptr;
            for (int64_t k = flags ? 0 : q + 1; k < seen; ++k) {
                if (!flags || !flags[k]) scores[k][q] = -kInfinity;
            }
        }
        return true;
    }

    template <class Visit>
    TT_INLINE void each_tile(int64_t first, int64_t count, Visit visit) const {
        for (int64_t key = 0; key < call.tokens; key += kSquare) {
            const int64_t seen = least(kSquare, call.tokens - key);
            if (score(first, count, key, seen)) visit(key, seen);
        }
    }

    const tt_attention_call& call;
    const int64_t sample, head, cols, width = divide_up(cols, kSquare) * kSquare;
    float* unused;  // Of the scratch.
    float* const logsumexp;
    const Sheet keys = take(call.tokens), values = take(call.tokens);
    const Sheet queries = take(kSquare), upright_queries = upright();
    alignas(64) float score_room[kSquare * kSquare];
    const Sheet scores{score_room, kSquare};
};

void train_attention(const tt_attention_call& call, int64_t sample, int64_t head, float* scratch) {
    TrainedHead own(call, sample, head, scratch);
    call.gradient.data ? own.backward() : own.forward();
}

}  // namespace
}  // namespace tt
