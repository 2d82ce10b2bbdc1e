// Attention over the KV cache, with a running softmax.
//
// Keys and values are widened a tile at a time. In a score a lane is a key, and in an output a
// feature, so each is one chain of multiply-adds. A tile that a query cannot see leaves its sums as
// they are. So a query's bits depend neither on the other queries nor on how the keys come in parts.
// A row of a tree meets its ancestors' keys at their positions, so the same holds for it.
#pragma once

namespace tt {
namespace {

constexpr int kKeyVectors = kTileKeys / kLanes, kGroupQueries = 6, kWidestSpan = 4 * kLanes;
// What `most_queries` allows, and their features in all.
constexpr int kMostQueries = 96, kQueryFloats = kMostQueries * 256;
constexpr float kInfinity = __builtin_inff();

// The register tile is so many vectors wide for each of its queries.
constexpr int span_vectors(int queries) { return queries <= 3 ? 4 : kRegisters / 8; }

// The next tile's bytes, which come in bit by bit while this one is multiplied.
struct Fetch {
    const uint8_t* next;
    int64_t done, step;
};

// sums[q][:] += left[q][i] * right[i][:] for each i below `depth`.
template <int Q, int V>
TT_INLINE void add_products(Floats (&sums)[Q][V], const float* left, int64_t left_stride, const float* right,
                            int64_t right_stride, int64_t depth, Fetch& fetch) {
    for (int64_t i = 0; i < depth; ++i, right += right_stride, fetch.done += fetch.step) {
        prefetch<2>(fetch.next, fetch.done);
        // The shorter side stays in registers while the longer passes.
        if constexpr (Q < V) {
            Floats factors[Q];
            TT_UNROLL for (int q = 0; q < Q; ++q) factors[q] = splat(left[q * left_stride + i]);
            TT_UNROLL for (int v = 0; v < V; ++v) {
                Floats line = load<Floats>(right + v * kLanes);
                TT_UNROLL for (int q = 0; q < Q; ++q) sums[q][v] = multiply_add(factors[q], line, sums[q][v]);
            }
        } else {
            Floats line[V];
            TT_UNROLL for (int v = 0; v < V; ++v) line[v] = load<Floats>(right + v * kLanes);
            TT_UNROLL for (int q = 0; q < Q; ++q) {
                Floats factor = splat(left[q * left_stride + i]);
                TT_UNROLL for (int v = 0; v < V; ++v) sums[q][v] = multiply_add(factor, line[v], sums[q][v]);
            }
        }
    }
}

// `rows` and `cols` are whole vectors.
[[gnu::noinline]] void copy_transposed(const float* from, int64_t stride, int64_t rows, int64_t cols, float* to, int64_t to_stride) {
    for (int64_t row = 0; row < rows; row += kLanes) {
        for (int64_t col = 0; col < cols; col += kLanes) {
            Floats square[kLanes];
            TT_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load<Floats>(from + (row + i) * stride + col);
            transpose(square);
            TT_UNROLL for (int i = 0; i < kLanes; ++i) store(to + (col + i) * to_stride + row, square[i]);
        }
    }
}

// Some queries of one key head, on their way along its keys.
class Attending {
  public:
    Attending(const Frame& frame, const tt_op& op, const Segment& segment, int64_t head, int64_t first_query,
              int64_t count, uint8_t* spare)
        : op(op), segment(segment), cache(segment.cache), part(frame.part),
          layout(kv_layout(cache, segment.dtype, op)), head(head), count(count),
          beside_width(op.other.buffer == TT_NONE ? 0 : layout.values.width),
          stride(divide_up(layout.keys.width, kWidestSpan) * kWidestSpan), spare(spare) {
        const int64_t sharing = op.in.groups / op.count, sample = head / op.count;
        const tt_mask& mask = segment.mask;
        const Row sinks = vector_of(frame, op.weight);
        std::memset(outputs, 0, size_t(count * stride) * sizeof(float));
        if (stride > layout.keys.width) std::memset(tile_values, 0, size_t(kTileKeys * stride) * sizeof(float));
        for (int64_t q = 0; q < count; ++q) {
            int64_t token = (first_query + q) / sharing, place = sample * segment.tokens + token;
            const int64_t row = segment.first_row + place;
            int64_t own = head % op.count * sharing + (first_query + q) % sharing;
            widen_row(layout, layout.keys.width, row_of(frame, op.in, row, own), queries + q * stride, cache.exact,
                      further_queries + q * layout.exact_count);
            if (beside_width) widen_row(layout, beside_width, row_of(frame, op.other, row, own), further_queries + q * beside_width);
            Query& query = states[q];
            // A sink is a key whose value is zero.
            query.total = Floats{sinks.data ? 1.0f : 0.0f};
            query.peak = sinks.data ? sinks.number(own) : -__FLT_MAX__;
            query.token = segment.known + token, query.first = cache.first, query.end = cache.length;
            if (mask.kind == TT_SEE_EARLIER) {
                query.end = cache.past + segment.depth(query.token) + 1;
                if (mask.window) query.first = most(query.first, query.end - mask.window);
                if (mask.chunk) query.first = most(query.first, query.end - 1 - (mask.origin + query.end - 1) % mask.chunk);
            }
            seen_end = most(seen_end, query.end);
            query.mask_at = sample * mask.batch_stride + own * mask.head_stride + token * mask.token_stride - cache.first;
            query.result = row_of(frame, op.out, row, own);
            query.carried = part.carried ? part.carried + (place * op.in.groups + own) * carried_floats(op.in.cols) : nullptr;
        }
    }

    void run() {
        const int64_t begin = part.carried ? most(part.begin, cache.first) : cache.first;
        const int64_t stop = part.carried ? least(part.end, cache.length) : cache.length;
        const int64_t end = least(stop, seen_end);
        if (begin > cache.first) resume();
        for (int64_t key = begin - begin % kTileKeys; key < end; key += kTileKeys) {
            int64_t keys = least(kTileKeys, end - key);
            if (segment.parents && key + keys > cache.past) {
                visit_tree(key, keys);
                continue;
            }
            bool is_staged = false;
            for (int64_t q = 0; q < count; q += kGroupQueries) {
                if (!any_sees(q, least(q + kGroupQueries, count), key, keys)) continue;
                if (!is_staged) stage(key, keys, key + kTileKeys < end);
                is_staged = true;
                with_count<kGroupQueries>(
                    count - q, [&](auto size) { visit<decltype(size)::value>(q, key, keys); });
            }
        }
        stop < cache.length ? pause() : finish();
    }

    // The queries are of one row, whose picks take the place of the cache's tokens.
    void run_over(const int32_t* picks) {
        const int64_t own_end = states[0].end, stop = part.carried ? least(part.end, cache.length) : cache.length;
        const Path path = segment.parents ? segment.path(states[0].token) : Path{};
        const int64_t total = picks_before(picks, own_end), end = picks_before(picks, least(stop, own_end));
        for (int64_t q = 0; q < count; ++q) states[q].end = total;
        if (part.begin) resume();
        for (int64_t i = picks_before(picks, part.begin); i < end; ++i) {
            const int64_t after = picks[i] - cache.past, place = i % kTileKeys;
            const int64_t slot = segment.parents && after >= 0 ? cache.past + path.rows[after] : picks[i];
            copy_token(layout, segment.dtype, panel_of(cache, layout, head, slot), slot % kPanel,
                       spare + place / kPanel * layout.panel_bytes, place % kPanel);
            if (place + 1 < kTileKeys && i + 1 < total) continue;
            stage_tile(spare, place + 1);
            for (int64_t q = 0; q < count; q += kGroupQueries) {
                with_count<kGroupQueries>(count - q, [&](auto size) { visit<decltype(size)::value>(q, i - place, place + 1); });
            }
        }
        stop < cache.length ? pause() : finish();
    }

  private:
    struct Query {
        Floats total;  // Of exp(score - peak), lane by lane.
        float peak;
        int64_t token, first, end;  // It sees no key outside the last two.
        int64_t mask_at;            // Where the mask would have key 0.
        Row result;
        float* carried;
    };

    const tt_op& op;
    const Segment& segment;
    const tt_cache& cache;
    const decltype(Frame::part) part;
    const KvLayout layout;
    const int64_t head, count;
    const int64_t beside_width;  // Of what a latent cache has beside the latent; otherwise 0.
    const int64_t stride;
    uint8_t* const spare;
    const uint8_t* staged = nullptr;  // The panels of the tile that has been widened.
    int64_t seen_end = 0;
    Fetch fetch = {reinterpret_cast<const uint8_t*>(queries), 0, 0};
    Query states[kMostQueries];
    alignas(64) float queries[kQueryFloats];
    alignas(64) float outputs[kQueryFloats];
    alignas(64) float tile_keys[kMostWidth * kTileKeys];    // [feature][key]
    alignas(64) float tile_values[kTileKeys * kMostWidth];  // [key][feature]
    alignas(64) float tile_beside[TT_MOST_BESIDE_LATENT * kTileKeys];  // [feature][key]
    alignas(64) float further_queries[kQueryFloats];                   // For those, or for the exact features.

    // The -1 that follows them counts as beyond any position.
    int64_t picks_before(const int32_t* picks, int64_t position) const {
        int64_t low = 0;
        for (int64_t high = op.kind; low < high;) {
            const int64_t middle = (low + high) / 2;
            uint32_t(picks[middle]) < position ? low = middle + 1 : high = middle;
        }
        return low;
    }

    void pause() const {
        for (int64_t q = 0; q < count; ++q) {
            float* carried = states[q].carried;
            std::memcpy(carried, outputs + q * stride, size_t(layout.keys.width) * sizeof(float));
            store(carried + layout.keys.width, states[q].total);
            store(carried + layout.keys.width + kLanes, states[q].peak);
        }
    }

    void resume() {
        for (int64_t q = 0; q < count; ++q) {
            const float* carried = states[q].carried;
            std::memcpy(outputs + q * stride, carried, size_t(layout.keys.width) * sizeof(float));
            states[q].total = load<Floats>(carried + layout.keys.width);
            states[q].peak = load<float>(carried + layout.keys.width + kLanes);
        }
    }

    void finish() {
        for (int64_t q = 0; q < count; ++q) {
            float* output = outputs + q * stride;
            if (is_packed(layout.format)) hadamard(output, layout.keys.width);
            // A query that sees nothing gives zeros, as in torch.
            float total = sum_lanes<float>(states[q].total), scale = total == 0 ? 0 : 1 / total;
            for (int64_t at = 0; at < op.in.cols; at += kLanes) {
                states[q].result.set(Place<false>{at}, load<Floats>(output + at) * scale);
            }
        }
    }

    bool any_sees(int64_t first, int64_t end, int64_t key, int64_t keys) const {
        if (segment.mask.kind != TT_SEE_WHERE_TRUE) {
            while (first < end && (key >= states[first].end || key + keys <= states[first].first)) ++first;
            return first < end;
        }
        const int64_t skipped = most(cache.first - key, 0);
        for (int64_t q = first; q < end; ++q) {
            const uint8_t* mask = segment.mask.data + (states[q].mask_at + key + skipped);
            uint8_t any = 0;
            for (int64_t i = 0; i < keys - skipped; ++i) any |= mask[i];
            if (any) return true;
        }
        return false;
    }

    // Keys outside the attended range are masked, whatever they are.
    void stage(int64_t key, int64_t keys, bool has_next) {
        if (cache.pages) return stage_panels(key, keys, has_next);
        const int64_t dtype = segment.dtype;
        if (op.in.cols != layout.keys.width) return stage_rows<TT_FP32, false>(key, keys);
        if (dtype == TT_BF16) return stage_rows<TT_BF16, true>(key, keys);
        if (dtype == TT_FP16) return stage_rows<TT_FP16, true>(key, keys);
        stage_rows<TT_FP32, true>(key, keys);
    }

    // Rows of whole vectors have a constant dtype.
    template <int Dtype, bool IsWhole>
    [[gnu::noinline]] void stage_rows(int64_t key, int64_t keys) {
        const int64_t width = op.in.cols, stride = this->stride;
        const int64_t dtype = IsWhole ? Dtype : segment.dtype, size = element_bytes(dtype);
        const int64_t row_bytes = width * size, offset = cache_offset(segment, width, head, key);
        uint8_t *from_keys = cache.keys + offset, *from_values = cache.values + offset;
        auto read = [&](uint8_t* from, int64_t row, int64_t at) TT_INLINE_LAMBDA {
            return Row{from + row * row_bytes, dtype, width}[Place<IsWhole>{at}];
        };
        // The next keys come in while these are transposed, and these values before they are used.
        int64_t ahead = 0, end = (cache.length - key) * row_bytes, lead = 2 * kLanes * row_bytes;
        for (int64_t first = 0; first < kTileKeys; first += kLanes) {
            for (int64_t at = 0; at < layout.keys.width; at += kLanes) {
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
        for (int64_t i = 0; i < keys; ++i) {
            for (int64_t at = 0; at < layout.keys.width; at += kLanes) {
                store(tile_values + i * stride + at, read(from_values, i, at));
            }
        }
    }

    // A latent is stored as keys are and what lies beside it as values, so both are transposed.
    [[gnu::noinline]] void widen_latent(int64_t panel) {
        alignas(64) float beside[kPanel * TT_MOST_BESIDE_LATENT];
        float* const keys = tile_keys + panel * kPanel;
        panel_widener(layout)(layout, staged + panel * layout.panel_bytes, keys, beside, beside_width);
        copy_transposed(keys, kTileKeys, layout.keys.width, kPanel, tile_values + panel * kPanel * stride, stride);
        copy_transposed(beside, beside_width, kPanel, beside_width, tile_beside + panel * kPanel, kTileKeys);
    }

    void widen(int64_t panel) {
        if (op.other.buffer != TT_NONE) return widen_latent(panel);
        panel_widener(layout)(layout, staged + panel * layout.panel_bytes, tile_keys + panel * kPanel,
                              tile_values + panel * kPanel * stride, stride);
    }

    // A tree's rows are stored in their order. Each row gets a copy of the tile in which its
    // ancestors have moved to their positions.
    [[gnu::noinline]] void visit_tree(int64_t key, int64_t keys) {
        stage_panels(key, keys, false);
        staged = static_cast<uint8_t*>(std::memcpy(spare, staged, size_t(divide_up(keys, kPanel) * layout.panel_bytes)));
        int64_t shown[kTileKeys];  // The row that each place of the copy has.
        for (int64_t i = 0; i < kTileKeys; ++i) shown[i] = key + i - cache.past;
        for (int64_t q = 0, end = 0; q < count; q = end) {
            while (end < least(count, q + kGroupQueries) && states[end].token == states[q].token) ++end;
            if (!any_sees(q, end, key, keys)) continue;
            const Path path = segment.path(states[q].token);
            bool has_changed[kTileKeys / kPanel] = {};
            for (int64_t i = most(cache.past - key, 0); i < least(states[q].end - key, keys); ++i) {
                const int64_t row = path.rows[key + i - cache.past], slot = cache.past + row;
                if (shown[i] == row) continue;
                copy_token(layout, segment.dtype, panel_of(cache, layout, head, slot), slot % kPanel,
                           spare + i / kPanel * layout.panel_bytes, i % kPanel);
                shown[i] = row, has_changed[i / kPanel] = true;
            }
            for (int64_t panel = 0; panel < kTileKeys / kPanel; ++panel) {
                if (has_changed[panel]) widen(panel);
            }
            with_count<kGroupQueries>(end - q, [&](auto size) { visit<decltype(size)::value>(q, key, keys); });
        }
    }

    void stage_tile(const uint8_t* tile, int64_t keys) {
        staged = tile, fetch = {tile, 0, 0};
        if (keys < kTileKeys) std::memset(tile_keys, 0, size_t(layout.keys.width * kTileKeys) * sizeof(float));
        if (keys < kTileKeys) std::memset(tile_beside, 0, size_t(beside_width * kTileKeys) * sizeof(float));
        for (int64_t i = 0; i < divide_up(keys, kPanel); ++i) widen(i);
    }

    void stage_panels(int64_t key, int64_t keys, bool has_next) {
        stage_tile(panel_of(cache, layout, head, key), keys);
        const int64_t tile_bytes = kTileKeys / kPanel * layout.panel_bytes;
        const int64_t span = span_vectors(int(least(count, kGroupQueries))) * kLanes;
        const int64_t steps = divide_up(count, kGroupQueries) * 2 * kTileKeys * layout.keys.width / span;
        if (has_next) fetch = {panel_of(cache, layout, head, key + kTileKeys), 0, least(divide_up(tile_bytes, steps), 64)};
    }

    // Adds what the keys' exact features give to the scores of `size` queries.
    [[gnu::noinline]] void add_exact(int64_t first, int size, int64_t keys, Floats (*scores)[kKeyVectors]) const {
        const int64_t dtype = segment.dtype, step = element_bytes(dtype), depth = layout.exact_count;
        const uint8_t* tile = staged + layout.exact_offset;
        const float* left = further_queries + first * depth;
        for (int64_t at = 0; at < keys; at += kLanes) {
            const uint8_t* from = tile + at / kPanel * layout.panel_bytes + at % kPanel * step;
            for (int64_t i = 0; i < depth; ++i, from += kPanel * step) {
                const Floats line = load_floats(from, dtype);
                for (int q = 0; q < size; ++q) {
                    Floats& score = scores[q][at / kLanes];
                    score = multiply_add(splat(left[q * depth + i]), line, score);
                }
            }
        }
    }

    // Scales and masks one query's scores.
    TT_INLINE void mask(const Query& query, int64_t key, Floats (&scores)[kKeyVectors]) const {
        const int64_t skipped = least(most(query.first - key, 0), kTileKeys), at = query.mask_at + key + skipped;
        const int64_t keys = most(least(query.end - key, kTileKeys) - skipped, 0);
        TT_UNROLL for (Floats& score : scores) score *= float(op.scale);
        if (const float cap = float(op.limit); cap != 0) {
            for (Floats& score : scores) {
                score = cap - 2 * cap / (1.0f + exponential(score * (2 / cap)));
            }
        }
        if (segment.mask.kind == TT_ADD_TO_SCORES) {
            const int64_t dtype = segment.dtype, size = element_bytes(dtype);
            uint8_t terms[kTileKeys * 4] = {};
            std::memcpy(terms + skipped * size, segment.mask.data + at * size, size_t(keys * size));
            for (int v = 0; v < kKeyVectors; ++v) scores[v] += load_floats(terms + v * kLanes * size, dtype);
        }
        if (segment.mask.kind != TT_SEE_WHERE_TRUE && keys == kTileKeys) return;
        uint8_t copy[kTileKeys] = {};
        const uint8_t* seen = copy;
        if (segment.mask.kind != TT_SEE_WHERE_TRUE) {
            std::memset(copy + skipped, 1, size_t(keys));
        } else if (keys < kTileKeys) {
            std::memcpy(copy + skipped, segment.mask.data + at, size_t(keys));
        } else {
            seen = segment.mask.data + at;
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
        constexpr int V = span_vectors(Q);
        const int64_t stride = this->stride, width = layout.keys.width, skipped = most(cache.first - key, 0);
        Fetch fetch = this->fetch;
        Floats scores[Q][kKeyVectors], shrink[Q];
        for (int at = 0; at < kKeyVectors; at += V) {
            Floats sums[Q][V] = {};
            add_products(sums, queries + first * stride, stride, tile_keys + at * kLanes, kTileKeys, width, fetch);
            add_products(sums, further_queries + first * beside_width, beside_width, tile_beside + at * kLanes, kTileKeys,
                         beside_width, fetch);
            TT_UNROLL for (int q = 0; q < Q; ++q) {
                TT_UNROLL for (int v = 0; v < V; ++v) scores[q][at + v] = sums[q][v];
            }
        }
        if (layout.exact_count) add_exact(first, Q, keys, scores);
        for (int q = 0; q < Q; ++q) {
            mask(states[first + q], key, scores[q]);
            shrink[q] = weigh(states[first + q], scores[q]);
        }
        for (int64_t at = 0; at < width; at += V * kLanes) {
            float* output = outputs + first * stride + at;
            Floats sums[Q][V];
            TT_UNROLL for (int q = 0; q < Q; ++q) {
                TT_UNROLL for (int v = 0; v < V; ++v) sums[q][v] = load<Floats>(output + q * stride + v * kLanes) * shrink[q];
            }
            add_products(sums, reinterpret_cast<const float*>(scores) + skipped, kTileKeys,
                         tile_values + skipped * stride + at, stride, keys - skipped, fetch);
            TT_UNROLL for (int q = 0; q < Q; ++q) {
                TT_UNROLL for (int v = 0; v < V; ++v) store(output + q * stride + v * kLanes, sums[q][v]);
            }
        }
        this->fetch.done = fetch.done;
    }
};

void attend(const Frame& frame, const tt_op& op, const Segment& segment, int64_t head, int64_t first_query,
            int64_t queries, uint8_t* spare) {
    Attending(frame, op, segment, head, first_query, queries, spare).run();
}

void attend_picked(const Frame& frame, const tt_op& op, const Segment& segment, int64_t head, int64_t first_query,
                   int64_t queries, uint8_t* tile) {
    const int64_t place = head / op.count * segment.tokens + first_query / (op.in.groups / op.count);
    Attending(frame, op, segment, head, first_query, queries, tile).run_over(segment.index.picks + place * op.kind);
}

}  // namespace
}  // namespace tt
