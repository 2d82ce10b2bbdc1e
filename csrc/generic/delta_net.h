// The two ops of a gated delta net (Yang, Kautz and Hatamizadeh, 2024), also with Kimi's decay for
// each feature of a key.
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
TT_INLINE TapColumns<Taps> window_of(const tt_op& op, const Segment& segment, int64_t sample, int64_t col) {
    const Row windows{segment.recurrence.window, segment.dtype, 0};
    return {windows.part((sample * op.in.cols + col) * Taps, least(kLanes, op.in.cols - col) * Taps)};
}

TT_INLINE Row noted_input(const tt_op& op, const Segment& segment, int64_t token) {
    return Row{segment.recurrence.noted_inputs, TT_FP32, 0}.part(token * op.in.cols, op.in.cols);
}

template <int Taps>
TT_INLINE void shift_in(Floats (&last)[Taps], Floats input) {
    TT_UNROLL for (int i = 1; i < Taps; ++i) last[i - 1] = last[i];
    last[Taps - 1] = input;
}

// The window after a tree's `token` and its ancestors.
template <int Taps>
TT_INLINE void shift_in_path(Floats (&last)[Taps], const tt_op& op, const Segment& segment, int64_t token, int64_t col) {
    const Path path = segment.path(token);
    for (int64_t i = most(path.count - Taps, 0); i < path.count; ++i) {
        shift_in(last, noted_input(op, segment, path.rows[i])[col]);
    }
}

template <int Taps>
void convolve_columns(const Frame& frame, const tt_op& op, const Segment& segment, int64_t sample, int64_t col) {
    const Row biases = vector_of(frame, op.second);
    const TapColumns<Taps> window = window_of<Taps>(op, segment, sample, col);
    Floats weights[Taps], before[Taps], last[Taps], bias = biases.data ? biases[col] : Floats{};
    TapColumns<Taps>{vector_of(frame, op.weight).part(col * Taps, window.stored.cols)}.read(weights);
    window.read(before);
    for (int64_t token = 0; token < segment.tokens; ++token) {
        const int64_t row = segment.first_row + sample * segment.tokens + token;
        if (token == 0 || segment.parents) std::memcpy(last, before, sizeof last);
        if (segment.parents) {
            noted_input(op, segment, segment.known + token).set(Place<false>{col}, row_of(frame, op.in, row)[col]);
            shift_in_path(last, op, segment, segment.known + token, col);
        } else {
            shift_in(last, row_of(frame, op.in, row)[col]);
        }
        Floats sum = bias;
        TT_UNROLL for (int i = 0; i < Taps; ++i) sum = multiply_add(weights[i], last[i], sum);
        row_of(frame, op.out, row).set(Place<false>{col}, op.form == TT_LINEAR ? sum : silu(sum));
    }
    if (!segment.parents) window.write(last);
}

void convolve(const Frame& frame, const tt_op& op, const Segment& segment, int64_t sample, int64_t begin, int64_t end) {
    with_count<TT_MOST_TAPS>(op.count, [&](auto taps) {
        for (int64_t col = begin; col < end; col += kLanes) {
            convolve_columns<decltype(taps)::value>(frame, op, segment, sample, col);
        }
    });
}

// What a token asks of one head's memory.
struct DeltaStep {
    float query[TT_MOST_HEAD_WIDTH], key[TT_MOST_HEAD_WIDTH];
    float decays[TT_MOST_HEAD_WIDTH];  // Only the first, unless each feature has its own.
    float strength;
    Row noted;  // In a tree, it gets the change that the token makes.
};

// Moves what the key recalls towards the value, and reads with the query: V vectors of columns.
template <int V, bool IsWhole, bool IsByFeature>
TT_INLINE void update_memory(const DeltaStep& step, uint8_t* memory, int64_t depth, const Row& value,
                             const Row& out, int64_t col) {
    const int64_t cols = value.cols;
    auto line = [&](int64_t i) TT_INLINE_LAMBDA { return Row{memory + i * cols * 4, TT_FP32, cols}; };
    auto at = [&](int v) TT_INLINE_LAMBDA { return Place<IsWhole>{col + v * kLanes}; };
    Floats change[V] = {}, read[V] = {};
    // One decay for all can wait until the sum has been made.
    const Floats common = splat(IsByFeature ? 1 : step.decays[0]);
    for (int64_t i = 0; i < depth; ++i) {
        const Floats key = splat(IsByFeature ? step.key[i] * step.decays[i] : step.key[i]);
        TT_UNROLL for (int v = 0; v < V; ++v) {
            prefetch<3>(line(i).data, (8 * cols + at(v).at) * 4);
            change[v] = multiply_add(key, line(i)[at(v)], change[v]);
        }
    }
    TT_UNROLL for (int v = 0; v < V; ++v) change[v] = (value[at(v)] - change[v] * common) * step.strength;
    for (int v = 0; step.noted.data && v < V; ++v) step.noted.set(at(v), change[v]);
    for (int64_t i = 0; i < depth; ++i) {
        const Floats key = splat(step.key[i]), query = splat(step.query[i]);
        const Floats decay = IsByFeature ? splat(step.decays[i]) : common;
        TT_UNROLL for (int v = 0; v < V; ++v) {
            Floats kept = multiply_add(key, change[v], line(i)[at(v)] * decay);
            line(i).set(at(v), kept);
            read[v] = multiply_add(query, kept, read[v]);
        }
    }
    TT_UNROLL for (int v = 0; v < V; ++v) out.set(at(v), read[v]);
}

template <bool IsByFeature>
void update_all_columns(const DeltaStep& step, uint8_t* memory, int64_t depth, const Row& value, const Row& out) {
    constexpr int kVectors = kRegisters / 4;
    int64_t col = 0;
    for (; col + kVectors * kLanes <= value.cols; col += kVectors * kLanes) {
        update_memory<kVectors, true, IsByFeature>(step, memory, depth, value, out, col);
    }
    for (; col + 2 * kLanes <= value.cols; col += 2 * kLanes) update_memory<2, true, IsByFeature>(step, memory, depth, value, out, col);
    for (; col < value.cols; col += kLanes) update_memory<1, false, IsByFeature>(step, memory, depth, value, out, col);
}

// What a row of a tree does to one head's memory: its change, its key and its decays.
TT_INLINE Row noted_change(const tt_op& op, const Segment& segment, int64_t token, int64_t head) {
    const auto [lines, cols, decays] = memory_shape(op);
    const int64_t count = cols + lines + decays;
    return Row{segment.recurrence.noted_changes, TT_FP32, 0}.part((token * op.out.groups + head) * count, count);
}

TT_INLINE uint8_t* memory_of(const tt_op& op, const Segment& segment, int64_t sample, int64_t head) {
    return segment.recurrence.memory + (sample * op.out.groups + head) * op.in.cols * op.out.cols * 4;
}

// Makes the changes of a tree's `token` and its ancestors again, to the same bits.
void redo_changes(const tt_op& op, const Segment& segment, int64_t token, int64_t head, uint8_t* memory) {
    const MemoryShape shape = memory_shape(op);
    const int64_t depth = shape.lines, cols = shape.cols;
    const Path path = segment.path(token);
    for (int64_t i = 0; i < depth; ++i) {
        const Row line{memory + i * cols * 4, TT_FP32, cols};
        for (int64_t step = 0; step < path.count; ++step) {
            const Row noted = noted_change(op, segment, path.rows[step], head);
            const Floats key = splat(load<float>(noted.data + (cols + i) * 4));
            const Floats decay = splat(load<float>(noted.data + (cols + depth + (shape.decays > 1 ? i : 0)) * 4));
            each_vector(cols, [&](auto at) TT_INLINE_LAMBDA {
                line.set(at, multiply_add(key, noted[at], line[at] * decay));
            });
        }
    }
}

// Brings `spare` to what the memory is after the parent of a tree's `token`, if it is not there.
void start_from_parent(const tt_op& op, const Segment& segment, int64_t token, int64_t head, uint8_t* spare) {
    const int64_t node = segment.known + token, parent = segment.parents[node];
    if (token > 0 && parent == node - 1) return;
    std::memcpy(spare, memory_of(op, segment, 0, head), size_t(op.in.cols * op.out.cols * 4));
    if (parent >= 0) redo_changes(op, segment, parent, head, spare);
}

// log(1 + exp(x)) by the series of 2 artanh, whose argument is at most a third.
TT_INLINE Floats softplus(Floats x) {
    const Floats small = exponential(-magnitude(x)), z = small / (small + 2.0f);
    Floats sum = splat(1 / 13.f);
    TT_UNROLL for (float term : {1 / 11.f, 1 / 9.f, 1 / 7.f, 1 / 5.f, 1 / 3.f, 1.f}) sum = multiply_add(sum, z * z, splat(term));
    return (x > 0.0f ? x : Floats{}) + 2.0f * z * sum;
}

void find_decays(const tt_op& op, const Row gates, const Row biases, float rate, float* decays) {
    for (int64_t at = 0; at < gates.cols; at += kLanes) {
        const Floats gate = gates[at] + biases[at];
        const Floats power = op.bound == 0 ? softplus(gate) * -rate : float(op.bound) / (1.0f + exponential(gate * -rate));
        store(decays + at, exponential(power));
    }
}

void delta_rule(const Frame& frame, const tt_op& op, const Segment& segment, int64_t sample, int64_t head, uint8_t* spare) {
    const bool is_by_feature = op.form == TT_BY_FEATURE;
    const int64_t depth = op.in.cols, cols = op.out.cols;
    const int64_t key_heads = op.in.groups / 2, key_head = head / (op.out.groups / key_heads);
    uint8_t* const memory = segment.parents ? spare : memory_of(op, segment, sample, head);
    const float rate = __builtin_expf(vector_of(frame, op.weight).number(head));
    const Row biases = vector_of(frame, op.second);
    auto unit = [&](const Row& x, float length, float* to) {
        float scale = length / __builtin_sqrtf(sum_of_squares(x) + float(op.limit));
        each_vector(depth, [&](auto at) TT_INLINE_LAMBDA { store(to + at.at, x[at] * scale); });
    };
    DeltaStep step;
    step.noted = {};
    for (int64_t token = 0; token < segment.tokens; ++token) {
        const int64_t row = segment.first_row + sample * segment.tokens + token;
        unit(row_of(frame, op.in, row, key_head), float(op.scale), step.query);
        unit(row_of(frame, op.in, row, key_heads + key_head), 1, step.key);
        step.strength = 1 / (1 + __builtin_expf(-row_of(frame, op.third, row, 0).number(head)));
        if (is_by_feature) {
            const Row gates = row_of(frame, op.third, row).part(op.out.groups + head * depth, depth);
            find_decays(op, gates, biases.part(head * depth, depth), rate, step.decays);
        } else {
            step.decays[0] = __builtin_expf(-rate * softplus(row_of(frame, op.third, row, 1).number(head) + biases.number(head)));
        }
        if (segment.parents) {
            start_from_parent(op, segment, token, head, memory);
            step.noted = noted_change(op, segment, segment.known + token, head).part(0, cols);
            std::memcpy(step.noted.data + cols * 4, step.key, size_t(depth * 4));
            std::memcpy(step.noted.data + (cols + depth) * 4, step.decays, size_t(memory_shape(op).decays * 4));
        }
        const Row value = row_of(frame, op.other, row, head), out = row_of(frame, op.out, row, head);
        (is_by_feature ? update_all_columns<true> : update_all_columns<false>)(step, memory, depth, value, out);
    }
}

void accept(const tt_op& op, const Segment& segment, int64_t head) {
    if (op.code != TT_CONVOLVE) return redo_changes(op, segment, segment.accepted, head, memory_of(op, segment, 0, head));
    with_count<TT_MOST_TAPS>(op.count, [&](auto taps) {
        constexpr int Taps = decltype(taps)::value;
        for (int64_t col = 0; col < op.in.cols; col += kLanes) {
            const TapColumns<Taps> window = window_of<Taps>(op, segment, 0, col);
            Floats last[Taps];
            window.read(last);
            shift_in_path(last, op, segment, segment.accepted, col);
            window.write(last);
        }
    });
}

}  // namespace
}  // namespace tt
