// The recurrence of Mamba-2 (Dao and Gu, 2024), token by token as the delta rule is.
//
// A head's memory has a line for each feature of its input, and a lane is a feature of the state.
#pragma once

namespace tt {
namespace {

struct ScanStep {
    alignas(64) float written[TT_MOST_HEAD_WIDTH], read[TT_MOST_HEAD_WIDTH];  // B and C.
    float decay;
};

// Updates L lines, and gives what C reads from each. Lines side by side hide each other's latency.
template <int L>
TT_INLINE void scan_lines(const ScanStep& step, uint8_t* memory, int64_t cols, const float* inputs, float* results) {
    const Floats decay = splat(step.decay);
    Floats sums[L] = {};
    each_vector(cols, [&](auto at) TT_INLINE_LAMBDA {
        const Floats written = load<Floats>(step.written + at.at), read = load<Floats>(step.read + at.at);
        TT_UNROLL for (int i = 0; i < L; ++i) {
            const Row line{memory + i * cols * 4, TT_FP32, cols};
            prefetch<3>(line.data, (2 * L * cols + at.at) * 4);
            const Floats kept = multiply_add(splat(inputs[i]), written, line[at] * decay);
            line.set(at, kept);
            sums[i] = multiply_add(kept, read, sums[i]);
        }
    });
    TT_UNROLL for (int i = 0; i < L; ++i) results[i] = sum_lanes<float>(sums[i]);
}

void scan(const Frame& frame, const tt_op& op, const Segment& segment, int64_t sample, int64_t head, uint8_t* spare) {
    constexpr int kLines = 4;
    const int64_t lines = op.out.cols, cols = op.in.cols, groups = op.in.groups / 2, group = head / (op.out.groups / groups);
    uint8_t* const memory = segment.parents ? spare : memory_of(op, segment, sample, head);
    const float rate = __builtin_expf(vector_of(frame, op.weight).number(head));
    const float bias = vector_of(frame, op.second).number(head), skip = vector_of(frame, op.second + 1).number(head);
    ScanStep step;
    for (int64_t token = 0; token < segment.tokens; ++token) {
        const int64_t row = segment.first_row + sample * segment.tokens + token;
        const Row written = row_of(frame, op.in, row, group), read = row_of(frame, op.in, row, groups + group);
        each_vector(cols, [&](auto at) TT_INLINE_LAMBDA {
            store(step.written + at.at, written[at]);
            store(step.read + at.at, read[at]);
        });
        const float time = softplus(row_of(frame, op.third, row).number(head) + bias);
        step.decay = __builtin_expf(-rate * time);
        Row noted = {};
        if (segment.parents) {
            start_from_parent(op, segment, token, head, memory);
            noted = noted_change(op, segment, segment.known + token, head);
            std::memcpy(noted.data, step.written, size_t(cols * 4));
            store(noted.data + (cols + lines) * 4, step.decay);
        }
        const Row x = row_of(frame, op.other, row, head), out = row_of(frame, op.out, row, head);
        for (int64_t first = 0; first < lines; first += kLanes) {
            const int64_t count = least(kLanes, lines - first);
            float inputs[kLanes], results[kLanes] = {};
            store(inputs, x[first] * time);
            if (noted.data) std::memcpy(noted.data + (cols + first) * 4, inputs, size_t(count * 4));
            int64_t i = 0;
            for (; i + kLines <= count; i += kLines) scan_lines<kLines>(step, memory + (first + i) * cols * 4, cols, inputs + i, results + i);
            for (; i < count; ++i) scan_lines<1>(step, memory + (first + i) * cols * 4, cols, inputs + i, results + i);
            out.set(Place<false>{first}, load<Floats>(results) + x[first] * skip);
        }
    }
}

void recur(const Frame& frame, const tt_op& op, const Segment& segment, int64_t sample, int64_t head, uint8_t* spare) {
    (op.code == TT_SCAN ? scan : delta_rule)(frame, op, segment, sample, head, spare);
}

}  // namespace
}  // namespace tt
