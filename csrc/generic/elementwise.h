// The ops that work on one token's row. The arithmetic is in fp32.
#pragma once

namespace tt {
namespace {

// Within two units in the last place. Exactly 1 at 0, and 0 below -87; a NaN stays one.
TT_INLINE Floats exponential(Floats x) {
    x = x > 88.0f ? splat(88.0f) : x;
    Floats shifted = multiply_add(x, splat(1.44269504f), splat(kFloatOriginValue));
    Floats power = shifted - kFloatOriginValue;
    // ln 2 in two parts, the first so short that its multiples are exact.
    Floats rest = multiply_add(power, splat(-0.693359375f), x);
    rest = multiply_add(power, splat(2.12194440e-4f), rest);
    constexpr float kTaylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1, 1};
    Floats sum = splat(1 / 5040.f);
    TT_UNROLL for (float term : kTaylor) sum = multiply_add(sum, rest, splat(term));
    Floats scale = bits<Floats>((bits<Unsigneds>(shifted) + 127) << 23);
    return x < -87.0f ? Floats{} : sum * scale;
}

TT_INLINE Floats silu(Floats x) { return x / (1.0f + exponential(-x)); }

// The normal distribution function, by formula 7.1.26 of Abramowitz and Stegun.
TT_INLINE Floats normal_share(Floats x) {
    constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    Floats z = magnitude(x) * 0.70710678f, t = 1.0f / (1.0f + z * 0.3275911f);
    Floats sum = splat(1.061405429f);
    TT_UNROLL for (float term : kTerms) sum = multiply_add(sum, t, splat(term));
    Floats tail = sum * t * exponential(-z * z) * 0.5f;
    return x < 0.0f ? tail : 1.0f - tail;
}

TT_INLINE float softplus(float x) { return x > 20 ? x : __builtin_log1pf(__builtin_expf(x)); }

// limit * tanh(x / limit). Near 0 its series keeps the digits that the difference would lose.
TT_INLINE Floats soft_cap(Floats x, float limit) {
    const Floats y = x / limit, square = y * y;
    const Floats near = x + x * square * (square * (2 / 15.f - square * (17 / 315.f)) - 1 / 3.f);
    return square < 0.02f ? near : limit - 2 * limit / (1.0f + exponential(y + y));
}

[[gnu::noinline]] Floats root_softplus(Floats x) {
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(softplus(x[lane]));
    return x;
}

TT_INLINE Floats activated(int64_t function, Floats x) {
    switch (function) {
        case TT_SILU: return silu(x);
        case TT_SIGMOID: return 1.0f / (1.0f + exponential(-x));
        case TT_GELU: return x * normal_share(x);
        case TT_GELU_TANH: return x / (1.0f + exponential(x * (x * x * -0.0713548163f - 1.59576912f)));
        case TT_RELU: return x < 0.0f ? Floats{} : x;
        case TT_RELU2: return x < 0.0f ? Floats{} : x * x;
        case TT_ROOT_SOFTPLUS: return root_softplus(x);
    }
    return x;
}

// The lanes of `a` and `b` in turn, from lane `From` of each.
template <int From, int... I>
TT_INLINE Floats interleave_lanes(Floats a, Floats b, std::integer_sequence<int, I...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (From + I / 2 + I % 2 * kLanes)...);
#else
    return __builtin_shuffle(a, b, Ints{(From + I / 2 + I % 2 * kLanes)...});
#endif
}

template <int From>
TT_INLINE Floats interleave(Floats a, Floats b) {
    return interleave_lanes<From>(a, b, std::make_integer_sequence<int, kLanes>{});
}

TT_INLINE void transpose(Floats (&square)[kLanes]) {
    constexpr int half = kLanes / 2;
    TT_UNROLL for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
        Floats mixed[kLanes];
        TT_UNROLL for (int i = 0; i < half; ++i) {
            mixed[2 * i] = interleave<0>(square[i], square[i + half]);
            mixed[2 * i + 1] = interleave<half>(square[i], square[i + half]);
        }
        TT_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = mixed[i];
    }
}

// Where a vector lies in a row. One that is whole needs no check against the row's end.
template <bool IsWhole>
struct Place {
    int64_t at;
};

template <class Visit>
TT_INLINE void each_vector(int64_t cols, Visit visit) {
    int64_t at = 0;
    for (; at + kLanes <= cols; at += kLanes) visit(Place<true>{at});
    if (at < cols) visit(Place<false>{at});
}

// Contiguous floats, with zeros beyond their end.
struct Row {
    uint8_t* data;
    int64_t dtype, cols;

    TT_INLINE Floats operator[](int64_t at) const { return load_part(data, dtype, 1, at, cols); }
    TT_INLINE Floats operator[](Place<false> place) const { return (*this)[place.at]; }
    TT_INLINE Floats operator[](Place<true> place) const {
        return load_floats(data + place.at * element_bytes(dtype), dtype);
    }
    TT_INLINE void set(Place<false> place, Floats x) const { store_part(data, dtype, place.at, cols, x); }
    TT_INLINE void set(Place<true> place, Floats x) const {
        store_floats(data + place.at * element_bytes(dtype), dtype, x);
    }
    TT_INLINE Row part(int64_t at, int64_t count) const { return {data + at * element_bytes(dtype), dtype, count}; }
    TT_INLINE float number(int64_t at) const { return part(at, 1)[0][0]; }
};

// These two give a row without data for what is absent.
TT_INLINE Row row_of(const Frame& frame, const tt_span& span, int64_t token, int64_t group = 0) {
    if (span.buffer == TT_NONE || !frame.buffers[span.buffer].data) return {};
    const tt_floats& rows = frame.buffers[span.buffer];
    return {element(rows, token, span.col + group * span.stride), rows.dtype, span.cols};
}

TT_INLINE Row vector_of(const Frame& frame, int64_t number) {
    if (number == TT_NONE) return {};
    const tt_matrix& weight = frame.weights[number];
    return {weight.data, weight.format, weight.rows * weight.cols};
}

TT_INLINE float sum_of_squares(const Row& x) {
    Floats sums = {};
    each_vector(x.cols, [&](auto at) TT_INLINE_LAMBDA { sums = multiply_add(x[at], x[at], sums); });
    return sum_lanes<float>(sums);
}

void normalize(const tt_op& op, const Row x, const Row weight, const Row bias, const Row out) {
    float mean = 0, squares = 0, shift = float(op.scale);
    if (op.kind) {
        Floats sums = {};
        each_vector(x.cols, [&](auto at) TT_INLINE_LAMBDA { sums += x[at]; });
        mean = sum_lanes<float>(sums) / float(x.cols);
        sums = Floats{};
        int64_t at = 0;
        for (; at + kLanes <= x.cols; at += kLanes) {
            Floats centered = x[Place<true>{at}] - mean;
            sums = multiply_add(centered, centered, sums);
        }
        for (; at < x.cols; ++at) squares += (x.number(at) - mean) * (x.number(at) - mean);
        squares += sum_lanes<float>(sums);
    } else {
        squares = sum_of_squares(x);
    }
    float scale = 1 / __builtin_sqrtf(squares / float(x.cols) + float(op.limit));
    each_vector(x.cols, [&](auto at) TT_INLINE_LAMBDA {
        Floats y = (x[at] - mean) * scale;
        if (weight.data) y *= weight[at] + shift;
        out.set(at, bias.data ? y + bias[at] : y);
    });
}

[[gnu::noinline]] void part_neighbours(const Row x) {
    float mixed[TT_MOST_HEAD_WIDTH], parted[TT_MOST_HEAD_WIDTH + kLanes];
    const int64_t half = x.cols / 2;
    each_vector(x.cols, [&](auto at) TT_INLINE_LAMBDA { store(mixed + at.at, x[at]); });
    for (int64_t i = 0; i < half; ++i) parted[i] = mixed[2 * i], parted[half + i] = mixed[2 * i + 1];
    store(parted + x.cols, Floats{});
    each_vector(x.cols, [&](auto at) TT_INLINE_LAMBDA { x.set(at, load<Floats>(parted + at.at)); });
}

void rotate(int64_t kind, const Row cos, const Row sin, const Row x) {
    const int64_t half = x.cols / 2;
    if (kind == TT_PARTED) part_neighbours(x);
    if (kind == TT_HALVES || kind == TT_HALVES_ONCE || kind == TT_PARTED) {
        const int64_t later = kind == TT_HALVES ? half : 0;
        const Row first = x.part(0, half), second = x.part(half, half);
        const Row later_cos = cos.part(later, half), later_sin = sin.part(later, half);
        return each_vector(half, [&](auto at) TT_INLINE_LAMBDA {
            Floats a = first[at], b = second[at];
            first.set(at, a * cos[at] - b * sin[at]);
            second.set(at, b * later_cos[at] + a * later_sin[at]);
        });
    }
    each_vector(x.cols, [&](auto at) TT_INLINE_LAMBDA {
        auto read = [&](const Row& row) TT_INLINE_LAMBDA {
            return kind == TT_NEIGHBOURS ? row[at] : interleave<0>(row[at.at / 2], row[at.at / 2]);
        };
        auto pairs = bits<Vector<uint64_t, kLanes / 2>>(x[at]);
        Floats turned = bits<Floats>(pairs << 32 | pairs >> 32) * interleave<0>(splat(-1.0f), splat(1.0f));
        x.set(at, x[at] * read(cos) + turned * read(sin));
    });
}

// TT_ROTATE or TT_ANGLES.
void apply_angles(const Frame& frame, const tt_op& op, const Segment& segment, int64_t sample, int64_t token, int64_t row) {
    const tt_angles& angles = segment.angles;
    const int64_t count = op.count, offset = sample * angles.batch_stride + (segment.advanced + segment.depth(token)) * count;
    Row cos = Row{const_cast<uint8_t*>(angles.cos), angles.dtype, 0}.part(offset, count);
    Row sin = Row{const_cast<uint8_t*>(angles.sin), angles.dtype, 0}.part(offset, count);
    if (op.form == TT_GIVEN_ANGLES) cos = row_of(frame, op.in, row).part(0, count), sin = cos.part(count, count);
    for (int64_t group = 0; op.code == TT_ROTATE && group < op.out.groups; ++group) {
        rotate(op.kind, cos, sin, row_of(frame, op.out, row, group));
    }
    for (int64_t at = 0; op.code == TT_ANGLES && at < count; at += kLanes) {
        const Row out = row_of(frame, op.out, row);
        out.part(0, count).set(Place<false>{at}, cos[at]);
        out.part(count, count).set(Place<false>{at}, sin[at]);
    }
}

void apply_to_streams(const Frame&, const tt_op&, int64_t token);  // In streams.h.

// In kv_panels.h. `head` counts through the segment's samples.
void store_in_cache(const Segment& segment, const tt_op& op, int64_t head, int64_t token, Row key, Row value);

void apply_at_position(const Frame& frame, const tt_op& op, int64_t row) {
    const Segment& segment = frame.segment_at(row);
    const int64_t sample = (row - segment.first_row) / segment.tokens;
    const int64_t token = segment.known + (row - segment.first_row) % segment.tokens;
    if (op.code == TT_ROTATE || op.code == TT_ANGLES) return apply_angles(frame, op, segment, sample, token, row);
    for (int64_t group = 0; op.code == TT_STORE && group < op.in.groups; ++group) {
        store_in_cache(segment, op, sample * op.in.groups + group, token, row_of(frame, op.in, row, group),
                       row_of(frame, op.other, row, group));
    }
    for (int64_t group = 0; op.code == TT_SCALE_BY_POSITION && group < op.out.groups; ++group) {
        const int64_t place = sample * segment.scales.batch_stride + segment.advanced + segment.depth(token);
        const float scale = load<float>(segment.scales.data + place * 4);
        const Row x = row_of(frame, op.out, row, group);
        each_vector(x.cols, [&](auto at) TT_INLINE_LAMBDA { x.set(at, x[at] * scale); });
    }
}

// TT_CLAMPED or TT_CAPPED. A NaN passes through.
[[gnu::noinline]] void activate_within_limits(const tt_op& op, const Row x, const Row other, const Row out) {
    const float limit = float(op.limit);
    for (int64_t at = 0; at < x.cols; at += kLanes) {
        Floats gate = x[at], up = other[at];
        if (op.form == TT_CAPPED) {
            up = soft_cap(gate, limit) * soft_cap(up, float(op.bound));
        } else {
            gate = gate > limit ? splat(limit) : gate;
            up = up > limit ? splat(limit) : up < -limit ? splat(-limit) : up;
        }
        out.set(Place<false>{at}, activated(op.kind, gate) * up);
    }
}

void apply(const Frame& frame, const tt_op& op, int64_t token) {
    if (op.code >= TT_COLLAPSE) return apply_to_streams(frame, op, token);
    if (op.code >= TT_SCALE_BY_POSITION) return apply_at_position(frame, op, token);
    const int64_t groups = op.out.groups, kind = op.kind;
    for (int64_t group = 0; group < groups; ++group) {
        auto row = [&](const tt_span& span) TT_INLINE_LAMBDA { return row_of(frame, span, token, group); };
        if (op.code == TT_NORM) {
            Row weight = vector_of(frame, op.weight);
            if (op.form == TT_BY_FEATURE) weight = weight.part(group * op.in.cols, op.in.cols);
            normalize(op, row(op.in), weight, vector_of(frame, op.second), row(op.out));
        } else if (op.code == TT_ACTIVATE && (op.form == TT_CLAMPED || op.form == TT_CAPPED)) {
            activate_within_limits(op, row(op.in), row(op.other), row(op.out));
        } else if (op.code == TT_ACTIVATE) {
            const Row x = row(op.in), other = row(op.other), out = row(op.out);
            each_vector(x.cols, [&](auto at) TT_INLINE_LAMBDA {
                Floats y = activated(kind, x[at]);
                out.set(at, other.data ? y * other[at] : y);
            });
        } else if (op.code == TT_ADD) {
            const Row x = row(op.in), other = row(op.other), out = row(op.out);
            const float scale = float(op.scale);
            each_vector(x.cols, [&](auto at) TT_INLINE_LAMBDA { out.set(at, x[at] + other[at] * scale); });
        } else {
            const Row x = row(op.in), out = row(op.out);
            float scale = float(op.scale);
            const Row weight = vector_of(frame, op.weight);
            const bool is_by_feature = op.form == TT_BY_FEATURE;
            const Row factors[] = {is_by_feature ? Row{} : weight, row_of(frame, op.other, token)};
            for (const Row& factor : factors) scale *= factor.data ? factor.number(0) : 1;
            each_vector(x.cols, [&](auto at) TT_INLINE_LAMBDA {
                out.set(at, is_by_feature ? x[at] * weight[at] * scale : x[at] * scale);
            });
        }
    }
}

}  // namespace
}  // namespace tt
