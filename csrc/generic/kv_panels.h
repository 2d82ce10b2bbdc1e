// Writes a token's key and value into the KV cache, and widens panels to fp32.
//
// Packed rows are first turned by a Hadamard matrix, which spreads a few large features over all
// of them (QuaRot; Ashkboos et al., 2024). The 4-bit levels are those of ggml's IQ4_NL.
#pragma once

#include "../program/kv_layout.h"

namespace tt {
namespace {

constexpr int kMostWidth = TT_MOST_HEAD_WIDTH, kKvBlockVectors = kKvBlock / kLanes;

// Multiplies by a matrix that is orthogonal and its own inverse.
[[gnu::noinline]] void hadamard(float* row, int64_t width) {
    const int64_t size = width & -width;
    const float scale = 1 / __builtin_sqrtf(float(size));
    alignas(64) float spare[kMostWidth];
    for (float* run = row; run < row + width; run += size) {
        float *from = run, *to = spare;
        for (int64_t done = 1; done < size; done *= 2, std::swap(from, to)) {
            for (int64_t at = 0; at < size / 2; at += kLanes) {
                Floats a = load<Floats>(from + at), b = load<Floats>(from + size / 2 + at);
                store(to + 2 * at, interleave<0>(a + b, a - b));
                store(to + 2 * at + kLanes, interleave<kLanes / 2>(a + b, a - b));
            }
        }
        for (int64_t at = 0; at < size; at += kLanes) store(run + at, load<Floats>(from + at) * scale);
    }
}

// A row in the basis that the cache has. A key's or query's `features` go to `exact` instead.
TT_INLINE void widen_row(const KvLayout& layout, int64_t width, const Row& row, float* out,
                         const int64_t* features = nullptr, float* exact = nullptr) {
    for (int64_t at = 0; at < width; at += kLanes) store(out + at, row[at]);
    for (int64_t i = 0; exact && i < layout.exact_count; ++i) exact[i] = out[features[i]], out[features[i]] = 0;
    if (is_packed(layout.format)) hadamard(out, width);
}

// Gives the scale as it is stored.
TT_INLINE float store_scale(uint8_t* to, float scale) {
    uint8_t halves[2 * kLanes];
    store_floats(halves, TT_BF16, splat(scale));
    std::memcpy(to, halves, 2);
    return load_floats(halves, TT_BF16)[0];
}

TT_INLINE float peak_of(const float* values, int64_t count) {
    Ints peaks = {};
    for (int64_t at = 0; at < count; at += kLanes) {
        Ints size = magnitude_bits(load<Floats>(values + at));
        peaks = size > peaks ? size : peaks;
    }
    return bits<float>(greatest_lane(peaks));
}

// The power of two that puts the largest value between 2^14 and 2^15, well within fp16's range.
TT_INLINE float fp16_scale(float peak) { return bits<float>(int32_t(most(bits<int32_t>(peak) >> 23, 15) - 14) << 23); }

TT_INLINE Ints q4_codes(Floats positions) {
    Ints codes = {};
    TT_UNROLL for (int i = 1; i < 16; ++i) {
        codes -= positions > 0.5f * float(Iq4Nl::kTable[i - 1] + Iq4Nl::kTable[i]);
    }
    return codes;
}

TT_INLINE Floats q4_levels(Ints codes) {
    return to_floats(Ints(Unsigneds(look_up(Iq4Nl::kTable, codes)) << 24) >> 24);
}

// Tries the largest value at several levels near either end, and fits the scale to the best.
TT_INLINE float q4_scale(const Floats (&x)[kKvBlockVectors], float peak) {
    float best = 0, scale = peak / 127;
    for (float level : {-136.f, -124.f, -112.f, 112.f, 124.f, 136.f}) {
        Floats products = {}, squares = {};
        TT_UNROLL for (Floats part : x) {
            Floats levels = q4_levels(q4_codes(part * (level / peak)));
            products = multiply_add(levels, part, products);
            squares = multiply_add(levels, levels, squares);
        }
        float product = sum_lanes<float>(products), fitted = product / sum_lanes<float>(squares);
        if (float fit = fitted * (product / peak); fit > best) best = fit, scale = fitted;
    }
    return scale;
}

// A block with an infinity or a NaN gets such a scale, so that it shows in the results.
TT_INLINE void round_kv_block(int64_t format, const float* values, uint8_t* codes, uint8_t* stored_scale) {
    Floats x[kKvBlockVectors];
    TT_UNROLL for (int v = 0; v < kKvBlockVectors; ++v) x[v] = load<Floats>(values + v * kLanes);
    float peak = peak_of(values, kKvBlock);
    float scale = store_scale(stored_scale, format == TT_Q4 && peak > 0 ? q4_scale(x, peak) : peak / 127);
    float inverse = scale == 0 ? 0 : 1 / scale;
    if (format == TT_INT8) {
        TT_UNROLL for (int v = 0; v < kKvBlockVectors; ++v) {
            store_int8(codes + v * kLanes, nearest_ints(clamp(x[v] * inverse, -127, 127)));
        }
        return;
    }
    TT_UNROLL for (int v = 0; v < kKvBlockVectors / 2; ++v) {
        Ints high = q4_codes(x[v + kKvBlockVectors / 2] * inverse);
        store_int8(codes + v * kLanes, q4_codes(x[v] * inverse) + ((high ^ 8) - 8) * 16);
    }
}

// Writes a row's elements side by side, and its scales a panel apart.
[[gnu::noinline]] void encode_row(int64_t format, const KvHalf& half, const float* values, uint8_t* elements, uint8_t* scales) {
    if (!is_packed(format)) {
        const float inverse = half.scale_bytes ? 1 / store_scale(scales, fp16_scale(peak_of(values, half.width))) : 1;
        for (int64_t at = 0; at < half.width; at += kLanes) {
            store_floats(elements + at * element_bytes(format), format, load<Floats>(values + at) * inverse);
        }
        return;
    }
    for (int64_t block = 0, blocks = half.scale_bytes / 2; block < blocks; ++block) {
        round_kv_block(format, values + block * kKvBlock, elements + block * (half.row_bytes / blocks),
                       scales + block * kPanel * 2);
    }
}

template <class Element>
TT_INLINE void scatter(const uint8_t* elements, int64_t nbytes, uint8_t* panel, int64_t place) {
    for (int64_t at = 0; at < nbytes; at += sizeof(Element)) {
        store(panel + at * kPanel + place * int64_t(sizeof(Element)), load<Element>(elements + at));
    }
}

TT_INLINE void scatter_key(int64_t format, const uint8_t* elements, int64_t nbytes, uint8_t* panel, int64_t place) {
    if (is_packed(format)) return scatter<uint8_t>(elements, nbytes, panel, place);
    if (format == TT_FP32) return scatter<uint32_t>(elements, nbytes, panel, place);
    scatter<uint16_t>(elements, nbytes, panel, place);
}

TT_INLINE int64_t cache_offset(const Segment& segment, int64_t width, int64_t head, int64_t position) {
    return (head * segment.cache.capacity + position) * width * element_bytes(segment.dtype);
}

TT_INLINE void store_in_rows(const Segment& segment, int64_t head, int64_t token, const Row key, const Row value) {
    int64_t offset = cache_offset(segment, key.cols, head, segment.cache.past + token);
    const Row keys{segment.cache.keys + offset, segment.dtype, key.cols};
    const Row values{segment.cache.values + offset, segment.dtype, key.cols};
    each_vector(key.cols, [&](auto at) TT_INLINE_LAMBDA {
        keys.set(at, key[at]);
        values.set(at, value[at]);
    });
}

void store_in_cache(const Segment& segment, const tt_op& op, int64_t head, int64_t token, const Row key, const Row value) {
    if (!segment.cache.pages) return store_in_rows(segment, head, token, key, value);
    const int64_t dtype = segment.dtype, size = element_bytes(dtype);
    const KvLayout layout = kv_layout(segment.cache, dtype, op);
    const KvHalf &keys = layout.keys, &values = layout.values;
    const int64_t place = (segment.cache.past + token) % kPanel;
    uint8_t* panel = panel_of(segment.cache, layout, head, segment.cache.past + token);
    uint8_t elements[kMostWidth * 4];
    alignas(64) float row[kMostWidth], exact[kMostWidth];
    widen_row(layout, keys.width, key, row, segment.cache.exact, exact);
    encode_row(layout.format, keys, row, elements, panel + keys.scales_offset + place * 2);
    scatter_key(layout.format, elements, keys.row_bytes, panel, place);
    for (int64_t at = 0; at < layout.exact_count; at += kLanes) {
        store_floats(elements + at * size, dtype, load_part(reinterpret_cast<uint8_t*>(exact), TT_FP32, 1, at, layout.exact_count));
    }
    scatter_key(dtype, elements, layout.exact_count * size, panel + layout.exact_offset, place);
    widen_row(layout, values.width, value, row);
    encode_row(layout.format, values, row, panel + values.offset + place * values.row_bytes,
               panel + values.scales_offset + place * 2);
}

// The levels of the low and of the high codes in kLanes bytes.
TT_INLINE void q4_pair(const uint8_t* bytes, Floats& low, Floats& high) {
    Unsigneds both = Unsigneds(load_int8(bytes));
    Ints levels = look_up(Iq4Nl::kTable, Ints((both << 24 & 0x0F000000) | (both << 12 & 0x000F0000)));
    low = to_floats(levels >> 24);
    high = to_floats(Ints(Unsigneds(levels) << 8) >> 24);
}

// Keys go to [feature][kTileKeys], and values to [key][stride].
template <int Format, bool IsScaled>
[[gnu::noinline]] void widen_panel(const KvLayout& layout, const uint8_t* panel, float* keys, float* values,
                                   int64_t stride) {
    const int64_t width = layout.keys.width, value_width = layout.values.width, row_bytes = layout.values.row_bytes;
    const uint8_t* rows = panel + layout.values.offset;
    const uint8_t *scales = panel + layout.keys.scales_offset, *value_scales = panel + layout.values.scales_offset;
    if constexpr (Format != TT_INT8 && Format != TT_Q4) {
        constexpr int size = Format == TT_FP32 ? 4 : 2;
        auto widen = [](const uint8_t* from, Floats scale) TT_INLINE_LAMBDA {
            return IsScaled ? load_floats(from, Format) * scale : load_floats(from, Format);
        };
        Floats key_factors[kPanel / kLanes] = {};
        float factors[kPanel] = {};
        for (int at = 0; IsScaled && at < kPanel; at += kLanes) {
            key_factors[at / kLanes] = load_floats(scales + at * 2, TT_BF16);
            store(factors + at, load_floats(value_scales + at * 2, TT_BF16));
        }
        for (int64_t i = 0; i < width; ++i) {
            TT_UNROLL for (int at = 0; at < kPanel; at += kLanes) {
                store(keys + i * kTileKeys + at, widen(panel + (i * kPanel + at) * size, key_factors[at / kLanes]));
            }
        }
        for (int token = 0; token < kPanel; ++token, rows += row_bytes, values += stride) {
            const Floats scale = splat(factors[token]);
            for (int64_t run = 0; run < value_width; run += kPanel) {
                TT_UNROLL for (int at = 0; at < kPanel; at += kLanes) {
                    store(values + run + at, widen(rows + (run + at) * size, scale));
                }
            }
        }
    } else {
        constexpr int block_bytes = Format == TT_Q4 ? kKvBlock / 2 : kKvBlock;
        // The second feature of a byte is `gap` floats after the first.
        auto widen = [](const uint8_t* codes, Floats scale, float* out, int gap) TT_INLINE_LAMBDA {
            if (Format == TT_INT8) return store(out, to_floats(load_int8(codes)) * scale);
            Floats low, high;
            q4_pair(codes, low, high);
            store(out, low * scale);
            store(out + gap, high * scale);
        };
        for (int64_t block = 0; block < width / kKvBlock; ++block) {
            TT_UNROLL for (int at = 0; at < kPanel; at += kLanes) {
                const Floats scale = load_floats(scales + (block * kPanel + at) * 2, TT_BF16);
                const uint8_t* codes = panel + block * block_bytes * kPanel + at;
                float* out = keys + block * kKvBlock * kTileKeys + at;
                TT_UNROLL for (int i = 0; i < block_bytes; ++i) {
                    widen(codes + i * kPanel, scale, out + i * kTileKeys, block_bytes * kTileKeys);
                }
            }
        }
        for (int64_t block = 0; block < value_width / kKvBlock; ++block) {
            float factors[kPanel];
            TT_UNROLL for (int at = 0; at < kPanel; at += kLanes) {
                store(factors + at, load_floats(value_scales + (block * kPanel + at) * 2, TT_BF16));
            }
            const uint8_t* codes = rows + block * block_bytes;
            float* out = values + block * kKvBlock;
            for (int token = 0; token < kPanel; ++token, codes += row_bytes, out += stride) {
                const Floats scale = splat(factors[token]);
                TT_UNROLL for (int at = 0; at < block_bytes; at += kLanes) widen(codes + at, scale, out + at, block_bytes);
            }
        }
    }
}

TT_INLINE auto panel_widener(const KvLayout& layout) {
    switch (layout.format) {
        case TT_FP32: return &widen_panel<TT_FP32, false>;
        case TT_FP16: return layout.keys.scale_bytes ? &widen_panel<TT_FP16, true> : &widen_panel<TT_FP16, false>;
        case TT_BF16: return &widen_panel<TT_BF16, false>;
        case TT_INT8: return &widen_panel<TT_INT8, true>;
    }
    return &widen_panel<TT_Q4, true>;
}

}  // namespace
}  // namespace tt
