// The stored formats. docs/kernels.md gives them to the byte; they never change.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "torch_tiers.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the stored formats are little-endian");
static_assert(sizeof(void*) == 8, "every field of a call is 64 bits wide");

namespace tt {

constexpr int kPanel = 16;  // Rows that are stored interleaved.
constexpr int kWord = 4;    // Neighbouring bytes that belong to one row.

// How a block's levels are stored. Each kernel has a branch for every way that it knows, and
// asserts `kUnhandled` after them.
enum class Codes {
    kSignedBytes,  // The level itself.
    kNibbles,      // The level less the lowest. The block's first half is in the low nibbles.
};

template <class G>
constexpr bool kUnhandled = false;

// The quantizer tries level = round(x / extent * steps - shift).
struct Trial {
    float steps, shift;
};

// A tile is one block of each row of a panel: fp16 scales, fp16 minimums if any, then lines of
// one word a row.
template <int Bits, int Block, Codes Stored, int Lowest, int Highest, bool HasMinimum>
struct Grid {
    static constexpr int kBits = Bits, kLowest = Lowest, kHighest = Highest;
    static constexpr int kBlock = Block;  // Columns that share a scale.
    static constexpr Codes kCodes = Stored;
    // What a stored code exceeds its level by.
    static constexpr int kCodeOffset = Stored == Codes::kSignedBytes ? 0 : -Lowest;
    static constexpr bool kHasMinimum = HasMinimum;
    // The level to which ggml sends a block's extreme value.
    static constexpr int kSteps = -Lowest > Highest ? Lowest : Highest;
    static constexpr int kMinimumsAt = kPanel * 2;
    static constexpr int kLinesAt = kPanel * 2 * (1 + HasMinimum);
    static constexpr int kLineBytes = kPanel * kWord;
    static constexpr int kWords = Block / kWord;  // Of one row, with a byte for each code.
    static constexpr int kLines = kWords * Bits / 8;
    static constexpr int kTileBytes = kLinesAt + kLines * kLineBytes;

    static_assert((Stored == Codes::kSignedBytes && Bits == 8) ||
                      (Stored == Codes::kNibbles && Bits == 4),
                  "these codes do not have this many bits");
    static_assert(Highest - Lowest < 1 << Bits, "the levels do not fit in the codes");
    static_assert(kLines * kWord * 8 == Block * Bits, "a block does not fill whole lines");
};

struct Int8 : Grid<8, 32, Codes::kSignedBytes, -127, 127, false> {
    static constexpr Trial kTrials[] = {{127, 0}, {126, 0}, {125, 0}, {124, 0}, {123, 0}, {122, 0}};
};
struct Q4 : Grid<4, 32, Codes::kNibbles, -8, 7, false> {
    static constexpr Trial kTrials[] = {{-7, 0},    {-7.4f, 0}, {-7.8f, 0},
                                        {-8.2f, 0}, {-8.6f, 0}, {-9, 0}};
};
struct Q4Min : Grid<4, 32, Codes::kNibbles, 0, 15, true> {
    static constexpr Trial kTrials[] = {{15, 0},    {14.5f, -0.5f}, {14.5f, 0},
                                        {15.5f, 0}, {15.5f, 0.5f},  {16, 0.5f}};
};

static_assert(Int8::kTileBytes * 8 == 8.5 * kPanel * Int8::kBlock);
static_assert(Q4::kTileBytes * 8 == 4.5 * kPanel * Q4::kBlock);
static_assert(Q4Min::kTileBytes * 8 == 5 * kPanel * Q4Min::kBlock);

// Functions in headers are static. Each instruction set compiles them with its own flags, and the
// linker must not hand one set's copy to another.

// Calls `visit` with the grid of a packed format; does nothing for any other number.
template <class Visit>
static inline void with_grid(int64_t format, Visit visit) {
    switch (format) {
        case TT_INT8: return visit(Int8{});
        case TT_Q4: return visit(Q4{});
        case TT_Q4_MIN: return visit(Q4Min{});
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
