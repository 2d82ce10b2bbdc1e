// Inputs times packed rows, x @ W, which gives the gradient of a linear layer's input.
//
// Its sums run down the columns, where the stored scales change from row to row. So each 32 rows
// of a column are rounded again, to int8 under one scale, and meet the arithmetic of the ordinary
// product with a column in each lane. An output is the same chain wherever the rows are cut, so
// long as that is between blocks.
//
// Without an instruction that sums bytes into 32 bits, whole bytes would take twice as long as
// nibbles. These bounds on the codes let them keep sums of 16 bits:
//   - Two neighbouring inputs are at most 128 together, so their products with 255 fit.
//   - A quarter of a block, the eight places that one such sum takes, has limited norms. By
//     Cauchy and Schwarz its dot product then fits, and what wraps on the way does no harm.
// Every instruction set rounds within them, so that all give the same bits.
#pragma once

namespace tt {
namespace {

constexpr float kWeightNorm = 213, kInputNorm = 151;
// Rounding eight values adds less than 1.5 to their norm.
static_assert((kWeightNorm + 1.5f) * (kInputNorm + 1.5f) < 1 << 15);

// Which half of `dot_block`'s order a word is in.
constexpr int run_of(int word) { return word % 4 / 2; }

struct BoundedArithmetic {
    // Narrow sums of 5 bits are those that run for half a block.
    using Dot = DotProduct<kNarrowSums ? 5 : 8>;
    using Input = BoundedBlock;
    static constexpr int kOffset = kNarrowSums || kUnsignedInt8 ? 128 : 0, kBlocks = 1;
    static constexpr bool kHasMinimum = false, kConverts = kNarrowSums;
    static_assert(Dot::kMostWords == (kNarrowSums ? 4 : 8));

    static TT_INLINE Ints start(const Input& x, int run, Ints) { return splat(x.starts[run]); }
    static TT_INLINE Ints origin(const Input&, int) { return Ints{}; }
};

// No less than 1, or than the root of `ratio`.
template <class T>
TT_INLINE T excess(T ratio) {
    T mean = ratio * 0.5f + 0.5f;
    return mean > 1 ? mean : 1;
}

TT_INLINE BoundedBlock bound_block(const Floats (&x)[kInputVectors]) {
    using Pairs = Vector<uint64_t, kLanes / 2>;
    Ints peaks = {};
    TT_UNROLL for (Floats part : x) {
        // Halved, so that the sum is finite. As integers, NaNs are the greatest.
        Floats size = magnitude(part) * 0.5f;
        Ints both = magnitude_bits(size + Floats(Pairs(size) >> 32));
        peaks = both > peaks ? both : peaks;
    }
    BoundedBlock block = {};
    block.scale = bits<float>(greatest_lane(peaks)) * (2.0f / 127);
    Vector<int32_t, kWord> sums[2] = {};
    // An infinite or NaN scale times a dot product of zero makes all the token's outputs NaN.
    if (block.scale >= 0x1p-126f && block.scale < __builtin_inff()) {
        float inverse = 1 / block.scale;
        Floats levels[kInputVectors];
        TT_UNROLL for (int v = 0; v < kInputVectors; ++v) levels[v] = x[v] * inverse;
        Vector<float, kWord> squares[2] = {};
        TT_UNROLL for (int w = 0; w < kTileWords; ++w) {
            auto word = load<Vector<float, kWord>>(reinterpret_cast<float*>(levels) + w * kWord);
            squares[run_of(w)] += word * word;
        }
        float greatest = 0;
        TT_UNROLL for (auto run : squares) {
            for (float sum : {run[0] + run[1], run[2] + run[3]}) {
                greatest = sum > greatest ? sum : greatest;
            }
        }
        float over = excess(greatest * (1 / (kInputNorm * kInputNorm)));
        block.scale *= over;
        Ints codes[kInputVectors];
        TT_UNROLL for (int v = 0; v < kInputVectors; ++v) {
            codes[v] = nearest_ints(levels[v] * (0.99999f / over));
            store_int8(block.codes + v * kLanes, codes[v]);
        }
        TT_UNROLL for (int w = 0; w < kTileWords; ++w) {
            auto* word = reinterpret_cast<int32_t*>(codes) + w * kWord;
            sums[kNarrowSums ? run_of(w) : 0] += load<Vector<int32_t, kWord>>(word);
        }
    }
    TT_UNROLL for (int run = 0; run < 2; ++run) {
        auto less = sums[run] * -BoundedArithmetic::kOffset;
        int32_t low = less[0] + less[1], high = less[2] + less[3];
        block.starts[run] = kNarrowSums ? int32_t(uint16_t(low) | uint32_t(high) << 16)
                                        : kFloatOrigin + low + high;
    }
    return block;
}

void bound_token(const tt_floats& x, int64_t cols, int64_t token, const Bounded& bounded) {
    const uint8_t* row = element(x, token, 0);
    const int64_t place = token % kTileTokens;
    BoundedBlock* out = bounded.data + (token - place) * bounded.blocks + place;
    for (int64_t b = 0; b < bounded.blocks; ++b) {
        Floats values[kInputVectors];
        TT_UNROLL for (int v = 0; v < kInputVectors; ++v) {
            values[v] = load_part(row, x.dtype, x.col_stride, b * kInputBlock + v * kLanes, cols);
        }
        out[b * kTileTokens] = bound_block(values);
    }
}

constexpr int kBlockPanels = kInputBlock / kPanel;
// A tile's columns fill this many register tiles.
constexpr int kTileParts = kTile / (kTileVectors * kLanes);
using BoundedTile = StagedTile<BoundedArithmetic>;

// Rounds a block of rows in the vector of columns from `col` on, into vector `v` of `staged`.
template <bool IsFp8>
void bound_columns(const TileRows (&panels)[kBlockPanels], int col, BoundedTile& staged, int v) {
    Floats values[kInputBlock];
    Ints peaks = {};
    const int half = col / (kTile / 2);
    TT_UNROLL for (int r = 0; r < kInputBlock; ++r) {
        const TileRows& rows = panels[r / kPanel];
        values[r] = multiply_add(level_floats<IsFp8>(load_int8(rows.levels[r % kPanel] + col)),
                                 splat(rows.scales[half][r % kPanel]),
                                 splat(rows.minimums[half][r % kPanel]));
        Ints size = magnitude_bits(values[r]);
        peaks = size > peaks ? size : peaks;
    }
    // The floor keeps the reciprocal finite, and the scale normal.
    constexpr int32_t kLeastPeak = 9 << 23;
    const Floats peak = bits<Floats>(peaks > kLeastPeak ? peaks : kLeastPeak), unit = 127 / peak;
    Floats squares[2][2] = {};
    TT_UNROLL for (int r = 0; r < kInputBlock; ++r) {
        Floats level = values[r] * unit, &sum = squares[run_of(r / kWord)][r % kWord / 2];
        sum = multiply_add(level, level, sum);
    }
    Floats greatest =
        greater(greater(squares[0][0], squares[0][1]), greater(squares[1][0], squares[1][1]));
    Floats scale = peak * (1.0001f / 127) * excess(greatest * (1 / (kWeightNorm * kWeightNorm)));
    scale = shortened(scale);
    staged.numbers[0][0][v] = scale;
    staged.numbers[0][1][v] = scale * -kFloatOriginValue;

    const Floats inverse = 1 / scale, origin = splat(kFloatOriginValue + 128);
    TT_UNROLL for (int w = 0; w < kTileWords; ++w) {
        Unsigneds word = Unsigneds{} - uint32_t(kFloatOrigin) * 0x01010101u;
        TT_UNROLL for (int i = 0; i < kWord; ++i) {
            word += bits<Unsigneds>(multiply_add(values[w * kWord + i], inverse, origin)) << 8 * i;
        }
        staged.words[w][v] = Ints(BoundedArithmetic::kOffset ? word : word ^ 0x80808080u);
    }
}

void multiply_transposed(const tt_matrix& matrix, const Bounded& x, const tt_floats& out,
                         int64_t begin, int64_t end) {
    const ReadTile read = tile_reader(matrix.format);
    const auto bound = matrix.format == TT_FP8 ? bound_columns<true> : bound_columns<false>;
    const int64_t size = panel_bytes(matrix.format, matrix.cols), cols = matrix.cols;
    const int64_t group_bytes = kTileTokens * x.blocks * int64_t(sizeof(BoundedBlock));
    BoundedTile staged[kTileParts][kMostBoundedBlocks];
    for (int64_t tile = begin; tile < end; ++tile) {
        for (int64_t b = 0; b < x.blocks; ++b) {
            TileRows panels[kBlockPanels];
            for (int64_t p = 0, panel = b * kBlockPanels; p < kBlockPanels; ++p, ++panel) {
                if (panel * kPanel < matrix.rows) {
                    PlainTile plain;
                    read(matrix.data + panel * size, tile, plain);
                    TT_UNROLL for (int row = 0; row < kPanel; row += 4) panels[p].take_four(plain, row);
                } else {
                    panels[p] = {};
                }
            }
            for (int v = 0; v < kTile / kLanes; ++v) {
                bound(panels, v * kLanes, staged[v / kTileVectors][b], v % kTileVectors);
            }
        }
        for (int64_t token = 0; token < x.tokens; token += kTileTokens) {
            const int64_t tokens = least(kTileTokens, x.tokens - token);
            const uint8_t* next = element(out, token, tile * kTile);
            for (int64_t t = kTileTokens; t < 2 * kTileTokens; ++t) {
                for (int at : {0, 64, 127}) prefetch<1>(next, t * out.row_stride * 4 + at);
            }
            for (int part = 0; part < kTileParts; ++part) {
                Floats totals[kTileTokens][kTileVectors];
                auto each_total = [&](auto visit) TT_INLINE_LAMBDA {
                    for (int64_t t = 0; t < tokens; ++t) {
                        TT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
                            int64_t col = tile * kTile + (part * kTileVectors + v) * kLanes;
                            visit(element(out, token + t, 0), col, totals[t][v]);
                        }
                    }
                };
                each_total([&](uint8_t* row, int64_t col, Floats& total) TT_INLINE_LAMBDA {
                    total = load_part(row, TT_FP32, 1, col, cols);
                });
                with_count<kTileTokens>(tokens, [&](auto count) {
                    multiply_group<BoundedArithmetic, decltype(count)::value>(
                        {staged[part], x.blocks, x.data + token * x.blocks, kTileTokens,
                         group_bytes, false, totals, Upcoming{}});
                });
                each_total([&](uint8_t* row, int64_t col, Floats& total) TT_INLINE_LAMBDA {
                    store_part(row, TT_FP32, col, cols, total);
                });
            }
        }
    }
}

}  // namespace
}  // namespace tt
