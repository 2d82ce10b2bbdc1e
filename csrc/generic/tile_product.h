// One tile of packed weights times rounded activations.
//
// A lane is a row. On every path an output is the same chain, block after block:
//     sum = (dot * weight scale) * activation scale + sum;  sum = minimum * total + sum
// where the dot product is an exact integer. So tiling and threads cannot change its bits.
#pragma once

namespace tt {
namespace {

constexpr int kTileVectors = kTilePanels * kPanelVectors;

// All that the arithmetic knows of a grid. Grids that agree on it share their code for many tokens.
template <class DotType, int Offset, int Blocks, bool HasMinimum>
struct Arithmetic {
    using Dot = DotType;
    using Input = InputBlock;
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
        // Every offset is a power of two, and `change` is a multiple of the known one.
        constexpr int shift = __builtin_ctz(Offset | 256) - __builtin_ctz(known);
        Ints change = given - kFloatOrigin;
        if constexpr (shift < 0) return kFloatOrigin + (change >> -shift);
        else return kFloatOrigin + change * (1 << shift);
    }
};

// The bits of a level once it is made unsigned. Narrow grids join those of four bits.
template <class G>
constexpr int kDotBits = G::kCodes == Codes::kCounted && (G::kBits > 3 || G::kTileBlocks > 1) ? G::kBits
                         : G::kHighest < 8                                                    ? 4
                         : G::kHighest < 16                                                   ? 5
                         : G::kHighest < 64                                                   ? 7
                                                                                              : 8;

// Where the dot product takes any unsigned byte, codes move to an offset whose origin is at hand.
template <class G>
constexpr int kDotOffset = G::kLowest == 0   ? 0
                           : !kUnsignedInt8  ? (kDotBits<G> == 8 ? 0 : 1 << (kDotBits<G> - 1))
                           : G::kBlock == 16 ? (G::kLowest < -32 ? 64 : 32)
                           : G::kLowest == -8 ? 8
                                              : 128;

template <class G, int Bits = kDotBits<G>>
using ArithmeticOf = Arithmetic<DotProduct<Bits>, kDotOffset<G>, G::kTileBlocks, G::kHasMinimum>;

// Only bytes that are stored as they are may hold -128. A lone token can profit from its absence.
template <class G, int T>
constexpr int kDirectBits =
    T == 1 && G::kCodes != Codes::kSignedBytes && kDotBits<G> == 8 ? kSymmetricBytes : kDotBits<G>;

// A scale cut to the 19 bits that `accumulate` allows.
TT_INLINE Floats shortened(Floats scale) { return bits<Floats>(bits<Ints>(scale) & ~31); }

// A stored tile as the arithmetic reads it. `v` counts vectors of rows.
template <class G>
struct DirectTile : TileOf<G> {
    TT_INLINE Ints codes(int v, int word) const {
        return this->template levels_plus<kDotOffset<G>>(v, word);
    }
    TT_INLINE Floats scale(int v, int block) const {
        Floats exact = TileOf<G>::scale(v, block);
        return G::kHeader == Header::kFp32 ? shortened(exact) : exact;
    }
    TT_INLINE Floats scaled_origin(int v, int block) const {
        return scale(v, block) * -kFloatOriginValue;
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

}  // namespace
}  // namespace tt
