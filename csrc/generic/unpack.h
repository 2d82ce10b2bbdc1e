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

// One block's codes for the four rows from `lane` on, each row in the order of its columns.
template <class G>
TT_INLINE void codes_by_row(const uint8_t* tile, int64_t lane, int8_t (&codes)[4][G::kBlock]) {
    static_assert(G::kLines % 4 == 0, "lines are transposed four at a time");
    TT_UNROLL for (int line = 0; line < G::kLines; line += 4) {
        Quad words[4];
        TT_UNROLL for (int i = 0; i < 4; ++i) {
            words[i] = load<Quad>(tile + G::kLinesAt + (line + i) * G::kLineBytes + lane * kWord);
        }
        transpose(words);
        TT_UNROLL for (int r = 0; r < 4; ++r) {
            if constexpr (G::kCodes == Codes::kSignedBytes) {
                store(codes[r] + line * kWord, words[r]);
            } else if constexpr (G::kCodes == Codes::kNibbles) {
                store(codes[r] + line * kWord, words[r] & 0x0F0F0F0F);
                store(codes[r] + line * kWord + G::kBlock / 2, words[r] >> 4 & 0x0F0F0F0F);
            } else {
                static_assert(kUnhandled<G>, "these codes cannot be unpacked");
            }
        }
    }
}

// Up to four rows that lie within one such four.
template <class G, int Dtype>
void unpack_four(const tt_matrix& matrix, int64_t first, int64_t count, const tt_floats& out,
                 int64_t out_row) {
    const int64_t cols = matrix.cols, blocks = divide_up(cols, G::kBlock), lane = first % kPanel;
    const int64_t row_bytes = out.row_stride * element_bytes(Dtype);
    uint8_t* to = out.data + out_row * row_bytes;
    const uint8_t* tile = matrix.data + first / kPanel * blocks * G::kTileBytes;
    for (int64_t b = 0; b < blocks; ++b, tile += G::kTileBytes) {
        int8_t codes[4][G::kBlock];
        codes_by_row<G>(tile, lane - lane % 4, codes);
        float numbers[G::kLinesAt / 2];
        TT_UNROLL for (int i = 0; i < G::kLinesAt / 2; i += kLanes) {
            store(numbers + i, load_fp16(tile + i * 2));
        }
        for (int64_t r = 0; r < count; ++r) {
            TT_UNROLL for (int at = 0; at < G::kBlock; at += kLanes) {
                Ints levels = load_int8(codes[lane % 4 + r] + at) - G::kCodeOffset;
                Floats values = to_floats(levels) * numbers[lane + r];
                values += G::kHasMinimum ? numbers[G::kMinimumsAt / 2 + lane + r] : 0.0f;
                values = saturate(values, Dtype);
                store_part(to + r * row_bytes, Dtype, b * G::kBlock + at, cols, values);
            }
        }
    }
}

void unpack_rows(const tt_matrix& matrix, int64_t first, int64_t count, const tt_floats& out,
                 int64_t out_row) {
    if (matrix.cols == 0) return;
    with_grid(matrix.format, [&](auto grid) {
        using G = decltype(grid);
        auto unpack = out.dtype == TT_FP32   ? unpack_four<G, TT_FP32>
                      : out.dtype == TT_FP16 ? unpack_four<G, TT_FP16>
                                             : unpack_four<G, TT_BF16>;
        for (int64_t done = 0; done < count;) {
            int64_t rows = least(count - done, 4 - (first + done) % 4);
            unpack(matrix, first + done, rows, out, out_row + done);
            done += rows;
        }
    });
}

}  // namespace
}  // namespace tt
