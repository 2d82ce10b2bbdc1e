// Prepares one token's activations for a product.
#pragma once

namespace tt {
namespace {

constexpr int kInputVectors = kInputBlock / kLanes;

TT_INLINE RoundedBlock round_block(const Floats (&x)[kInputVectors]) {
    // As integers, infinities and NaNs are greater than every finite magnitude.
    Ints peaks = {};
    TT_UNROLL for (Floats part : x) {
        Ints size = magnitude_bits(part);
        peaks = size > peaks ? size : peaks;
    }
    float peak = bits<float>(greatest_lane(peaks));
    // Below this the reciprocal overflows; such a block counts as zero.
    bool usable = peak >= 0x1p-120f && peak < __builtin_inff();

    RoundedBlock block = {};
    Ints sums[2] = {};
    if (usable) {
        float inverse = 127 / peak;
        TT_UNROLL for (int v = 0; v < kInputVectors; ++v) {
            Ints codes = nearest_ints(x[v] * inverse);
            store_int8(block.codes + v * kLanes, codes);
            sums[2 * v / kInputVectors] += codes;
        }
    }
    // One sum over the lanes serves both halves, as each fits in 16 bits.
    int32_t both = sum_lanes<int32_t>(sums[0] + sums[1] * 65536);
    int32_t first = int16_t(both), second = (both - first) / 65536, sum = first + second;
    block.half_origins_less_32[0] = kFloatOrigin - 32 * first;
    block.half_origins_less_32[1] = kFloatOrigin - 32 * second;
    // An infinite or NaN scale times a dot product of zero makes all the token's outputs NaN.
    block.scale = peak / 127;
    block.total = block.scale * float(sum);
    block.origin_less_8 = kFloatOrigin - 8 * sum;
    block.origin_less_128 = kFloatOrigin - 128 * sum;
    return block;
}

// Rounds the token whose activations from column `at` on are `read(at)`.
template <class Read>
TT_INLINE void round_values(int64_t token, const Rounded& rounded, Read read) {
    int64_t first = token - token % rounded.group;
    int64_t group = least(rounded.group, rounded.tokens - first);
    RoundedBlock* out = rounded.data + first * rounded.blocks + (token - first);
    for (int64_t b = 0; b < rounded.blocks; ++b) {
        Floats values[kInputVectors];
        TT_UNROLL for (int v = 0; v < kInputVectors; ++v) {
            values[v] = read(b * kInputBlock + v * kLanes);
        }
        out[b * group] = round_block(values);
    }
}

void round_token(const tt_floats& x, int64_t cols, int64_t token, const Rounded& rounded) {
    if (cols == 0) return;
    const uint8_t* row = element(x, token, 0);
    round_values(token, rounded, [&](int64_t at) TT_INLINE_LAMBDA {
        return load_part(row, x.dtype, x.col_stride, at, cols);
    });
}

void widen_token(const tt_floats& x, int64_t cols, int64_t token, const Widened& widened) {
    for (int64_t at = 0; at < cols; at += kLanes) {
        store(widened.data + token * widened.stride + at,
              load_part(element(x, token, 0), x.dtype, x.col_stride, at, cols));
    }
}

}  // namespace
}  // namespace tt
