// Prepares one token's activations for a product.
#pragma once

namespace tt {
namespace {

// Beside a token's typical block peak: the size that makes it one with outliers, and the size from
// which its values then count as such. GPT-2's last hidden state has two or three; few others do.
constexpr float kOutlierRatio = 16, kSetAsideRatio = 8;
constexpr int64_t kFewestBlocksForOutliers = 8, kMostOutliers = 8;

TT_INLINE InputBlock round_block(const Floats (&x)[kInputVectors]) {
    // As integers, infinities and NaNs are greater than every finite magnitude.
    Ints peaks = {};
    TT_UNROLL for (Floats part : x) {
        Ints size = magnitude_bits(part);
        peaks = size > peaks ? size : peaks;
    }
    float peak = bits<float>(greatest_lane(peaks));
    // Below this the reciprocal overflows; such a block counts as zero.
    bool usable = peak >= 0x1p-120f && peak < __builtin_inff();

    InputBlock block = {};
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

// The size above which a token's values are set aside, from its rounded blocks. Mostly infinite.
TT_INLINE float outlier_limit(const InputBlock* blocks, int64_t count, int64_t stride) {
    if (count > INT32_MAX / kInputBlock) return __builtin_inff();  // An `Outlier` has no such column.
    // The mean of floats' bits is about their geometric mean, which a few large ones hardly move.
    int64_t sum = 0, used = 0;
    int32_t greatest = 0;
    for (int64_t b = 0; b < count; ++b) {
        const int32_t scale = bits<int32_t>(blocks[b * stride].scale) & 0x7FFFFFFF;
        sum += scale, used += scale != 0, greatest = scale > greatest ? scale : greatest;
    }
    if (used < kFewestBlocksForOutliers || greatest >= 0x7F800000) return __builtin_inff();
    const float typical = bits<float>(int32_t(sum / used));
    if (bits<float>(greatest) <= kOutlierRatio * typical) return __builtin_inff();
    return kSetAsideRatio * 127 * typical;
}

// Rounds a block again without its values above `limit`, as far as there is room to list them.
[[gnu::noinline]] InputBlock set_aside(Floats (&x)[kInputVectors], int64_t first_col, float limit,
                                       Outlier*& next, const Outlier* end, int64_t stride) {
    for (int c = 0; c < kInputBlock && next < end; ++c) {
        const float value = x[c / kLanes][c % kLanes];
        if (__builtin_fabsf(value) <= limit) continue;
        *next = {int32_t(first_col + c), value};
        next += stride;
        x[c / kLanes][c % kLanes] = 0;
    }
    return round_block(x);
}

// Rounds the token whose activations from column `at` on are `read(at)`.
template <class Read>
TT_INLINE void round_values(int64_t token, const Rounded& rounded, Read read) {
    int64_t first = token - token % rounded.group;
    int64_t group = least(rounded.group, rounded.tokens - first);
    InputBlock* out = rounded.data + first * rounded.blocks + (token - first);
    Floats values[kInputVectors];
    auto read_block = [&](int64_t b, Floats (&to)[kInputVectors]) TT_INLINE_LAMBDA {
        TT_UNROLL for (int v = 0; v < kInputVectors; ++v) to[v] = read(b * kInputBlock + v * kLanes);
    };
    for (int64_t b = 0; b < rounded.blocks; ++b) {
        read_block(b, values);
        out[b * group] = round_block(values);
    }

    Outlier* next = rounded.outliers + token;
    const Outlier* end = next + least(rounded.blocks - 1, kMostOutliers) * rounded.tokens;
    const float limit = outlier_limit(out, rounded.blocks, group);
    for (int64_t b = 0; limit < __builtin_inff() && b < rounded.blocks && next < end; ++b) {
        if (out[b * group].scale * 127 <= limit) continue;
        Floats again[kInputVectors];
        read_block(b, again);
        out[b * group] = set_aside(again, b * kInputBlock, limit, next, end, rounded.tokens);
    }
    next->col = -1;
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
