// A tile of any grid in one common form, for all that is not worth compiling for each grid.
#pragma once

#include <type_traits>

namespace tt {
namespace {

template <class G>
using TileOf = std::conditional_t<
    G::kCodes == Codes::kCodebook, CodebookTile<G>,
    std::conditional_t<G::kCodes == Codes::kFp8, Fp8Tile<G>, StoredTile<G>>>;

// Its values are exact, so the levels of FP8 are its codes.
struct PlainTile {
    int32_t words[kTileWords][kPanel];
    float scales[2][kPanel], minimums[2][kPanel];  // Of each half of the tile.
};

template <bool IsFp8>
TT_INLINE Floats level_floats(Ints levels) {
    if constexpr (!IsFp8) return to_floats(levels);
    return bits<Floats>(bits<Ints>(e4m3_magnitude(levels)) | (levels & INT32_MIN));
}

template <class G>
void read_tile(const uint8_t* panel, int64_t index, PlainTile& plain) {
    const uint8_t* header = panel + index / G::kSpanTiles * G::kSpanBytes;
    const uint8_t* bytes = header + G::kHeaderBytes + index % G::kSpanTiles * G::kTileBytes;
    SpanFactors<G> span;
    span.read(header);
    TT_UNROLL for (int at = 0; at < G::kHeaderBytes + G::kTileBytes; at += 64) {
        prefetch<2>(bytes, G::kTileBytes + 63 + at);
    }
    const std::conditional_t<G::kCodes == Codes::kFp8, StoredTile<G>, TileOf<G>> tile{bytes, span};
    TT_ROLLED for (int v = 0; v < kPanelVectors; ++v) {
        TT_UNROLL for (int word = 0; word < kTileWords; ++word) {
            store(plain.words[word] + v * kLanes, tile.template levels_plus<0>(v, word));
        }
        TT_UNROLL for (int half = 0; half < 2; ++half) {
            store(plain.scales[half] + v * kLanes, tile.scale(v, half % G::kTileBlocks));
            store(plain.minimums[half] + v * kLanes, tile.minimum(v, half % G::kTileBlocks));
        }
    }
}

using ReadTile = void (*)(const uint8_t* panel, int64_t index, PlainTile&);

ReadTile tile_reader(int64_t format) {
    ReadTile read = nullptr;
    with_grid(format, [&](auto grid) { read = read_tile<decltype(grid)>; });
    return read;
}

// The same with each row in the order of its columns.
struct TileRows {
    int8_t levels[kPanel][kTile];
    float scales[2][kPanel], minimums[2][kPanel];

    // The rows from `row` on, which is a multiple of four.
    TT_INLINE void take_four(const PlainTile& plain, int64_t row) {
        TT_UNROLL for (int half = 0; half < 2; ++half) {
            Quad four[4];
            TT_UNROLL for (int w = 0; w < 4; ++w) four[w] = load<Quad>(plain.words[4 * half + w] + row);
            transpose(four);
            TT_UNROLL for (int r = 0; r < 4; ++r) store(levels[row + r] + half * kTile / 2, four[r]);
            store(scales[half] + row, load<Quad>(plain.scales[half] + row));
            store(minimums[half] + row, load<Quad>(plain.minimums[half] + row));
        }
    }
};

}  // namespace
}  // namespace tt
