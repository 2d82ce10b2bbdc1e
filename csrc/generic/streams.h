// The ops of hyper-connections, under which a token's hidden state is several streams.
#pragma once

namespace tt {
namespace {

void collapse(const Frame& frame, const tt_op& op, int64_t token) {
    const Row shares = row_of(frame, op.other, token), out = row_of(frame, op.out, token);
    Row streams[TT_MOST_STREAMS];
    float factors[TT_MOST_STREAMS];
    for (int64_t i = 0; i < op.in.groups; ++i) {
        streams[i] = row_of(frame, op.in, token, i), factors[i] = shares.data ? shares.number(i) : 1;
    }
    each_vector(out.cols, [&](auto at) TT_INLINE_LAMBDA {
        Floats sum = {};
        TT_ROLLED for (int64_t i = 0; i < op.in.groups; ++i) sum = multiply_add(splat(factors[i]), streams[i][at], sum);
        out.set(at, sum * float(op.scale));
    });
}

void spread(const Frame& frame, const tt_op& op, int64_t token) {
    const int64_t count = op.in.groups;
    const Row change = row_of(frame, op.other, token), given = row_of(frame, op.third, token);
    Row streams[TT_MOST_STREAMS], outs[TT_MOST_STREAMS];
    float factors[TT_MOST_STREAMS * (TT_MOST_STREAMS + 1)];
    for (int64_t i = 0; i < given.cols; ++i) factors[i] = given.number(i);
    for (int64_t i = 0; i < count; ++i) streams[i] = row_of(frame, op.in, token, i), outs[i] = row_of(frame, op.out, token, i);
    const int64_t mixed = given.cols > count ? count : 0;
    each_vector(change.cols, [&](auto at) TT_INLINE_LAMBDA {
        Floats before[TT_MOST_STREAMS], added = change[at];
        TT_ROLLED for (int64_t i = 0; i < count; ++i) before[i] = streams[i][at];
        TT_ROLLED for (int64_t i = 0; i < count; ++i) {
            Floats sum = mixed ? Floats{} : before[i];
            TT_ROLLED for (int64_t j = 0; j < mixed; ++j) sum = multiply_add(splat(factors[(j + 1) * count + i]), before[j], sum);
            outs[i].set(at, multiply_add(splat(factors[i]), added, sum));
        }
    });
}

void balance(const Frame& frame, const tt_op& op, int64_t token) {
    const int64_t count = op.count;
    const Row biases = vector_of(frame, op.weight), gains = vector_of(frame, op.second);
    const float epsilon = float(op.limit);
    float *values = reinterpret_cast<float*>(row_of(frame, op.out, token).data), *square = values + 2 * count;
    for (int64_t i = 0; i < op.out.cols; ++i) values[i] = values[i] * gains.number(least(i / count, 2)) + biases.number(i);
    for (int64_t i = 0; i < 2 * count; ++i) {
        const float gate = 1 / (1 + __builtin_expf(-values[i]));
        values[i] = i < count ? gate + epsilon : 2 * gate;
    }
    // Divides each row, or each column, by its sum.
    auto divide = [&](int64_t between, int64_t within, float added) {
        for (float* line = square; line < square + count * between; line += between) {
            float total = 0;
            TT_ROLLED for (int64_t i = 0; i < count; ++i) total += line[i * within];
            TT_ROLLED for (int64_t i = 0; i < count; ++i) line[i * within] /= total + added;
        }
    };
    for (float* row = square; row < square + count * count; row += count) {
        float peak = row[0];
        for (int64_t i = 1; i < count; ++i) peak = row[i] > peak ? row[i] : peak;
        for (int64_t i = 0; i < count; ++i) row[i] = __builtin_expf(row[i] - peak);
    }
    divide(count, 1, 0);
    for (int64_t i = 0; i < count * count; ++i) square[i] += epsilon;
    for (int64_t round = 0; round < op.kind; ++round) {
        if (round) divide(count, 1, epsilon);
        divide(1, count, epsilon);
    }
}

void apply_to_streams(const Frame& frame, const tt_op& op, int64_t token) {
    (op.code == TT_COLLAPSE ? collapse : op.code == TT_SPREAD ? spread : balance)(frame, op, token);
}

}  // namespace
}  // namespace tt
