// A packed matrix times rounded activations: the order in which tiles meet tokens.
#pragma once

namespace tt {
namespace {

// Unpacked weights take about 20 KiB at this depth, and stay in the L1 cache.
constexpr int kStagedBlocks = 32 / kTilePanels;
// How far ahead to ask for lines, over all streaming reads together.
constexpr int kAheadBytes = 4096;

template <int Level, class G>
TT_INLINE void fetch_ahead(const uint8_t* panel, int64_t offset) {
    TT_UNROLL for (int at = 0; at < G::kSpanBytes / G::kSpanTiles; at += 64) {
        prefetch<Level>(panel, offset + at);
    }
}

// What a token's outliers add to a panel's sums.
[[gnu::noinline]] void add_outliers(const tt_matrix& matrix, int64_t panel, const Outlier* outlier,
                                    int64_t stride, Floats* sums) {
    const ReadTile read = tile_reader(matrix.format);
    const uint8_t* start = matrix.data + panel * panel_bytes(matrix.format, matrix.cols);
    for (PlainTile tile; outlier->col >= 0; outlier += stride) {
        read(start, outlier->col / kTile, tile);
        const int col = outlier->col % kTile, half = col / (kTile / 2);
        TT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            auto word = load<Unsigneds>(tile.words[col / kWord] + v * kLanes);
            Ints levels = Ints(word << (24 - col % kWord * 8)) >> 24;
            Floats weights = multiply_add(
                matrix.format == TT_FP8 ? level_floats<true>(levels) : level_floats<false>(levels),
                load<Floats>(tile.scales[half] + v * kLanes),
                load<Floats>(tile.minimums[half] + v * kLanes));
            sums[v] = multiply_add(weights, splat(outlier->value), sums[v]);
        }
    }
}

// Finishes one token's sums for some panels. It is out of line to keep the build short.
[[gnu::noinline]] void emit_panels(const tt_matrix& matrix, const Rounded& x, const Output& output,
                                   int64_t token, int64_t panel, int64_t panels, Floats* sums) {
    if (x.blocks && x.outliers[token].col >= 0) {
        for (int64_t p = 0; p < panels; ++p) {
            add_outliers(matrix, panel + p, x.outliers + token, x.tokens, sums + p * kPanelVectors);
        }
    }
    for (int64_t v = 0; v < panels * kPanelVectors; ++v) {
        emit(output, token, panel * kPanel + v * kLanes, matrix.rows, sums[v]);
    }
}

// Few tokens: the weights stream through the registers once. A core reads RAM much faster from two
// places than from one, so where the registers allow, panels go in pairs that lie far apart.
// The T tokens are those from `token` on.
template <class G, int T>
[[gnu::noinline]] void multiply_directly(const tt_matrix& matrix, const Rounded& x,
                                         const Output& output, int64_t token, int64_t begin,
                                         int64_t end) {
    constexpr int S = T * kPanelVectors <= (G::kIsImported ? 1 : 4) ? kStreams : 1;
    // With other tokens to come, the same panels are taken again from the caches.
    const bool is_only_pass = x.tokens == T, spares_caches = x.spares_caches && is_only_pass;
    const int64_t length = is_only_pass ? divide_up(matrix.rows, kPanel) / S : 0;
    for (; begin < end; begin += S) {
        int64_t panels[S];
        const uint8_t* starts[S];
        TT_UNROLL for (int s = 0; s < S; ++s) {
            int64_t i = least(begin + s, end - 1);  // A missing panel repeats the last one.
            panels[s] = i < length * S ? i % S * length + i / S : i;
            starts[s] = matrix.data + panels[s] * bytes_of_tiles<G>(x.blocks);
        }
        Floats sums[S][T][kPanelVectors] = {};
        const InputBlock* inputs = x.data + token * x.blocks;
        for (int64_t left = x.blocks, at = 0; left > 0; left -= G::kSpanTiles) {
            SpanFactors<G> spans[S];
            TT_UNROLL for (int s = 0; s < S; ++s) spans[s].read(starts[s] + at);
            at += G::kHeaderBytes;
            const int64_t stop = at + least(left, G::kSpanTiles) * G::kTileBytes;
            TT_ROLLED do {
                TT_UNROLL for (int s = 0; s < S; ++s) {
                    if (spares_caches) {
                        fetch_ahead<kNoCache, G>(starts[s], at + kAheadBytes / S);
                    } else {
                        fetch_ahead<2, G>(starts[s], at + kAheadBytes / S);
                    }
                    accumulate<ArithmeticOf<G, kDirectBits<G, T>>, T>(
                        DirectTile<G>{{starts[s] + at, spans[s]}}, inputs, sums[s]);
                    // Reading the inputs again is cheaper than the spills of keeping them.
                    if constexpr (S > 1) asm volatile("" ::: "memory");
                }
                at += G::kTileBytes, inputs += T;
            } while (G::kSpanTiles > 1 && at != stop);
        }
        TT_UNROLL for (int i = 0; i < S * T; ++i) {
            Floats copy[kPanelVectors];  // Lending `sums` itself would keep it out of registers.
            TT_UNROLL for (int v = 0; v < kPanelVectors; ++v) copy[v] = sums[i / T][i % T][v];
            emit_panels(matrix, x, output, token + i % T, panels[i / T], 1, copy);
        }
    }
}

// The stored tiles that will be staged next, fetched a little at a time during the arithmetic.
struct Upcoming {
    const void* base;
    int64_t offset, panel_bytes, step;
};

// One group of tokens on its way through a run of staged tiles.
template <class A>
struct GroupRun {
    StagedTile<A>* staged;
    int64_t blocks;
    const typename A::Input* x;
    int64_t stride, next_group_bytes;  // The former is from one block of a token to its next.
    bool is_first;                     // Whether the totals start at zero.
    Floats (*totals)[kTileVectors];
    Upcoming upcoming;
};

// The sums of T tokens, which stay in registers for a run.
template <class A, int T>
class GroupSums {
public:
    TT_INLINE explicit GroupSums(const GroupRun<A>& run) : run(run), x(run.x) {
        TT_UNROLL for (int t = 0; t < T; ++t) {
            TT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
                sums[t][v] = run.is_first ? Floats{} : run.totals[t][v];
            }
        }
    }

    TT_INLINE void add(const StagedTile<A>& tile) {
        TT_UNROLL for (int at = 0; at < T * int(sizeof *x); at += 64) {
            prefetch<1>(x, run.next_group_bytes + at);
        }
        const Upcoming& next = run.upcoming;
        for (due += next.step; fetched < due; fetched += 64) {
            TT_UNROLL for (int p = 0; p < kTilePanels; ++p) {
                prefetch<2>(next.base, next.offset + p * next.panel_bytes + fetched);
            }
        }
        accumulate<A, T>(tile, x, sums);
        x += run.stride;
    }

    TT_INLINE void finish() const {
        TT_UNROLL for (int t = 0; t < T; ++t) {
            TT_UNROLL for (int v = 0; v < kTileVectors; ++v) run.totals[t][v] = sums[t][v];
        }
    }

private:
    const GroupRun<A>& run;
    const typename A::Input* x;
    int64_t due = 0, fetched = 0;
    Floats sums[T][kTileVectors];
};

template <class A, int T>
[[gnu::noinline]] void multiply_group(const GroupRun<A>& run) {
    GroupSums<A, T> sums(run);
    for (int64_t b = 0; b < run.blocks; ++b) sums.add(run.staged[b]);
    sums.finish();
}

using PanelStarts = const uint8_t* [kTilePanels];

// Whether a first group of tokens is multiplied in the loop that unpacks the tiles. With wide
// vectors the dot products leave other units of the core idle, and unpacking then costs little.
constexpr bool kMultipliesWhileStaging = kLanes == 16;

// Unpacks a run of tiles.
template <class G>
void stage(const PanelStarts& starts, const GroupRun<ArithmeticOf<G>>& run, bool multiplies) {
    GroupSums<ArithmeticOf<G>, kTileTokens> sums(run);
    SpanFactors<G> spans[kTilePanels];
    TT_ROLLED for (int64_t b = 0, at = 0; b < run.blocks; ++b, at += G::kTileBytes) {
        if (b % G::kSpanTiles == 0) {
            TT_UNROLL for (int p = 0; p < kTilePanels; ++p) spans[p].read(starts[p] + at);
            at += G::kHeaderBytes;
        }
        TT_UNROLL for (int p = 0; p < kTilePanels; ++p) {
            run.staged[b].fill(p, DirectTile<G>{{starts[p] + at, spans[p]}});
        }
        if constexpr (kMultipliesWhileStaging) {
            // Reading the codes again is cheaper than the spills of keeping them.
            asm volatile("" ::: "memory");
            if (multiplies) sums.add(run.staged[b]);
        }
    }
    if (kMultipliesWhileStaging && multiplies) sums.finish();
}

// What the product of many tokens needs of a grid beside its arithmetic.
template <class A>
struct Stager {
    void (*stage)(const PanelStarts&, const GroupRun<A>&, bool multiplies);
    int64_t panel_bytes, run_bytes;  // The latter of kStagedBlocks tiles.
};

// A block of the group that starts at `token`.
TT_INLINE const InputBlock* group_at(const Rounded& x, int64_t token, int64_t block) {
    return x.data + token * x.blocks + block * least(kTileTokens, x.tokens - token);
}

// Many tokens: a few panels and blocks are unpacked, then meet every group of tokens.
template <class A>
[[gnu::noinline]] void multiply_staged(const Stager<A>& stager, const tt_matrix& matrix,
                                       const Rounded& x, const Output& output, int64_t panel,
                                       int64_t end) {
    StagedTile<A> staged[kStagedBlocks];
    Floats totals[kMostTokens][kTileVectors];
    const int64_t panels = least(kTilePanels, end - panel), panel_bytes = stager.panel_bytes;
    int64_t step = divide_up(stager.run_bytes, kStagedBlocks * divide_up(x.tokens, kTileTokens));
    const int64_t row = panel * kPanel, output_bytes = kPanel * element_bytes(output.out.dtype);

    int64_t first = 0, at = panel * panel_bytes;
    do {
        int64_t blocks = least(kStagedBlocks, x.blocks - first), last = first + blocks;
        PanelStarts starts;
        // A missing panel repeats the last one; its sums are dropped.
        TT_UNROLL for (int p = 0; p < kTilePanels; ++p) {
            starts[p] = matrix.data + at + least(p, panels - 1) * panel_bytes;
        }
        at = last < x.blocks ? at + stager.run_bytes : (panel + kTilePanels) * panel_bytes;
        Upcoming upcoming{matrix.data, at, panel_bytes, step};
        for (int64_t token = 0; token < x.tokens; token += kTileTokens) {
            const int64_t count = least(kTileTokens, x.tokens - token);
            // Results leave a group at a time, so that their cache misses hide behind arithmetic.
            const int64_t finished = last == x.blocks ? token + count : token;
            for (int64_t t = token; t < finished; ++t) {
                TT_UNROLL for (int p = 0; p <= kTilePanels; ++p) {
                    prefetch<1>(element(output.out, t, row), p * output_bytes - (p > 0));
                }
            }
            const InputBlock* inputs = group_at(x, token, first);
            const InputBlock* next = token + count < x.tokens ? group_at(x, token + count, first)
                                       : group_at(x, 0, last < x.blocks ? last : 0);
            const int64_t next_group_bytes = (next - inputs) * int64_t(sizeof *inputs);
            const GroupRun<A> run{staged,           blocks,     inputs,         count,
                                  next_group_bytes, first == 0, totals + token, upcoming};
            const bool goes_along = kMultipliesWhileStaging && token == 0 && count == kTileTokens;
            if (token == 0) stager.stage(starts, run, goes_along);
            if (!goes_along) {
                with_count<kTileTokens>(count, [&](auto tokens) {
                    multiply_group<A, decltype(tokens)::value>(run);
                });
            }
            for (int64_t t = token; t < finished; ++t) {
                emit_panels(matrix, x, output, t, panel, panels, totals[t]);
            }
            upcoming.offset += blocks * step;
        }
        first = last;
    } while (first < x.blocks);
}

static_assert(kDirectTokens <= kTileTokens, "so few tokens make one group on either path");
static_assert(kDirectPasses == 1 || kDirectTokens == kTileTokens, "a pass takes a group");

// Each count of tokens is a kernel of its own. To keep the build short, the grids without a
// quantizer get only the first: most of them take so long to decode that staging adds little.
void multiply_one_format(const tt_matrix& matrix, const Rounded& x, const Output& output,
                         int64_t begin, int64_t end) {
    with_grid(matrix.format, [&](auto grid) {
        using G = decltype(grid);
        constexpr int direct = G::kIsImported && kDirectTokens ? 1 : kDirectTokens;
        if constexpr (direct > 0) {
            if (x.tokens <= (G::kIsImported ? direct : direct * kDirectPasses)) {
                const int64_t step = x.tokens <= direct ? end - begin : kStreams;
                for (int64_t panel = begin; panel < end; panel += step) {
                    for (int64_t token = 0; token < x.tokens; token += direct) {
                        with_count<direct>(x.tokens - token, [&](auto count) {
                            multiply_directly<G, decltype(count)::value>(
                                matrix, x, output, token, panel, least(panel + step, end));
                        });
                    }
                }
                return;
            }
        }
        static_assert(kStagedBlocks % G::kSpanTiles == 0, "a run starts at a header");
        Stager<ArithmeticOf<G>> stager{stage<G>, bytes_of_tiles<G>(x.blocks),
                                       bytes_of_tiles<G>(kStagedBlocks)};
        for (int64_t panel = begin; panel < end; panel += kTilePanels) {
            multiply_staged(stager, matrix, x, output, panel, end);
        }
    });
}

void multiply_packed(const tt_matrix& matrix, const Rounded& x, const Output& output, int64_t begin,
                     int64_t end) {
    const Halves halves(matrix.format);
    if (!halves.panels) return multiply_one_format(matrix, x, output, begin, end);
    const int64_t rows = halves.panels * kPanel, count = matrix.rows / (2 * rows) * 2;
    uint8_t* data = matrix.data;
    for (int64_t i = 0; i < count; ++i, begin -= halves.panels, end -= halves.panels) {
        const int64_t format = halves.formats[i % 2];
        const int64_t nbytes = halves.panels * panel_bytes(format, matrix.cols);
        const tt_matrix half{data, nbytes, format, rows, matrix.cols};
        Output own = output;
        own.out.data = element(output.out, 0, i * rows);
        if (own.bias) own.bias += i * rows * element_bytes(own.bias_dtype);
        const int64_t first = most(begin, 0), last = least(end, halves.panels);
        if (first < last) multiply_one_format(half, x, own, first, last);
        data += half.nbytes;
    }
}

}  // namespace
}  // namespace tt
