// From packed rows to floats.
#pragma once

namespace tt {
namespace {

constexpr float kFp16Max = 65504;

// Rounding must not carry a finite fp16 weight to infinity. A NaN passes through.
TT_INLINE Floats saturate(Floats x, int64_t dtype) {
    if (dtype != TT_FP16) return x;
    return x > kFp16Max ? splat(kFp16Max) : x < -kFp16Max ? splat(-kFp16Max) : x;
}

// Some tiles of four neighbouring rows, each row in the order of its columns.
struct FourRows {
    static constexpr int kTiles = 16, kHalf = kTile / 2;

    int8_t levels[kTiles][4][kTile];
    float scales[kTiles][2][4], minimums[kTiles][2][4];  // Of each half of a tile.
};

// The rows from `lane` on, which is a multiple of four.
template <class G>
void read_four(const uint8_t* start, int64_t tiles, int lane, FourRows& rows) {
    static_assert(FourRows::kTiles % G::kSpanTiles == 0, "a run starts at a header");
    int64_t t = 0;
    int v = lane / kLanes;
    auto four_of = [&](auto vector) TT_INLINE_LAMBDA {
        return load<Quad>(reinterpret_cast<uint8_t*>(&vector) + lane % kLanes * kWord);
    };
    each_tile<G>(start, tiles, [&](const StoredTile<G>& tile) TT_INLINE_LAMBDA {
        TT_UNROLL for (int half = 0; half < 2; ++half) {
            Quad words[4];
            TT_UNROLL for (int i = 0; i < 4; ++i) {
                words[i] = four_of(tile.template levels_plus<0>(v, 4 * half + i));
            }
            transpose(words);
            TT_UNROLL for (int r = 0; r < 4; ++r) {
                store(rows.levels[t][r] + half * rows.kHalf, words[r]);
            }
            store(rows.scales[t][half], four_of(tile.scale(v, half % G::kTileBlocks)));
            store(rows.minimums[t][half], four_of(tile.minimum(v, half % G::kTileBlocks)));
        }
        ++t;
    });
}

template <int Dtype>
void write_row(const FourRows& rows, int64_t r, uint8_t* to, int64_t cols) {
    for (int64_t t = 0; t * kTile < cols; ++t) {
        TT_UNROLL for (int at = 0; at < kTile; at += kLanes) {
            Floats levels = to_floats(load_int8(rows.levels[t][r] + at));
            int half = at / rows.kHalf;
            Floats values = levels * rows.scales[t][half][r] + rows.minimums[t][half][r];
            store_part(to, Dtype, t * kTile + at, cols, saturate(values, Dtype));
        }
    }
}

void unpack_rows(const tt_matrix& matrix, int64_t first, int64_t count, const tt_floats& out,
                 int64_t out_row) {
    constexpr int64_t run = FourRows::kTiles * kTile;
    void (*read)(const uint8_t*, int64_t, int, FourRows&) = nullptr;
    with_grid(matrix.format, [&](auto grid) { read = read_four<decltype(grid)>; });
    auto write = out.dtype == TT_FP32   ? write_row<TT_FP32>
                 : out.dtype == TT_FP16 ? write_row<TT_FP16>
                                        : write_row<TT_BF16>;
    const int64_t size = panel_bytes(matrix.format, matrix.cols);
    const int64_t run_bytes = panel_bytes(matrix.format, run);
    FourRows rows;
    for (int64_t row = first, end = first + count; row < end; row += 4 - row % 4) {
        for (int64_t col = 0; col < matrix.cols; col += run) {
            int64_t cols = least(run, matrix.cols - col);
            read(matrix.data + row / kPanel * size + col / run * run_bytes, divide_up(cols, kTile),
                 int(row % kPanel - row % 4), rows);
            for (int64_t r = row; r < least(end, row + 4 - row % 4); ++r) {
                write(rows, r % 4, element(out, out_row + r - first, col), cols);
            }
        }
    }
}

}  // namespace
}  // namespace tt
