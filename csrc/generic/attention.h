// Attention over the KV cache, with a running softmax.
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
// What `most_queries` allows, and their features in all.
constexpr int kMostQueries = 96, kQueryFloats = kMostQueries * 256;
constexpr float kInfinity = __builtin_inff();

// sums[q][:] += left[q][i] * right[i][:] for each i below `depth`, over kSpan columns.
template <int Q>
TT_INLINE void add_products(Floats (&sums)[Q][kSpanVectors], const float* left, int64_t left_stride,
                            const void* lines, int64_t right_stride, int64_t depth) {
    auto* right = static_cast<const uint8_t*>(lines);
    for (int64_t i = 0; i < depth; ++i, right += right_stride * 4) {
        Floats line[kSpanVectors];
        TT_UNROLL for (int v = 0; v < kSpanVectors; ++v) line[v] = load<Floats>(right + v * kLanes * 4);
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
    Attending(const Frame& frame, const tt_op& op, int64_t head, int64_t first_query, int64_t count)
        : op(op), pass(frame.pass), dtype(pass.tokens.dtype), head(head), count(count),
          width(op.in.cols), stride(divide_up(width, kSpan) * kSpan),
          reads_in_place(dtype == TT_FP32 && width == stride) {
        const int64_t sharing = op.in.groups / op.count, sample = head / op.count;
        const tt_mask& mask = pass.mask;
        const Row sinks = vector_of(frame, op.weight);
        std::memset(outputs, 0, size_t(count * stride) * sizeof(float));
        for (int64_t q = 0; q < count; ++q) {
            int64_t token = (first_query + q) / sharing, row = sample * pass.tokens.tokens + token;
            int64_t own = head % op.count * sharing + (first_query + q) % sharing;
            const Row x = row_of(frame, op.in, row, own);
            for (int64_t at = 0; at < width; at += kLanes) store(queries + q * stride + at, x[at]);
            Query& query = states[q];
            // A sink is a key whose value is zero.
            query.total = Floats{sinks.data ? 1.0f : 0.0f};
            query.peak = sinks.data ? sinks.number(own) : -__FLT_MAX__;
            query.end = pass.cache.length;
            if (mask.kind == TT_SEE_EARLIER) query.end = least(query.end, pass.cache.past + token + 1);
            query.mask_at = !mask.data ? 0 : sample * mask.batch_stride + own * mask.head_stride + token * mask.token_stride;
            query.result = row_of(frame, op.out, row, own);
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
                states[q].result.set(Place<false>{at}, mean);
            }
        }
    }

  private:
    struct Query {
        Floats total;  // Of exp(score - peak), lane by lane.
        float peak;
        int64_t end, mask_at;
        Row result;
    };

    const tt_op& op;
    const tt_pass& pass;
    const int64_t dtype, head, count, width, stride;
    const bool reads_in_place;  // Whether the cache's values already are what a tile would hold.
    Query states[kMostQueries];
    alignas(64) float queries[kQueryFloats];
    alignas(64) float outputs[kQueryFloats];
    alignas(64) float tile_keys[kMostWidth * kTileKeys];    // [feature][key]
    alignas(64) float tile_values[kTileKeys * kMostWidth];  // [key][feature]

    bool any_sees(int64_t first, int64_t end, int64_t key, int64_t keys) const {
        if (pass.mask.kind != TT_SEE_WHERE_TRUE) return key < states[end - 1].end;
        for (int64_t q = first; q < end; ++q) {
            const uint8_t* mask = pass.mask.data + states[q].mask_at + key;
            uint8_t any = 0;
            for (int64_t i = 0; i < keys; ++i) any |= mask[i];
            if (any) return true;
        }
        return false;
    }

    void stage(int64_t key, int64_t keys) {
        if (width % kLanes) return stage_as<TT_FP32, false>(key, keys);
        if (dtype == TT_BF16) return stage_as<TT_BF16, true>(key, keys);
        if (dtype == TT_FP16) return stage_as<TT_FP16, true>(key, keys);
        stage_as<TT_FP32, true>(key, keys);
    }

    // Rows of whole vectors have a constant dtype. Keys past the last are masked, whatever they are.
    template <int Dtype, bool IsWhole>
    [[gnu::noinline]] void stage_as(int64_t key, int64_t keys) {
        const int64_t width = this->width, stride = this->stride;
        const int64_t dtype = IsWhole ? Dtype : this->dtype, size = element_bytes(dtype);
        const int64_t row_bytes = width * size, offset = cache_offset(pass, width, head, key);
        uint8_t *from_keys = pass.cache.keys + offset, *from_values = pass.cache.values + offset;
        auto read = [&](uint8_t* from, int64_t row, int64_t at) TT_INLINE_LAMBDA {
            return Row{from + row * row_bytes, dtype, width}[Place<IsWhole>{at}];
        };
        // The next keys come in while these are transposed, and these values before they are used.
        int64_t ahead = 0, end = (pass.cache.length - key) * row_bytes, lead = 2 * kLanes * row_bytes;
        for (int64_t first = 0; first < kTileKeys; first += kLanes) {
            for (int64_t at = 0; at < width; at += kLanes) {
                Floats square[kLanes] = {};
                if (first < keys) {
                    for (int64_t i = 0; i < kLanes * kLanes * size && ahead < end; i += 64, ahead += 64) {
                        if (ahead + lead < end) prefetch<2>(from_keys, ahead + lead);
                        prefetch<2>(from_values, ahead);
                    }
                    TT_UNROLL for (int i = 0; i < kLanes; ++i) {
                        square[i] = read(from_keys, least(first + i, keys - 1), at);
                    }
                    transpose(square);
                }
                TT_UNROLL for (int i = 0; i < kLanes; ++i) {
                    store(tile_keys + (at + i) * kTileKeys + first, square[i]);
                }
            }
        }
        if (reads_in_place) return;
        for (int64_t i = 0; i < keys; ++i) {
            for (int64_t at = 0; at < width; at += kLanes) {
                store(tile_values + i * stride + at, read(from_values, i, at));
            }
        }
        for (int64_t at = divide_up(width, kLanes) * kLanes; at < stride; at += kLanes) {
            for (int64_t i = 0; i < keys; ++i) store(tile_values + i * stride + at, Floats{});
        }
    }

    // Scales and masks one query's scores.
    TT_INLINE void mask(const Query& query, int64_t key, Floats (&scores)[kKeyVectors]) const {
        int64_t keys = least(query.end - key, kTileKeys);
        TT_UNROLL for (Floats& score : scores) score *= float(op.scale);
        if (const float cap = float(op.limit); cap != 0) {
            for (Floats& score : scores) {
                score = cap - 2 * cap / (1.0f + exponential(score * (2 / cap)));
            }
        }
        if (pass.mask.kind == TT_ADD_TO_SCORES) {
            Row row = Row{const_cast<uint8_t*>(pass.mask.data), dtype, 0}.part(query.mask_at + key, keys);
            for (int v = 0; v < kKeyVectors; ++v) scores[v] += row[v * kLanes];
        }
        if (pass.mask.kind != TT_SEE_WHERE_TRUE && keys == kTileKeys) return;
        uint8_t copy[kTileKeys] = {};
        const uint8_t* seen = copy;
        if (pass.mask.kind != TT_SEE_WHERE_TRUE) {
            std::memset(copy, 1, size_t(most(keys, 0)));
        } else if (keys < kTileKeys) {
            std::memcpy(copy, pass.mask.data + query.mask_at + key, size_t(keys));
        } else {
            seen = pass.mask.data + query.mask_at + key;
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
        const uint8_t* values = reads_in_place ? pass.cache.values + cache_offset(pass, width, head, key)
 : reinterpret_cast<const uint8_t*>(tile_values);
        for (int64_t at = 0; at < width; at += kSpan) {
            float* output = outputs + first * stride + at;
            Floats sums[Q][kSpanVectors];
            TT_UNROLL for (int q = 0; q < Q; ++q) {
                TT_UNROLL for (int v = 0; v < kSpanVectors; ++v) {
                    sums[q][v] = load<Floats>(output + q * stride + v * kLanes) * shrink[q];
                }
            }
            add_products(sums, reinterpret_cast<const float*>(scores), kTileKeys, values + at * 4,
                         stride, keys);
            TT_UNROLL for (int q = 0; q < Q; ++q) {
                TT_UNROLL for (int v = 0; v < kSpanVectors; ++v) {
                    store(output + q * stride + v * kLanes, sums[q][v]);
                }
            }
        }
    }
};

void attend(const Frame& frame, const tt_op& op, int64_t head, int64_t first_query, int64_t queries) {
    Attending(frame, op, head, first_query, queries).run();
}

}  // namespace
}  // namespace tt
