// What a decoder block does to a token between its products. The arithmetic is in fp32.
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

// Contiguous floats, with zeros beyond their end.
struct Row {
    const uint8_t* data;
    int64_t dtype, cols;

    TT_INLINE Floats operator[](int64_t at) const { return load_part(data, dtype, 1, at, cols); }
};

TT_INLINE float inverse_rms(const Row& x, float epsilon) {
    Floats sums = {};
    for (int64_t at = 0; at < x.cols; at += kLanes) sums = multiply_add(x[at], x[at], sums);
    return 1 / __builtin_sqrtf(sum_lanes<float>(sums) / float(x.cols) + epsilon);
}

void add_scaled(const uint8_t* x, const uint8_t* change, float scale, uint8_t* out, int64_t dtype,
                int64_t cols) {
    Row first{x, dtype, cols}, second{change, dtype, cols};
    for (int64_t at = 0; at < cols; at += kLanes) {
        store_part(out, dtype, at, cols, first[at] + second[at] * scale);
    }
}

void round_normalized(const uint8_t* x, int64_t dtype, int64_t cols, const Norm& norm,
                      int64_t token, const Rounded& rounded) {
    Row row{x, dtype, cols}, weight{norm.weight.data, norm.weight.dtype, cols};
    float scale = inverse_rms(row, norm.epsilon);
    round_values(token, rounded,
                 [&](int64_t at) TT_INLINE_LAMBDA { return row[at] * scale * weight[at]; });
}

// silu(gate) * up.
void round_gated(const uint8_t* gate, const uint8_t* up, int64_t dtype, int64_t cols, int64_t token,
                 const Rounded& rounded) {
    Row gates{gate, dtype, cols}, ups{up, dtype, cols};
    round_values(token, rounded, [&](int64_t at) TT_INLINE_LAMBDA {
        Floats x = gates[at];
        return x / (1.0f + exponential(-x)) * ups[at];
    });
}

}  // namespace
}  // namespace tt
