// Packed weights times rounded activations.
//
// A lane is a row. On every path an output is the same chain, block after block:
//     sum = (dot * weight scale) * activation scale + sum;  sum = minimum * total + sum
// where the dot product is an exact integer. So tiling and threads cannot change its bits.
#pragma once

namespace tt {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kTileVectors = kTilePanels * kPanelVectors;
// Unpacked weights take about 20 KiB at this depth, and stay in the L1 cache.
constexpr int kStagedBlocks = 32 / kTilePanels;
// How far ahead of a streaming read to ask for lines.
constexpr int kAheadBytes = 6144;

// What the codes handed to `DotProduct` exceed the levels by.
template <class G>
constexpr int kDotOffset = G::kCodes == Codes::kSignedBytes && kUnsignedInt8 ? 128 : G::kCodeOffset;

template <class G>
TT_INLINE Ints dot_origin(const RoundedBlock& x) {
    constexpr int offset = kDotOffset<G>;
    static_assert(offset == 0 || offset == 8 || offset == 128);
    return splat(offset == 0 ? kFloatOrigin : offset == 8 ? x.origin_less_8 : x.origin_less_128);
}

// A tile as it is stored. `v` counts vectors of rows.
template <class G>
struct StoredTile {
    uint8_t bytes[G::kTileBytes];

    TT_INLINE Ints codes(int v, int word) const {
        const uint8_t* line = bytes + G::kLinesAt + word % G::kLines * G::kLineBytes;
        Ints stored = load<Ints>(line + v * sizeof(Ints));
        if constexpr (G::kCodes == Codes::kSignedBytes) {
            return kUnsignedInt8 ? stored ^ int32_t(0x80808080) : stored;
        } else if constexpr (G::kCodes == Codes::kNibbles) {
            return (word < G::kLines ? stored : stored >> 4) & 0x0F0F0F0F;
        } else {
            static_assert(kUnhandled<G>, "the product cannot read these codes");
        }
    }
    TT_INLINE Floats scale(int v) const { return load_fp16(bytes + v * kLanes * 2); }
    TT_INLINE Floats scaled_origin(int v) const { return scale(v) * -kFloatOriginValue; }
    TT_INLINE Floats minimum(int v) const {
        return load_fp16(bytes + G::kMinimumsAt + v * kLanes * 2);
    }
};

// The tiles of kTilePanels panels, unpacked once for many tokens.
template <class G>
struct StagedTile {
    Ints words[G::kWords][kTileVectors];
    Floats numbers[2 + G::kHasMinimum][kTileVectors];

    TT_INLINE void fill(int panel, const StoredTile<G>& tile) {
        TT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            int to = panel * kPanelVectors + v;
            TT_UNROLL for (int w = 0; w < G::kWords; ++w) words[w][to] = tile.codes(v, w);
            numbers[0][to] = tile.scale(v);
            numbers[1][to] = tile.scaled_origin(v);
            if constexpr (G::kHasMinimum) numbers[2][to] = tile.minimum(v);
        }
    }
    TT_INLINE Ints codes(int v, int word) const { return words[word][v]; }
    TT_INLINE Floats scale(int v) const { return numbers[0][v]; }
    TT_INLINE Floats scaled_origin(int v) const { return numbers[1][v]; }
    TT_INLINE Floats minimum(int v) const { return numbers[2][v]; }
};

// Adds one block's products for T tokens and N vectors of rows.
template <class G, int T, int N, class Tile>
TT_INLINE void accumulate(const Tile& tile, const RoundedBlock* x, Floats (*sums)[N]) {
    static_assert(G::kBlock == kInputBlock, "one block of weights meets one of activations");
    using Dot = DotProduct<G::kBits>;
    Ints dots[T][N];
    TT_UNROLL for (int t = 0; t < T; ++t) {
        TT_UNROLL for (int v = 0; v < N; ++v) dots[t][v] = Dot::start(dot_origin<G>(x[t]));
    }
    TT_UNROLL for (int i = 0; i < G::kWords; ++i) {
        // Halves alternate, so that both nibbles of a line are taken while it is at hand.
        int word = i / 2 + i % 2 * (G::kWords / 2);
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
        TT_UNROLL for (int v = 0; v < N; ++v) {
            Ints whole = Dot::finish(dots[t][v], dot_origin<G>(x[t]));
            // Both round dot * scale once: the origin times an fp16 number is exact.
            Floats shifted = bits<Floats>(whole);
            Floats scaled = kFusedMultiplyAdd
                                ? multiply_add(shifted, tile.scale(v), tile.scaled_origin(v))
                                : (shifted - kFloatOriginValue) * tile.scale(v);
            sums[t][v] = multiply_add(scaled, splat(x[t].scale), sums[t][v]);
            if constexpr (G::kHasMinimum) {
                sums[t][v] = multiply_add(tile.minimum(v), splat(x[t].total), sums[t][v]);
            }
        }
    }
}

// The same in passes of even size, where the registers cannot hold every token's dot products.
template <class G, int T>
TT_INLINE void accumulate_in_passes(const StoredTile<G>& tile, const RoundedBlock* x,
                                    Floats (*sums)[kPanelVectors]) {
    constexpr int passes = (T + kPassTokens - 1) / kPassTokens, first = (T + passes - 1) / passes;
    accumulate<G, first>(tile, x, sums);
    if constexpr (passes > 1) {
        // Unpacking again is cheaper than the spills of keeping the codes for the next pass.
        asm volatile("" ::: "memory");
        accumulate_in_passes<G, T - first>(tile, x + first, sums + first);
    }
}

template <class G>
TT_INLINE const StoredTile<G>* tiles_of(const tt_matrix& matrix, int64_t panel, int64_t blocks) {
    return reinterpret_cast<const StoredTile<G>*>(matrix.data) + panel * blocks;
}

template <int Level, class G>
TT_INLINE void fetch_ahead(const StoredTile<G>* tile) {
    TT_UNROLL for (int at = 0; at < G::kTileBytes; at += 64) prefetch<Level>(tile, at + kAheadBytes);
}

// Few tokens: the weights stream through the registers once.
template <class G, int T>
void multiply_directly(const tt_matrix& matrix, const Rounded& x, const Output& output,
                       int64_t begin, int64_t end) {
    const bool spares_caches = x.spares_caches;
    for (int64_t panel = begin; panel < end; ++panel) {
        const StoredTile<G>* tiles = tiles_of<G>(matrix, panel, x.blocks);
        Floats sums[T][kPanelVectors] = {};
        for (int64_t b = 0; b < x.blocks; ++b) {
            if (spares_caches) {
                fetch_ahead<kNoCache>(tiles + b);
            } else {
                fetch_ahead<2>(tiles + b);
            }
            accumulate_in_passes<G, T>(tiles[b], x.data + b * T, sums);
        }
        TT_UNROLL for (int t = 0; t < T; ++t) {
            TT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
                emit(output, t, panel * kPanel + v * kLanes, matrix.rows, sums[t][v]);
            }
        }
    }
}

// The stored tiles that will be staged next, fetched a little at a time during the arithmetic.
struct Upcoming {
    const void* base;
    int64_t offset, panel_bytes, step;
};

template <class G, int T>
[[gnu::noinline]] void multiply_group(const StagedTile<G>* staged, int64_t blocks,
                                      const RoundedBlock* x, int64_t next_group_bytes, bool fresh,
                                      Floats (*totals)[kTileVectors], const Upcoming& upcoming) {
    Floats sums[T][kTileVectors];
    TT_UNROLL for (int t = 0; t < T; ++t) {
        TT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
            sums[t][v] = fresh ? Floats{} : totals[t][v];
        }
    }
    for (int64_t b = 0, fetched = 0; b < blocks; ++b, x += T) {
        TT_UNROLL for (int at = 0; at < T * int(sizeof *x); at += 64) {
            prefetch<1>(x, next_group_bytes + at);
        }
        for (; fetched < (b + 1) * upcoming.step; fetched += 64) {
            TT_UNROLL for (int p = 0; p < kTilePanels; ++p) {
                prefetch<2>(upcoming.base, upcoming.offset + p * upcoming.panel_bytes + fetched);
            }
        }
        accumulate<G, T>(staged[b], x, sums);
    }
    TT_UNROLL for (int t = 0; t < T; ++t) {
        TT_UNROLL for (int v = 0; v < kTileVectors; ++v) totals[t][v] = sums[t][v];
    }
}

// Many tokens: a few panels and blocks are unpacked, then meet every group of tokens.
template <class G>
void multiply_staged(const tt_matrix& matrix, const Rounded& x, const Output& output,
                     int64_t panel, int64_t end) {
    StagedTile<G> staged[kStagedBlocks];
    Floats totals[kMostTokens][kTileVectors];
    int64_t panels = least(kTilePanels, end - panel), panel_bytes = x.blocks * G::kTileBytes;
    int64_t step = divide_up(G::kTileBytes, divide_up(x.tokens, kTileTokens));
    int64_t next_group_bytes = kTileTokens * x.blocks * int64_t(sizeof(RoundedBlock));

    int64_t first = 0;
    do {
        int64_t blocks = least(kStagedBlocks, x.blocks - first), last = first + blocks;
        for (int p = 0; p < kTilePanels; ++p) {
            // A missing panel repeats the last one; its sums are dropped.
            const auto* tiles = tiles_of<G>(matrix, panel + least(p, panels - 1), x.blocks);
            for (int64_t b = 0; b < blocks; ++b) staged[b].fill(p, tiles[first + b]);
        }
        int64_t next = last < x.blocks ? last * G::kTileBytes : kTilePanels * panel_bytes;
        Upcoming upcoming{matrix.data, panel * panel_bytes + next, panel_bytes, step};
        for (int64_t token = 0; token < x.tokens; token += kTileTokens) {
            with_count<kTileTokens>(x.tokens - token, [&](auto count) {
                constexpr int T = decltype(count)::value;
                multiply_group<G, T>(staged, blocks, x.data + token * x.blocks + first * T,
                                     next_group_bytes, first == 0, totals + token, upcoming);
            });
            upcoming.offset += blocks * step;
        }
        first = last;
    } while (first < x.blocks);

    for (int64_t token = 0; token < x.tokens; ++token) {
        for (int v = 0; v < panels * kPanelVectors; ++v) {
            emit(output, token, panel * kPanel + v * kLanes, matrix.rows, totals[token][v]);
        }
    }
}

void multiply_packed(const tt_matrix& matrix, const Rounded& x, const Output& output,
                     int64_t begin, int64_t end) {
    with_grid(matrix.format, [&](auto grid) {
        using G = decltype(grid);
        if (x.tokens <= kDirectTokens) {
            return with_count<kDirectTokens>(x.tokens, [&](auto count) {
                multiply_directly<G, decltype(count)::value>(matrix, x, output, begin, end);
            });
        }
        for (int64_t panel = begin; panel < end; panel += kTilePanels) {
            multiply_staged<G>(matrix, x, output, panel, end);
        }
    });
}

}  // namespace
}  // namespace tt
