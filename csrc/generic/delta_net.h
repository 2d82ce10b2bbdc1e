// The two ops of a gated delta net (Yang, Kautz and Hatamizadeh, 2024).
//
// Both take a prompt token by token, so its bits do not depend on how it is cut into calls.
#pragma once

namespace tt {
namespace {

// Weights and the window are stored column by column, and a lane is a column.
template <int Taps>
struct TapColumns {
    Row stored;  // The taps of up to kLanes columns.

    TT_INLINE void read(Floats (&taps)[Taps]) const {
        float values[kLanes * Taps], by_tap[Taps][kLanes];
        TT_UNROLL for (int i = 0; i < Taps; ++i) store(values + i * kLanes, stored[i * kLanes]);
        _Pragma("GCC unroll 1") for (int lane = 0; lane < kLanes; ++lane) {
            TT_UNROLL for (int i = 0; i < Taps; ++i) by_tap[i][lane] = values[lane * Taps + i];
        }
        TT_UNROLL for (int i = 0; i < Taps; ++i) taps[i] = load<Floats>(by_tap[i]);
    }

    TT_INLINE void write(const Floats (&taps)[Taps]) const {
        float values[kLanes * Taps], by_tap[Taps][kLanes];
        TT_UNROLL for (int i = 0; i < Taps; ++i) store(by_tap[i], taps[i]);
        _Pragma("GCC unroll 1") for (int lane = 0; lane < kLanes; ++lane) {
            TT_UNROLL for (int i = 0; i < Taps; ++i) values[lane * Taps + i] = by_tap[i][lane];
        }
        TT_UNROLL for (int i = 0; i < Taps; ++i) {
            stored.set(Place<false>{i * kLanes}, load<Floats>(values + i * kLanes));
        }
    }
};

template <int Taps>
void convolve_columns(const Frame& frame, const tt_op& op, int64_t sample, int64_t col) {
    const tt_tokens& sizes = frame.pass.tokens;
    const int64_t cols = op.in.cols, count = least(kLanes, cols - col) * Taps;
    const Row windows{frame.pass.recurrence.window, sizes.dtype, 0}, biases = vector_of(frame, op.second);
    const TapColumns<Taps> window{windows.part((sample * cols + col) * Taps, count)};
    Floats weights[Taps], last[Taps], bias = biases.data ? biases[col] : Floats{};
    TapColumns<Taps>{vector_of(frame, op.weight).part(col * Taps, count)}.read(weights);
    window.read(last);
    for (int64_t token = sample * sizes.tokens; token < (sample + 1) * sizes.tokens; ++token) {
        TT_UNROLL for (int i = 1; i < Taps; ++i) last[i - 1] = last[i];
        last[Taps - 1] = row_of(frame, op.in, token)[col];
        Floats sum = bias;
        TT_UNROLL for (int i = 0; i < Taps; ++i) sum = multiply_add(weights[i], last[i], sum);
        row_of(frame, op.out, token).set(Place<false>{col}, silu(sum));
    }
    window.write(last);
}

void convolve(const Frame& frame, const tt_op& op, int64_t sample, int64_t begin, int64_t end) {
    with_count<TT_MOST_TAPS>(op.count, [&](auto taps) {
        for (int64_t col = begin; col < end; col += kLanes) {
            convolve_columns<decltype(taps)::value>(frame, op, sample, col);
        }
    });
}

// What a token asks of one head's memory.
struct DeltaStep {
    float query[TT_MOST_HEAD_WIDTH], key[TT_MOST_HEAD_WIDTH];
    float decay, strength;
};

// Moves what the key recalls towards the value, and reads with the query: V vectors of columns.
template <int V, bool IsWhole>
TT_INLINE void update_memory(const DeltaStep& step, uint8_t* memory, int64_t depth, const Row& value,
                             const Row& out, int64_t col) {
    const int64_t cols = value.cols;
    auto line = [&](int64_t i) TT_INLINE_LAMBDA { return Row{memory + i * cols * 4, TT_FP32, cols}; };
    auto at = [&](int v) TT_INLINE_LAMBDA { return Place<IsWhole>{col + v * kLanes}; };
    Floats change[V] = {}, read[V] = {};
    const Floats decay = splat(step.decay);
    for (int64_t i = 0; i < depth; ++i) {
        TT_UNROLL for (int v = 0; v < V; ++v) {
            prefetch<3>(line(i).data, (8 * cols + at(v).at) * 4);
            change[v] = multiply_add(splat(step.key[i]), line(i)[at(v)], change[v]);
        }
    }
    TT_UNROLL for (int v = 0; v < V; ++v) change[v] = (value[at(v)] - change[v] * decay) * step.strength;
    for (int64_t i = 0; i < depth; ++i) {
        const Floats key = splat(step.key[i]), query = splat(step.query[i]);
        TT_UNROLL for (int v = 0; v < V; ++v) {
            Floats kept = multiply_add(key, change[v], line(i)[at(v)] * decay);
            line(i).set(at(v), kept);
            read[v] = multiply_add(query, kept, read[v]);
        }
    }
    TT_UNROLL for (int v = 0; v < V; ++v) out.set(at(v), read[v]);
}

void delta_rule(const Frame& frame, const tt_op& op, int64_t sample, int64_t head) {
    constexpr int kVectors = kRegisters / 4;
    const int64_t tokens = frame.pass.tokens.tokens, depth = op.in.cols, cols = op.out.cols;
    const int64_t key_heads = op.in.groups / 2, key_head = head / (op.out.groups / key_heads);
    uint8_t* memory = frame.pass.recurrence.memory + (sample * op.out.groups + head) * depth * cols * 4;
    const float rate = __builtin_expf(vector_of(frame, op.weight).number(head));
    const float bias = vector_of(frame, op.second).number(head);
    auto unit = [&](const Row& x, float length, float* to) {
        float scale = length / __builtin_sqrtf(sum_of_squares(x) + float(op.limit));
        each_vector(depth, [&](auto at) TT_INLINE_LAMBDA { store(to + at.at, x[at] * scale); });
    };
    DeltaStep step;
    for (int64_t token = sample * tokens; token < (sample + 1) * tokens; ++token) {
        unit(row_of(frame, op.in, token, key_head), float(op.scale), step.query);
        unit(row_of(frame, op.in, token, key_heads + key_head), 1, step.key);
        step.strength = 1 / (1 + __builtin_expf(-row_of(frame, op.third, token, 0).number(head)));
        float gate = row_of(frame, op.third, token, 1).number(head) + bias;
        step.decay = __builtin_expf(-rate * (gate > 20 ? gate : __builtin_log1pf(__builtin_expf(gate))));
        const Row value = row_of(frame, op.other, token, head), out = row_of(frame, op.out, token, head);
        int64_t col = 0;
        for (; col + kVectors * kLanes <= cols; col += kVectors * kLanes) {
            update_memory<kVectors, true>(step, memory, depth, value, out, col);
        }
        for (; col + 2 * kLanes <= cols; col += 2 * kLanes) update_memory<2, true>(step, memory, depth, value, out, col);
        for (; col < cols; col += kLanes) update_memory<1, false>(step, memory, depth, value, out, col);
    }
}

}  // namespace
}  // namespace tt
