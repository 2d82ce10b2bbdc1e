// The stored formats. docs/kernels.md gives them to the byte; they never change.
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
};

// How a block's scale and minimum are stored. With `Bits`, they are integers of so many bits, from
// `Lowest` up, times the fp16 numbers of their super-block.
template <int Block, int Bits, int Lowest, bool Exponents = false>
struct Scales {
    static constexpr int kBlock = Block;  // Columns that share a scale.
    static constexpr int kSubBits = Bits, kSubLowest = Lowest;
    static constexpr int kSubHighest = Lowest + (1 << Bits) - 1;
    static constexpr bool kExponentScales = Exponents;
};
using Fp16Scales = Scales<kTile, 0, 0>;
using ExponentScales = Scales<kTile, 0, 0, true>;  // The byte e of 2^(e - 128).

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
    static constexpr bool kHasMinimum = HasMinimum;
    // The level to which ggml sends a block's extreme value.
    static constexpr int kSteps = -Lowest > Highest ? Lowest : Highest;

    using LowPlane = Plane<Bits == 8 ? 8 : Bits >= 4 ? 4 : 2>;
    using HighPlane = Plane<Bits - LowPlane::kBits>;

    static constexpr int kLineBytes = kPanel * kWord;
    static constexpr int kSpanTiles = S::kSubBits ? kSuperBlock / kTile : 1;
    static constexpr int kTileBlocks = kTile / S::kBlock;
    static constexpr int kMinimumsAt = kPanel * (S::kExponentScales ? 1 : 2);  // In a header.
    static constexpr int kHeaderBytes = kMinimumsAt * (1 + HasMinimum);
    static constexpr int kFieldBytes = kPanel * S::kSubBits / 8;
    static constexpr int kSubMinimumsAt = kTileBlocks * kFieldBytes;  // This and the next in a tile.
    static constexpr int kLinesAt = kSubMinimumsAt * (1 + HasMinimum);
    static constexpr int kHighLinesAt = kLinesAt + LowPlane::kLines * kLineBytes;
    static constexpr int kTileBytes = kLinesAt + Bits * kLineBytes;
    static constexpr int kSpanBytes = kHeaderBytes + kSpanTiles * kTileBytes;

    static constexpr int64_t panel_bytes(int64_t tiles) {
        return (tiles + kSpanTiles - 1) / kSpanTiles * kHeaderBytes + tiles * kTileBytes;
    }

    static_assert(Bits >= 2 && Bits != 7 && Bits <= 8, "there are no planes for such codes");
    static_assert(Stored != Codes::kSignedBytes || Bits == 8);
    static_assert(Stored == Codes::kTable ? Bits == 4 : Highest - Lowest < 1 << Bits,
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
    static constexpr int8_t kTable[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                        1,    13,   25,  38,  53,  69,  89,  113};
};
struct Iq4Nl : Iq4<Fp16Scales> {};
struct Iq4Xs : Iq4<Scales<32, 6, -32>> {};
struct Mxfp4 : Grid<4, Codes::kTable, -12, 12, false, ExponentScales> {
    static constexpr int8_t kTable[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
};

// Functions in headers are static. Each instruction set compiles them with its own flags, and the
// linker must not hand one set's copy to another.

// Calls `visit` with the grid of a packed format; does nothing for any other number.
template <class Visit>
static inline void with_grid(int64_t format, Visit visit) {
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

static inline bool is_packed(int64_t format) {
    bool found = false;
    with_grid(format, [&](auto) { found = true; });
    return found;
}

static inline bool is_plain(int64_t format) { return format == TT_FP16 || format == TT_BF16; }
static inline int64_t element_bytes(int64_t dtype) { return dtype == TT_FP32 ? 4 : 2; }
static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t divide_up(int64_t a, int64_t b) { return a / b + (a % b != 0); }

// Of a packed format, for `cols` up to 2^56.
static inline int64_t panel_bytes(int64_t format, int64_t cols) {
    int64_t nbytes = -1;
    with_grid(format, [&](auto grid) { nbytes = grid.panel_bytes(divide_up(cols, kTile)); });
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
