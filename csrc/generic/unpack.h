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

constexpr int kUnpackedTiles = 16;  // Of a panel at a time.

template <int Dtype, bool IsFp8>
void write_row(const TileRows* tiles, int64_t r, uint8_t* to, int64_t cols) {
    for (int64_t t = 0; t * kTile < cols; ++t) {
        const TileRows& rows = tiles[t];
        TT_UNROLL for (int at = 0; at < kTile; at += kLanes) {
            Floats levels = level_floats<IsFp8>(load_int8(rows.levels[r] + at));
            int half = at / (kTile / 2);
            Floats values = levels * rows.scales[half][r] + rows.minimums[half][r];
            store_part(to, Dtype, t * kTile + at, cols, saturate(values, Dtype));
        }
    }
}

template <bool IsFp8>
auto row_writer(int64_t dtype) {
    return dtype == TT_FP32   ? write_row<TT_FP32, IsFp8>
           : dtype == TT_FP16 ? write_row<TT_FP16, IsFp8>
                              : write_row<TT_BF16, IsFp8>;
}

void unpack_rows(const tt_matrix& matrix, int64_t first, int64_t count, const tt_floats& out,
                 int64_t out_row) {
    constexpr int64_t run = kUnpackedTiles * kTile;
    const ReadTile read = tile_reader(matrix.format);
    auto write = matrix.format == TT_FP8 ? row_writer<true>(out.dtype) : row_writer<false>(out.dtype);
    const int64_t size = panel_bytes(matrix.format, matrix.cols), end = first + count;
    TileRows tiles[kUnpackedTiles];
    for (int64_t row = first, stop; row < end; row = stop) {
        const int64_t panel = row / kPanel, top = panel * kPanel;
        stop = least(end, top + kPanel);
        for (int64_t col = 0; col < matrix.cols; col += run) {
            const int64_t cols = least(run, matrix.cols - col);
            for (int64_t t = 0; t * kTile < cols; ++t) {
                PlainTile plain;
                read(matrix.data + panel * size, col / kTile + t, plain);
                for (int64_t r = row - row % 4; r < stop; r += 4) tiles[t].take_four(plain, r - top);
            }
            for (int64_t r = row; r < stop; ++r) {
                write(tiles, r - top, element(out, out_row + r - first, col), cols);
            }
        }
    }
}

}  // namespace
}  // namespace tt
