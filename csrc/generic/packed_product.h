// Packed weights times rounded activations.
//
// A lane is a row. On every path an output is the same chain, block after block:
//     sum = (dot * weight scale) * activation scale + sum;  sum = minimum * total + sum
// where the dot product is an exact integer. So tiling and threads cannot change its bits.
#pragma once

namespace tt {
namespace {

constexpr int kTileVectors = kTilePanels * kPanelVectors;
// Unpacked weights take about 20 KiB at this depth, and stay in the L1 cache.
constexpr int kStagedBlocks = 32 / kTilePanels;
// How far ahead to ask for lines, over all streaming reads together.
constexpr int kAheadBytes = 4096;

// All that the arithmetic knows of a grid. Grids that agree on it share their code for many tokens.
template <class DotType, int Offset, int Blocks, bool HasMinimum>
struct Arithmetic {
    using Dot = DotType;
    using Input = RoundedBlock;
    static constexpr int kOffset = Offset;  // What the codes handed to `Dot` exceed the levels by.
    static constexpr int kBlocks = Blocks;  // In a tile.
    static constexpr bool kHasMinimum = HasMinimum;
    // Whether sums count from zero and are converted, and not from the float origin.
    static constexpr bool kConverts = Offset == 0 && kNarrowSums;

    static TT_INLINE Ints start(const Input&, int, Ints origin) { return Dot::start(origin); }
    static TT_INLINE Ints origin(const Input& x, int block) {
        if constexpr (Offset == 0) return splat(kConverts ? 0 : kFloatOrigin);
        constexpr int known = Blocks == 2 ? 32 : Offset == 128 ? 128 : 8;
        Ints given = splat(known == 32  ? x.half_origins_less_32[block]
                           : known == 8 ? x.origin_less_8
                                        : x.origin_less_128);
        if constexpr (Offset == known) return given;
        static_assert(Offset == 0 || Offset == known || Offset == 2 * known || 8 * Offset == known);
        Ints change = given - kFloatOrigin;
        return kFloatOrigin + (Offset > known ? change * 2 : change >> 3);
    }
};

template <class G>
constexpr int kDotBits = G::kCodes != Codes::kTable ? G::kBits : G::kHighest < 16 ? 5 : 8;

// Where the dot product takes any unsigned byte, codes move to an offset whose origin is at hand.
template <class G>
constexpr int kDotOffset = G::kLowest == 0   ? 0
                           : !kUnsignedInt8  ? (kDotBits<G> == 8 ? 0 : 1 << (kDotBits<G> - 1))
                           : G::kBlock == 16 ? 32
                           : G::kLowest == -8 ? 8
                                              : 128;

template <class G, int Bits = kDotBits<G>>
using ArithmeticOf = Arithmetic<DotProduct<Bits>, kDotOffset<G>, G::kTileBlocks, G::kHasMinimum>;

// No table holds -128, which a lone token can profit from.
template <class G, int T>
constexpr int kDirectBits =
    T == 1 && G::kCodes == Codes::kTable && kDotBits<G> == 8 ? 7 : kDotBits<G>;

// A stored tile as the arithmetic reads it. `v` counts vectors of rows.
template <class G>
struct DirectTile : StoredTile<G> {
    TT_INLINE Ints codes(int v, int word) const {
        return this->template levels_plus<kDotOffset<G>>(v, word);
    }
    TT_INLINE Floats scaled_origin(int v, int block) const {
        return this->scale(v, block) * -kFloatOriginValue;
    }
};

// The tiles of kTilePanels panels, unpacked once for many tokens.
template <class A>
struct StagedTile {
    Ints words[kTileWords][kTileVectors];
    Floats numbers[A::kBlocks][2 + A::kHasMinimum][kTileVectors];

    template <class G>
    TT_INLINE void fill(int panel, const DirectTile<G>& tile) {
        TT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            int to = panel * kPanelVectors + v;
            // All is read before any is written, or each store would have the rest read again.
            Ints codes[kTileWords];
            Floats scales[A::kBlocks], minimums[A::kBlocks];
            TT_UNROLL for (int w = 0; w < kTileWords; ++w) codes[w] = tile.codes(v, w);
            TT_UNROLL for (int b = 0; b < A::kBlocks; ++b) {
                scales[b] = tile.scale(v, b), minimums[b] = tile.minimum(v, b);
            }
            TT_UNROLL for (int w = 0; w < kTileWords; ++w) words[w][to] = codes[w];
            TT_UNROLL for (int b = 0; b < A::kBlocks; ++b) {
                numbers[b][0][to] = scales[b];
                numbers[b][1][to] = scales[b] * -kFloatOriginValue;
                if constexpr (A::kHasMinimum) numbers[b][2][to] = minimums[b];
            }
        }
    }
    TT_INLINE Ints codes(int v, int word) const { return words[word][v]; }
    TT_INLINE Floats scale(int v, int block) const { return numbers[block][0][v]; }
    TT_INLINE Floats scaled_origin(int v, int block) const { return numbers[block][1][v]; }
    TT_INLINE Floats minimum(int v, int block) const { return numbers[block][2][v]; }
};

// Each of T tokens' and N vectors' origin plus its dot product over one block.
template <class A, int T, int N, class Tile>
TT_INLINE void dot_block(const Tile& tile, int block, const typename A::Input* x,
                         Ints (&whole)[T][N]) {
    using Dot = typename A::Dot;
    constexpr int words = kTileWords / A::kBlocks;
    constexpr int run = Dot::kMostWords < words ? Dot::kMostWords : words;
    TT_UNROLL for (int first = 0; first < words; first += run) {
        auto origin = [&](int t, int v) TT_INLINE_LAMBDA {
            return first ? whole[t][v] : A::origin(x[t], block);
        };
        Ints dots[T][N];
        TT_UNROLL for (int t = 0; t < T; ++t) {
            TT_UNROLL for (int v = 0; v < N; ++v) {
                dots[t][v] = A::start(x[t], first / run, origin(t, v));
            }
        }
        TT_UNROLL for (int i = first; i < first + run; ++i) {
            // Halves alternate, so that both nibbles of a line are taken while it is at hand.
            int word = block * words + i / 2 + i % 2 * (words / 2);
            Ints codes[N];
            TT_UNROLL for (int v = 0; v < N; ++v) codes[v] = tile.codes(v, word);
            TT_UNROLL for (int t = 0; t < T; ++t) {
                Ints inputs = splat(load<int32_t>(x[t].codes + word * kWord));
                TT_UNROLL for (int v = 0; v < N; ++v) {
                    dots[t][v] = Dot::add(dots[t][v], codes[v], inputs);
                }
            }
        }
        TT_UNROLL for (int t = 0; t < T; ++t) {
            TT_UNROLL for (int v = 0; v < N; ++v) whole[t][v] = Dot::finish(dots[t][v], origin(t, v));
        }
    }
}

// Adds one tile's products for T tokens and N vectors of rows.
template <class A, int T, int N, class Tile>
TT_INLINE void accumulate(const Tile& tile, const typename A::Input* x, Floats (*sums)[N]) {
    TT_UNROLL for (int block = 0; block < A::kBlocks; ++block) {
        Ints whole[T][N];
        dot_block<A>(tile, block, x, whole);
        TT_UNROLL for (int t = 0; t < T; ++t) {
            TT_UNROLL for (int v = 0; v < N; ++v) {
                // All round dot * scale once: the origin times a scale of 19 bits is exact.
                Floats shifted = bits<Floats>(whole[t][v]), scale = tile.scale(v, block);
                Floats scaled = A::kConverts ? to_floats(whole[t][v]) * scale
                                : kFusedMultiplyAdd && T > 1
                                    ? multiply_add(shifted, scale, tile.scaled_origin(v, block))
                                    : (shifted - kFloatOriginValue) * scale;
                if constexpr (A::kHasMinimum && A::kBlocks == 2) {
                    Floats origin = bits<Floats>(splat(x[t].half_origins_less_32[block]));
                    Floats sum =
                        multiply_add(origin, splat(-1.0f / 32), splat(kFloatOriginValue / 32));
                    scaled = multiply_add(tile.minimum(v, block), sum, scaled);
                }
                sums[t][v] = multiply_add(scaled, splat(x[t].scale), sums[t][v]);
                if constexpr (A::kHasMinimum && A::kBlocks == 1) {
                    sums[t][v] = multiply_add(tile.minimum(v, 0), splat(x[t].total), sums[t][v]);
                }
            }
        }
    }
}

// The same in passes of even size, where the registers cannot hold every token's dot products.
template <class G, int T>
TT_INLINE void accumulate_in_passes(const DirectTile<G>& tile, const RoundedBlock* x,
                                    Floats (*sums)[kPanelVectors]) {
    constexpr int passes = (T + kPassTokens - 1) / kPassTokens, first = (T + passes - 1) / passes;
    accumulate<ArithmeticOf<G, kDirectBits<G, T>>, first>(tile, x, sums);
    if constexpr (passes > 1) {
        // Unpacking again is cheaper than the spills of keeping the codes for the next pass.
        asm volatile("" ::: "memory");
        accumulate_in_passes<G, T - first>(tile, x + first, sums + first);
    }
}

template <int Level, class G>
TT_INLINE void fetch_ahead(const uint8_t* panel, int64_t offset) {
    TT_UNROLL for (int at = 0; at < G::kSpanBytes / G::kSpanTiles; at += 64) {
        prefetch<Level>(panel, offset + at);
    }
}

// One token's sums for some vectors of rows. It is out of line to keep the build short.
[[gnu::noinline]] void emit_vectors(const Output& output, int64_t token, int64_t row, int64_t rows,
                                    const Floats* sums, int64_t count) {
    for (int64_t v = 0; v < count; ++v) emit(output, token, row + v * kLanes, rows, sums[v]);
}

// Few tokens: the weights stream through the registers once. A core reads RAM much faster from two
// places than from one, so where the registers allow, panels go in pairs that lie far apart.
template <class G, int T>
void multiply_directly(const tt_matrix& matrix, const Rounded& x, const Output& output,
                       int64_t begin, int64_t end) {
    constexpr int S = T * kPanelVectors <= 4 ? kStreams : 1;
    const bool spares_caches = x.spares_caches;
    const int64_t length = divide_up(matrix.rows, kPanel) / S;
    for (; begin < end; begin += S) {
        int64_t panels[S];
        const uint8_t* starts[S];
        TT_UNROLL for (int s = 0; s < S; ++s) {
            int64_t i = least(begin + s, end - 1);  // A missing panel repeats the last one.
            panels[s] = i < length * S ? i % S * length + i / S : i;
            starts[s] = matrix.data + panels[s] * G::panel_bytes(x.blocks);
        }
        Floats sums[S][T][kPanelVectors] = {};
        const RoundedBlock* inputs = x.data;
        for (int64_t left = x.blocks, at = 0; left > 0; left -= G::kSpanTiles) {
            SpanFactors<G> spans[S];
            TT_UNROLL for (int s = 0; s < S; ++s) spans[s].read(starts[s] + at);
            at += G::kHeaderBytes;
            const int64_t stop = at + least(left, G::kSpanTiles) * G::kTileBytes;
            _Pragma("GCC unroll 1") do {
                TT_UNROLL for (int s = 0; s < S; ++s) {
                    if (spares_caches) {
                        fetch_ahead<kNoCache, G>(starts[s], at + kAheadBytes / S);
                    } else {
                        fetch_ahead<2, G>(starts[s], at + kAheadBytes / S);
                    }
                    accumulate_in_passes<G, T>({{starts[s] + at, spans[s]}}, inputs, sums[s]);
                    // Reading the inputs again is cheaper than the spills of keeping them.
                    if constexpr (S > 1) asm volatile("" ::: "memory");
                }
                at += G::kTileBytes, inputs += T;
            } while (G::kSpanTiles > 1 && at != stop);
        }
        TT_UNROLL for (int i = 0; i < S * T; ++i) {
            Floats copy[kPanelVectors];  // Lending `sums` itself would keep it out of registers.
            TT_UNROLL for (int v = 0; v < kPanelVectors; ++v) copy[v] = sums[i / T][i % T][v];
            emit_vectors(output, i % T, panels[i / T] * kPanel, matrix.rows, copy, kPanelVectors);
        }
    }
}

template <class G>
void stage(const uint8_t* start, int64_t tiles, int panel, StagedTile<ArithmeticOf<G>>* staged) {
    each_tile<G>(start, tiles, [&](const StoredTile<G>& tile) TT_INLINE_LAMBDA {
        staged++->fill(panel, DirectTile<G>{tile});
    });
}

// What the product of many tokens needs of a grid beside its arithmetic.
template <class A>
struct Stager {
    void (*stage)(const uint8_t* start, int64_t tiles, int panel, StagedTile<A>*);
    int64_t panel_bytes, run_bytes;  // The latter of kStagedBlocks tiles.
};

// The stored tiles that will be staged next, fetched a little at a time during the arithmetic.
struct Upcoming {
    const void* base;
    int64_t offset, panel_bytes, step;
};

template <class A, int T>
[[gnu::noinline]] void multiply_group(const StagedTile<A>* staged, int64_t blocks,
                                      const typename A::Input* x, int64_t group,
                                      int64_t next_group_bytes, bool fresh,
                                      Floats (*totals)[kTileVectors], const Upcoming& upcoming) {
    Floats sums[T][kTileVectors];
    TT_UNROLL for (int t = 0; t < T; ++t) {
        TT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
            sums[t][v] = fresh ? Floats{} : totals[t][v];
        }
    }
    for (int64_t b = 0, fetched = 0; b < blocks; ++b, x += group) {
        TT_UNROLL for (int at = 0; at < T * int(sizeof *x); at += 64) {
            prefetch<1>(x, next_group_bytes + at);
        }
        for (; fetched < (b + 1) * upcoming.step; fetched += 64) {
            TT_UNROLL for (int p = 0; p < kTilePanels; ++p) {
                prefetch<2>(upcoming.base, upcoming.offset + p * upcoming.panel_bytes + fetched);
            }
        }
        accumulate<A, T>(staged[b], x, sums);
    }
    TT_UNROLL for (int t = 0; t < T; ++t) {
        TT_UNROLL for (int v = 0; v < kTileVectors; ++v) totals[t][v] = sums[t][v];
    }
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
    int64_t next_group_bytes = kTileTokens * x.blocks * int64_t(sizeof(RoundedBlock));
    const int64_t row = panel * kPanel, output_bytes = kPanel * element_bytes(output.out.dtype);
    const bool is_one_group = x.group != kTileTokens;

    int64_t first = 0, at = panel * panel_bytes;
    do {
        int64_t blocks = least(kStagedBlocks, x.blocks - first), last = first + blocks;
        for (int p = 0; p < kTilePanels; ++p) {
            // A missing panel repeats the last one; its sums are dropped.
            stager.stage(matrix.data + at + least(p, panels - 1) * panel_bytes, blocks, p, staged);
        }
        at = last < x.blocks ? at + stager.run_bytes : (panel + kTilePanels) * panel_bytes;
        Upcoming upcoming{matrix.data, at, panel_bytes, step};
        for (int64_t token = 0; token < x.tokens; token += kTileTokens) {
            // Results leave a group at a time, so that their cache misses hide behind arithmetic.
            int64_t finished = last == x.blocks ? least(token + kTileTokens, x.tokens) : token;
            for (int64_t t = token; t < finished; ++t) {
                TT_UNROLL for (int p = 0; p <= kTilePanels; ++p) {
                    prefetch<1>(element(output.out, t, row), p * output_bytes - (p > 0));
                }
            }
            with_count<kTileTokens>(x.tokens - token, [&](auto count) {
                constexpr int T = decltype(count)::value;
                int64_t group = is_one_group ? x.group : T;
                int64_t index = first * group + token * (is_one_group ? 1 : x.blocks);
                multiply_group<A, T>(staged, blocks, x.data + index, group, next_group_bytes,
                                     first == 0, totals + token, upcoming);
            });
            for (int64_t t = token; t < finished; ++t) {
                emit_vectors(output, t, row, matrix.rows, totals[t], panels * kPanelVectors);
            }
            upcoming.offset += blocks * step;
        }
        first = last;
    } while (first < x.blocks);
}

// Each count of tokens is a kernel of its own. To keep the build short, only the grids whose codes
// need no more than a mask get them all.
template <class G>
constexpr int kMostDirect = G::kSubBits || G::HighPlane::kBits || G::kCodes == Codes::kTable
                                ? (kDirectTokens < 4 ? 1 : 4)
                                : kDirectTokens;

void multiply_packed(const tt_matrix& matrix, const Rounded& x, const Output& output,
                     int64_t begin, int64_t end) {
    with_grid(matrix.format, [&](auto grid) {
        using G = decltype(grid);
        if (x.tokens <= kMostDirect<G>) {
            return with_count<kMostDirect<G>>(x.tokens, [&](auto count) {
                multiply_directly<G, decltype(count)::value>(matrix, x, output, begin, end);
            });
        }
        static_assert(kStagedBlocks % G::kSpanTiles == 0, "a run starts at a header");
        Stager<ArithmeticOf<G>> stager{stage<G>, G::panel_bytes(x.blocks),
                                       G::panel_bytes(kStagedBlocks)};
        for (int64_t panel = begin; panel < end; panel += kTilePanels) {
            multiply_staged(stager, matrix, x, output, panel, end);
        }
    });
}

}  // namespace
}  // namespace tt
