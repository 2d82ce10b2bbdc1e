// Rotary embedding, the KV cache, and attention with a running softmax.
//
// Keys and values are widened a tile at a time, the keys transposed. In a score a lane is then a
// key, and in an output a feature, so each is one chain of multiply-adds. A tile that a query
// cannot see leaves its sums as they are. So a query's bits do not depend on the other queries.
#pragma once

namespace tt {
namespace {

constexpr int kTileKeys = 64, kKeyVectors = kTileKeys / kLanes;
// The register tile: so many queries by so many vectors.
constexpr int kGroupQueries = 6, kSpanVectors = kRegisters / 8, kSpan = kSpanVectors * kLanes;
constexpr int kMostWidth = TT_MOST_HEAD_WIDTH;
constexpr float kInfinity = __builtin_inff();

// The lanes of `a` and `b` in turn, from lane `From` of each.
template <int From, int... I>
TT_INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, I...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (From + I / 2 + I % 2 * kLanes)...);
#else
    return __builtin_shuffle(a, b, Ints{(From + I / 2 + I % 2 * kLanes)...});
#endif
}

TT_INLINE void transpose(Floats (&square)[kLanes]) {
    constexpr int half = kLanes / 2;
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
    TT_UNROLL for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
        Floats mixed[kLanes];
        TT_UNROLL for (int i = 0; i < half; ++i) {
            mixed[2 * i] = interleave<0>(square[i], square[i + half], lanes);
            mixed[2 * i + 1] = interleave<half>(square[i], square[i + half], lanes);
        }
        TT_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = mixed[i];
    }
}

// Normalizes and rotates one query (`which` is 2) or key (3). Writes whole vectors to `out`.
void position_head(const Attention& a, int64_t sample, int64_t token, int64_t col, int which,
                   float* out) {
    const tt_pass& pass = a.pass;
    int64_t width = a.block.head_width, half = width / 2;
    Row x{element(a.projected, sample * pass.tokens + token, col), pass.dtype, width};
    Row weight{a.block.norms[which].data, a.block.norms[which].dtype, width};
    float scale = weight.data ? inverse_rms(x, float(a.block.epsilons[which])) : 1;
    for (int64_t at = 0; at < width; at += kLanes) {
        store(out + at, weight.data ? x[at] * scale * weight[at] : x[at]);
    }
    if (!pass.cos) return;
    float turned[kMostWidth + 2 * kLanes];
    store(turned + width, Floats{});
    for (int64_t i = 0; i < half; ++i) turned[i] = -out[half + i];
    std::memcpy(turned + half, out, size_t(half) * sizeof(float));
    int64_t offset = (sample * pass.angle_batch_stride + token * width) * element_bytes(pass.dtype);
    Row cos{pass.cos + offset, pass.dtype, width}, sin{pass.sin + offset, pass.dtype, width};
    for (int64_t at = 0; at < width; at += kLanes) {
        store(out + at, load<Floats>(out + at) * cos[at] + load<Floats>(turned + at) * sin[at]);
    }
}

TT_INLINE int64_t cache_offset(const Attention& a, int64_t head, int64_t position) {
    return (head * a.pass.capacity + position) * a.block.head_width * element_bytes(a.pass.dtype);
}

void append_to_cache(const Attention& a, int64_t head) {
    const tt_pass& pass = a.pass;
    int64_t width = a.block.head_width, sample = head / a.block.kv_heads;
    int64_t key_col = (a.block.heads + head % a.block.kv_heads) * width;
    int64_t value_col = key_col + a.block.kv_heads * width;
    for (int64_t token = 0; token < pass.tokens; ++token) {
        int64_t offset = cache_offset(a, head, pass.past + token);
        float key[kMostWidth];
        position_head(a, sample, token, key_col, 3, key);
        for (int64_t at = 0; at < width; at += kLanes) {
            store_part(pass.keys + offset, pass.dtype, at, width, load<Floats>(key + at));
        }
        const uint8_t* value = element(a.projected, sample * pass.tokens + token, value_col);
        std::memcpy(pass.values + offset, value, size_t(width * element_bytes(pass.dtype)));
    }
}

// sums[q][:] += left[q][i] * right[i][:] for each i below `depth`, over kSpan columns.
template <int Q>
TT_INLINE void add_products(Floats (&sums)[Q][kSpanVectors], const float* left, int64_t left_stride,
                            const float* right, int64_t right_stride, int64_t depth) {
    for (int64_t i = 0; i < depth; ++i, right += right_stride) {
        Floats line[kSpanVectors];
        TT_UNROLL for (int v = 0; v < kSpanVectors; ++v) line[v] = load<Floats>(right + v * kLanes);
        TT_UNROLL for (int q = 0; q < Q; ++q) {
            Floats factor = splat(left[q * left_stride + i]);
            TT_UNROLL for (int v = 0; v < kSpanVectors; ++v) {
                sums[q][v] = multiply_add(factor, line[v], sums[q][v]);
            }
        }
    }
}

// Some queries of one key head, on their way along its keys.
class Attending {
  public:
    Attending(const Attention& a, int64_t head, int64_t first_query, int64_t count)
        : a(a), pass(a.pass), head(head), count(count), width(a.block.head_width),
          stride(divide_up(width, kSpan) * kSpan) {
        int64_t sharing = a.block.heads / a.block.kv_heads, sample = head / a.block.kv_heads;
        std::memset(outputs, 0, size_t(count * stride) * sizeof(float));
        for (int64_t q = 0; q < count; ++q) {
            int64_t token = (first_query + q) / sharing;
            int64_t own = head % a.block.kv_heads * sharing + (first_query + q) % sharing;
            position_head(a, sample, token, own * width, 2, queries + q * stride);
            Query& query = states[q];
            query.total = Floats{};
            query.peak = -__FLT_MAX__;
            query.end = pass.past + (pass.mask_kind == TT_SEE_EARLIER ? token + 1 : pass.tokens);
            query.mask_at = sample * pass.mask_batch_stride + own * pass.mask_head_stride +
                            token * pass.mask_token_stride;
            query.result = element(a.projected, sample * pass.tokens + token, own * width);
        }
    }

    void run() {
        int64_t end = states[count - 1].end;
        for (int64_t key = 0; key < end; key += kTileKeys) {
            int64_t keys = least(kTileKeys, end - key);
            bool is_staged = false;
            for (int64_t q = 0; q < count; q += kGroupQueries) {
                if (!any_sees(q, least(q + kGroupQueries, count), key, keys)) continue;
                if (!is_staged) stage(key, keys);
                is_staged = true;
                with_count<kGroupQueries>(
                    count - q, [&](auto size) { visit<decltype(size)::value>(q, key, keys); });
            }
        }
        for (int64_t q = 0; q < count; ++q) {
            // A query that sees nothing gives zeros, as in torch.
            float total = sum_lanes<float>(states[q].total), scale = total == 0 ? 0 : 1 / total;
            for (int64_t at = 0; at < width; at += kLanes) {
                Floats mean = load<Floats>(outputs + q * stride + at) * scale;
                store_part(states[q].result, pass.dtype, at, width, mean);
            }
        }
    }

  private:
    struct Query {
        Floats total;  // Of exp(score - peak), lane by lane.
        float peak;
        int64_t end, mask_at;
        uint8_t* result;
    };

    const Attention& a;
    const tt_pass& pass;
    const int64_t head, count, width, stride;
    Query states[kMostQueries];
    alignas(64) float queries[kMostQueries * kMostWidth];
    alignas(64) float outputs[kMostQueries * kMostWidth];
    alignas(64) float tile_keys[kMostWidth * kTileKeys];    // [feature][key]
    alignas(64) float tile_values[kTileKeys * kMostWidth];  // [key][feature]

    bool any_sees(int64_t first, int64_t end, int64_t key, int64_t keys) const {
        if (pass.mask_kind != TT_SEE_WHERE_TRUE) return key < states[end - 1].end;
        for (int64_t q = first; q < end; ++q) {
            const uint8_t* mask = pass.mask + states[q].mask_at + key;
            uint8_t any = 0;
            for (int64_t i = 0; i < keys; ++i) any |= mask[i];
            if (any) return true;
        }
        return false;
    }

    void stage(int64_t key, int64_t keys) {
        bool is_whole = keys == kTileKeys && width % kLanes == 0;
        if (is_whole && pass.dtype == TT_BF16) return stage_as<TT_BF16, true>(key, keys);
        if (is_whole && pass.dtype == TT_FP16) return stage_as<TT_FP16, true>(key, keys);
        if (is_whole) return stage_as<TT_FP32, true>(key, keys);
        stage_as<TT_FP32, false>(key, keys);
    }

    // A tile that is not whole is padded with zeros, and takes its dtype from the pass.
    template <int Dtype, bool IsWhole>
    [[gnu::noinline]] void stage_as(int64_t key, int64_t keys) {
        const int64_t width = this->width, stride = this->stride;
        const int64_t dtype = IsWhole ? Dtype : pass.dtype, size = element_bytes(dtype);
        const int64_t row_bytes = width * size, offset = cache_offset(a, head, key);
        const uint8_t *from_keys = pass.keys + offset, *from_values = pass.values + offset;
        auto read = [&](const uint8_t* from, int64_t row, int64_t at) TT_INLINE_LAMBDA {
            if constexpr (IsWhole) return load_floats(from + row * row_bytes + at * size, dtype);
            return row < keys ? load_part(from + row * row_bytes, dtype, 1, at, width) : Floats{};
        };
        int64_t ahead = kTileKeys * row_bytes;
        for (int64_t first = 0; first < kTileKeys; first += kLanes) {
            for (int64_t at = 0; at < width; at += kLanes) {
                for (int64_t i = 0; IsWhole && i < kLanes * kLanes * size; i += 64, ahead += 64) {
                    prefetch<2>(from_keys, ahead);
                    prefetch<2>(from_values, ahead);
                }
                Floats square[kLanes];
                TT_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = read(from_keys, first + i, at);
                transpose(square);
                TT_UNROLL for (int i = 0; i < kLanes; ++i) {
                    store(tile_keys + (at + i) * kTileKeys + first, square[i]);
                    store(tile_values + (first + i) * stride + at, read(from_values, first + i, at));
                }
            }
        }
        for (int64_t at = divide_up(width, kLanes) * kLanes; at < stride; at += kLanes) {
            for (int64_t i = 0; i < keys; ++i) store(tile_values + i * stride + at, Floats{});
        }
    }

    // Scales and masks one query's scores.
    TT_INLINE void mask(const Query& query, int64_t key, Floats (&scores)[kKeyVectors]) const {
        int64_t keys = least(query.end - key, kTileKeys);
        TT_UNROLL for (Floats& score : scores) score *= float(a.block.score_scale);
        if (pass.mask_kind == TT_ADD_TO_SCORES) {
            Row row{pass.mask + (query.mask_at + key) * element_bytes(pass.dtype), pass.dtype, keys};
            for (int v = 0; v < kKeyVectors; ++v) scores[v] += row[v * kLanes];
        }
        if (pass.mask_kind != TT_SEE_WHERE_TRUE && keys == kTileKeys) return;
        uint8_t copy[kTileKeys] = {};
        const uint8_t* seen = copy;
        if (pass.mask_kind != TT_SEE_WHERE_TRUE) {
            std::memset(copy, 1, size_t(most(keys, 0)));
        } else if (keys < kTileKeys) {
            std::memcpy(copy, pass.mask + query.mask_at + key, size_t(keys));
        } else {
            seen = pass.mask + query.mask_at + key;
        }
        TT_UNROLL for (int v = 0; v < kKeyVectors; ++v) {
            scores[v] = load_int8(seen + v * kLanes) != 0 ? scores[v] : splat(-kInfinity);
        }
    }

    // Turns scores into weights. Returns the factor by which the earlier weights shrink.
    TT_INLINE static Floats weigh(Query& query, Floats (&scores)[kKeyVectors]) {
        Floats peaks = splat(query.peak);
        TT_UNROLL for (Floats score : scores) peaks = score > peaks ? score : peaks;
        float peak = fold<float, kLanes>(peaks, [](auto x, auto y) { return x > y ? x : y; });
        Floats shrink = exponential(splat(query.peak - peak)), total = query.total * shrink;
        TT_UNROLL for (Floats& score : scores) total += score = exponential(score - peak);
        query.peak = peak;
        query.total = total;
        return shrink;
    }

    template <int Q>
    [[gnu::noinline]] void visit(int64_t first, int64_t key, int64_t keys) {
        const int64_t stride = this->stride;
        Floats scores[Q][kKeyVectors], shrink[Q];
        for (int at = 0; at < kKeyVectors; at += kSpanVectors) {
            Floats sums[Q][kSpanVectors] = {};
            add_products(sums, queries + first * stride, stride, tile_keys + at * kLanes, kTileKeys,
                         width);
            TT_UNROLL for (int q = 0; q < Q; ++q) {
                TT_UNROLL for (int v = 0; v < kSpanVectors; ++v) scores[q][at + v] = sums[q][v];
            }
        }
        for (int q = 0; q < Q; ++q) {
            mask(states[first + q], key, scores[q]);
            shrink[q] = weigh(states[first + q], scores[q]);
        }
        for (int64_t at = 0; at < width; at += kSpan) {
            float* output = outputs + first * stride + at;
            Floats sums[Q][kSpanVectors];
            TT_UNROLL for (int q = 0; q < Q; ++q) {
                TT_UNROLL for (int v = 0; v < kSpanVectors; ++v) {
                    sums[q][v] = load<Floats>(output + q * stride + v * kLanes) * shrink[q];
                }
            }
            add_products(sums, reinterpret_cast<const float*>(scores), kTileKeys, tile_values + at,
                         stride, keys);
            TT_UNROLL for (int q = 0; q < Q; ++q) {
                TT_UNROLL for (int v = 0; v < kSpanVectors; ++v) {
                    store(output + q * stride + v * kLanes, sums[q][v]);
                }
            }
        }
    }
};

void attend(const Attention& a, int64_t head, int64_t first_query, int64_t queries) {
    Attending(a, head, first_query, queries).run();
}

}  // namespace
}  // namespace tt
