// The stored formats. docs/internals/kernels.md gives them to the byte; they never change.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "torch_tiers.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the stored formats are little-endian");
static_assert(sizeof(void*) == 8, "every field of a call is 64 bits wide");

namespace tt {

constexpr int kPanel = 16;        // Rows that are stored interleaved.
constexpr int kWord = 4;          // Neighbouring bytes that belong to one row.
constexpr int kTile = 32;         // Columns of a panel that are stored together.
constexpr int kSuperBlock = 256;  // Columns that share an fp16 scale where there are sub-scales.
constexpr int kTileWords = kTile / kWord;  // Of one row, with a byte for each code.

// What a code means.
enum class Codes {
    kSignedBytes,  // The level itself.
    kCounted,      // The level less the lowest.
    kTable,        // An index into the grid's `kTable`.
    kFp8,          // An E4M3 float.
    kCodebook,     // Some neighbours share an index into a `Codebook`.
};

constexpr int kTableLevels = 16;

// What the numbers of a span's header are.
enum class Header {
    kFp16,
    kExponent,  // The byte e of 2^(e - 128).
    kFp32,      // Any sub-scales are then unsigned E4M3 floats.
};

// How a block's scale and minimum are stored. With `Bits`, they are integers of so many bits, from
// `Lowest` up, times the fp16 numbers of their super-block.
template <int Block, int Bits, int Lowest, Header Kind = Header::kFp16, int Span = kSuperBlock>
struct Scales {
    static constexpr int kBlock = Block;  // Columns of a tile that share a scale.
    static constexpr int kSubBits = Bits, kSubLowest = Lowest;
    static constexpr int kSubHighest = Lowest + (1 << Bits) - 1;
    static constexpr Header kHeader = Kind;
    static constexpr int kSpanTiles = Span / kTile, kTileBlocks = kTile / Block;
    static constexpr int kScaleBytes = Kind == Header::kFp32 ? 4 : Kind == Header::kFp16 ? 2 : 1;
};
// One scale for all of a span.
template <int Span, Header Kind = Header::kFp16>
using SpanScales = Scales<kTile, 0, 0, Kind, Span>;
using Fp16Scales = SpanScales<kTile>;
using ExponentScales = SpanScales<kTile, Header::kExponent>;

// Some bits of each code of a tile. A line holds one word of each row.
template <int Bits>
struct Plane {
    static constexpr int kBits = Bits, kLines = Bits;
    static constexpr int line_of(int word) { return word % kLines; }
    static constexpr int shift_of(int word) { return word / kLines * Bits; }  // In each byte.
};

// A panel is spans, each a header and then tiles; the last span may have fewer tiles.
//   header   16 scales, then 16 minimums if any
//   tile     a field of 16 sub-scales for each block, the same for sub-minimums, then the lines of
//            the low plane and those of the high one
template <int Bits, Codes Stored, int Lowest, int Highest, bool HasMinimum, class S = Fp16Scales>
struct Grid : S {
    static constexpr int kBits = Bits, kLowest = Lowest, kHighest = Highest;
    static constexpr Codes kCodes = Stored;
    // What a stored code exceeds its level by.
    static constexpr int kCodeOffset = Stored == Codes::kCounted ? -Lowest : 0;
    static constexpr bool kHasMinimum = HasMinimum, kIsImported = false;
    // The level to which ggml sends a block's extreme value.
    static constexpr int kSteps = -Lowest > Highest ? Lowest : Highest;

    using LowPlane = Plane<Bits == 8 ? 8 : Bits >= 4 ? 4 : Bits >= 2 ? 2 : 1>;
    using HighPlane = Plane<Bits - LowPlane::kBits>;

    static constexpr int kLineBytes = kPanel * kWord;
    using S::kSpanTiles, S::kTileBlocks;
    static constexpr int kMinimumsAt = kPanel * S::kScaleBytes;  // In a header.
    static constexpr int kHeaderBytes = kMinimumsAt * (1 + HasMinimum);
    static constexpr int kFieldBytes = kPanel * S::kSubBits / 8;
    static constexpr int kSubMinimumsAt = kTileBlocks * kFieldBytes;  // This and the next in a tile.
    static constexpr int kLinesAt = kSubMinimumsAt * (1 + HasMinimum);
    static constexpr int kHighLinesAt = kLinesAt + LowPlane::kLines * kLineBytes;
    static constexpr int kTileBytes = kLinesAt + Bits * kLineBytes;
    static constexpr int kSpanBytes = kHeaderBytes + kSpanTiles * kTileBytes;

    static_assert(Bits >= 1 && Bits != 7 && Bits <= 8, "there are no planes for such codes");
    static_assert(Stored != Codes::kSignedBytes || Bits == 8);
    static_assert(Stored == Codes::kTable ? Bits <= 4 : Highest - Lowest < 1 << Bits,
                  "the levels do not fit in the codes");
    static_assert(S::kBlock == kTile || (S::kBlock == kTile / 2 && S::kSubBits));
};

struct Int8 : Grid<8, Codes::kSignedBytes, -127, 127, false> {};
struct Q4 : Grid<4, Codes::kCounted, -8, 7, false> {};
struct Q4Min : Grid<4, Codes::kCounted, 0, 15, true> {};
struct Q5 : Grid<5, Codes::kCounted, -16, 15, false> {};
struct Q5Min : Grid<5, Codes::kCounted, 0, 31, true> {};
struct Q2K : Grid<2, Codes::kCounted, 0, 3, true, Scales<16, 4, 0>> {};
struct Q3K : Grid<3, Codes::kCounted, -4, 3, false, Scales<16, 6, -32>> {};
struct Q4K : Grid<4, Codes::kCounted, 0, 15, true, Scales<32, 6, 0>> {};
struct Q5K : Grid<5, Codes::kCounted, 0, 31, true, Scales<32, 6, 0>> {};
struct Q6K : Grid<6, Codes::kCounted, -32, 31, false, Scales<16, 8, -128>> {};

template <class S>
struct Iq4 : Grid<4, Codes::kTable, -127, 113, false, S> {
    static constexpr int8_t kTable[kTableLevels] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                        1,    13,   25,  38,  53,  69,  89,  113};
};
struct Iq4Nl : Iq4<Fp16Scales> {};
struct Iq4Xs : Iq4<Scales<32, 6, -32>> {};
struct Mxfp4 : Grid<4, Codes::kTable, -12, 12, false, ExponentScales> {
    static constexpr int8_t kTable[kTableLevels] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
};

// A grid without a quantizer, which only holds what a checkpoint has.
template <class G>
struct Imported : G {
    static constexpr bool kIsImported = true;
};

struct Q10 : Imported<Grid<1, Codes::kTable, -1, 1, false, SpanScales<128>>> {
    static constexpr int8_t kTable[kTableLevels] = {-1, 1};
};
struct Q20 : Imported<Grid<2, Codes::kCounted, -1, 2, false, SpanScales<64>>> {};
struct Tq20 : Imported<Grid<2, Codes::kCounted, -1, 2, false, SpanScales<256>>> {};
struct Nvfp4 : Imported<Grid<4, Codes::kTable, -12, 12, false, Scales<16, 8, 0, Header::kFp32>>> {
    static constexpr auto& kTable = Mxfp4::kTable;
};
// Its levels are those that the products round it to.
struct Fp8 : Imported<Grid<8, Codes::kFp8, -120, 120, false, SpanScales<128, Header::kFp32>>> {};

// Where a codebook's weight takes the bit that picks between a code's two levels.
enum class Signs {
    kNone,
    kEach,      // A line with a bit for each weight.
    kEven,      // The same with seven bits for eight weights, whose signs have even parity.
    kByEntry,   // One bit for all of an entry.
    kByTile,    // One bit for a row of the tile.
};

// A format in which each `Width` neighbours are one entry of a codebook. A row's tile has indices,
// signs, and its `rest`: an integer of the indices' bits past the eighth, then of the signs that
// have no line, then of a sub-scale s for each block. A block's scale is its span's times 2 s + 1,
// over `Divisor`.
//   header   16 scales
//   tile     the rest in fields of 4, 8 and 16 bits, as far as it needs them; the lines of the
//            indices' low bytes; the line of signs
template <int Format, int Width, int IndexBits, Signs Kind, int Highest, class S, int Divisor>
struct CodebookGrid : S {
    static constexpr Codes kCodes = Codes::kCodebook;
    static constexpr Signs kSigns = Kind;
    static constexpr int kFormat = Format, kWidth = Width, kEntries = 1 << IndexBits;
    static constexpr int kBits = Width == 8 ? 2 : 3, kLowest = -Highest, kHighest = Highest;
    static constexpr bool kHasMinimum = false, kIsImported = true;
    static constexpr float kUnit = 1.0f / Divisor;

    static constexpr int kIndices = kTile / Width, kHighBits = IndexBits - 8;
    static constexpr int kSignsBit = kIndices * kHighBits;  // This and the next in the rest.
    static constexpr int kSubsBit =
        kSignsBit + (Kind == Signs::kByEntry ? kIndices : Kind == Signs::kByTile);
    // Even signs leave four bits of their line for the top of the rest.
    static constexpr int kFieldBits =
        (kSubsBit + S::kTileBlocks * S::kSubBits + 3) / 4 * 4 - (Kind == Signs::kEven ? 4 : 0);

    static constexpr int kLineBytes = kPanel * kWord, kHeaderBytes = kPanel * S::kScaleBytes;
    static constexpr int kLinesAt = kPanel * kFieldBits / 8;  // This and the next in a tile.
    static constexpr int kSignsAt = kLinesAt + kPanel * kIndices;
    static constexpr int kTileBytes =
        kSignsAt + (Kind == Signs::kEach || Kind == Signs::kEven ? kLineBytes : 0);
    static constexpr int kSpanBytes = kHeaderBytes + S::kSpanTiles * kTileBytes;
};

// clang-format off
using Tq10   = CodebookGrid<TT_TQ1_0,   8, 13, Signs::kNone,    1,  Scales<32, 0, 0>, 1>;
using Iq1S   = CodebookGrid<TT_IQ1_S,   8, 11, Signs::kByTile,  9,  Scales<32, 3, 0>, 8>;
using Iq1M   = CodebookGrid<TT_IQ1_M,   8, 11, Signs::kByEntry, 9,  Scales<16, 3, 0>, 8>;
using Iq2Xxs = CodebookGrid<TT_IQ2_XXS, 8, 8,  Signs::kEven,    43, Scales<32, 4, 0>, 8>;
using Iq2Xs  = CodebookGrid<TT_IQ2_XS,  8, 9,  Signs::kEven,    43, Scales<16, 4, 0>, 8>;
using Iq2S   = CodebookGrid<TT_IQ2_S,   8, 10, Signs::kEach,    43, Scales<16, 4, 0>, 8>;
using Iq3Xxs = CodebookGrid<TT_IQ3_XXS, 4, 8,  Signs::kEven,    62, Scales<32, 4, 0>, 4>;
using Iq3S   = CodebookGrid<TT_IQ3_S,   4, 9,  Signs::kEach,    15, Scales<32, 4, 0>, 1>;
// clang-format on

// The codebooks are ggml's, and come at run time.
struct Codebook {
    static constexpr int kOffsetStep = 8;

    // The codes of an entry's columns, from its lowest bits up. Four take a nibble each, in the
    // order 0 2 1 3. Eight take two bits each, in the order 0 2 4 6 1 3 5 7.
    alignas(64) uint16_t entries[Tq10::kEntries];
    // The low bytes of the first 256, and their high bytes.
    uint8_t entry_bytes[2][256];
    // By a code with its sign bit on top: the level plus each multiple of kOffsetStep.
    uint8_t levels[128 / kOffsetStep + 1][kTableLevels];
    bool is_set;
};

constexpr int kCodebookFormats = TT_IQ3_S - TT_TQ1_0 + 1;
[[gnu::visibility("hidden")]] extern Codebook codebooks[kCodebookFormats];

// Functions in headers are static. Each instruction set compiles them with its own flags, and the
// linker must not hand one set's copy to another.

// Calls `visit` with the grid of a format that has a quantizer; does nothing for any other number.
template <class Visit>
static inline void with_quantized_grid(int64_t format, Visit visit) {
    switch (format) {
        case TT_INT8: return visit(Int8{});
        case TT_Q4: return visit(Q4{});
        case TT_Q4_MIN: return visit(Q4Min{});
        case TT_Q5: return visit(Q5{});
        case TT_Q5_MIN: return visit(Q5Min{});
        case TT_Q2_K: return visit(Q2K{});
        case TT_Q3_K: return visit(Q3K{});
        case TT_Q4_K: return visit(Q4K{});
        case TT_Q5_K: return visit(Q5K{});
        case TT_Q6_K: return visit(Q6K{});
        case TT_IQ4_NL: return visit(Iq4Nl{});
        case TT_IQ4_XS: return visit(Iq4Xs{});
        case TT_MXFP4: return visit(Mxfp4{});
    }
}

// The same for every packed format.
template <class Visit>
static inline void with_grid(int64_t format, Visit visit) {
    switch (format) {
        case TT_Q1_0: return visit(Q10{});
        case TT_Q2_0: return visit(Q20{});
        case TT_TQ2_0: return visit(Tq20{});
        case TT_NVFP4: return visit(Nvfp4{});
        case TT_FP8: return visit(Fp8{});
        case TT_TQ1_0: return visit(Tq10{});
        case TT_IQ1_S: return visit(Iq1S{});
        case TT_IQ1_M: return visit(Iq1M{});
        case TT_IQ2_XXS: return visit(Iq2Xxs{});
        case TT_IQ2_XS: return visit(Iq2Xs{});
        case TT_IQ2_S: return visit(Iq2S{});
        case TT_IQ3_XXS: return visit(Iq3Xxs{});
        case TT_IQ3_S: return visit(Iq3S{});
        default: return with_quantized_grid(format, visit);
    }
}

static inline bool has_quantizer(int64_t format) { return TT_INT8 <= format && format <= TT_MXFP4; }
static inline bool has_codebook(int64_t format) { return TT_TQ1_0 <= format && format <= TT_IQ3_S; }
static inline Codebook& codebook_of(int64_t format) { return codebooks[format - TT_TQ1_0]; }

// A stack whose matrices each have `panels` panels in one format, then as many in another. It is
// only multiplied, and only in whole matrices. Any other format has no such panels.
struct Halves {
    int64_t formats[2], panels;

    [[gnu::always_inline]] explicit Halves(int64_t number)
        : formats{number & 0xFF, number >> 8 & 0xFF}, panels(number >> 16) {}
};

static inline bool has_grid(int64_t format) { return TT_INT8 <= format && format <= TT_IQ3_S; }

static inline bool is_packed(int64_t format) {
    const Halves halves(format);
    if (halves.panels <= 0) return has_grid(format);
    return has_grid(halves.formats[0]) && has_grid(halves.formats[1]);
}

static inline bool is_plain(int64_t format) { return format == TT_FP16 || format == TT_BF16; }
static inline int64_t element_bytes(int64_t dtype) { return dtype == TT_FP32 ? 4 : 2; }
static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t divide_up(int64_t a, int64_t b) { return a / b + (a % b != 0); }

template <class G>
static inline int64_t bytes_of_tiles(int64_t tiles) {
    return divide_up(tiles, G::kSpanTiles) * G::kHeaderBytes + tiles * G::kTileBytes;
}

// Of a packed format, for `cols` up to 2^56. Of `Halves` it is the mean.
static inline int64_t panel_bytes(int64_t format, int64_t cols) {
    if (const Halves halves(format); halves.panels > 0) {
        return (panel_bytes(halves.formats[0], cols) + panel_bytes(halves.formats[1], cols)) / 2;
    }
    int64_t nbytes = -1;
    const int64_t tiles = divide_up(cols, kTile);
    with_grid(format, [&](auto grid) { nbytes = bytes_of_tiles<decltype(grid)>(tiles); });
    return nbytes;
}

static inline uint8_t* element(const tt_floats& floats, int64_t row, int64_t col) {
    return floats.data +
           (row * floats.row_stride + col * floats.col_stride) * element_bytes(floats.dtype);
}

template <class T>
static inline T load(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
static inline void store(void* to, T value) {
    std::memcpy(to, &value, sizeof value);
}

}  // namespace tt
