// Reads the tiles of any grid. A lane is a row, and `v` counts a panel's vectors of rows.
#pragma once

namespace tt {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;

using Bytes = Vector<uint8_t, sizeof(Ints)>;

// Where each row's number lies in a field of sub-scales.
template <int Bits>
struct FieldLanes {
    int32_t bytes[kPanel] = {}, masks[kPanel] = {};
    float units[kPanel] = {};  // Undo the shift, which is then never made.

    constexpr FieldLanes() {
        for (int r = 0; r < kPanel; ++r) {
            bytes[r] = r * Bits / 8 | (r * Bits + Bits - 1) / 8 << 8;
            masks[r] = ((1 << Bits) - 1) << r * Bits % 8;
            units[r] = 1.0f / float(1 << r * Bits % 8);
        }
    }
};

template <int Bits>
constexpr FieldLanes<Bits> kFieldLanes;

template <class G, int Offset>
struct MovedTable {
    uint8_t levels[16] = {};

    constexpr MovedTable() {
        for (int i = 0; i < 16; ++i) levels[i] = uint8_t(G::kTable[i] + Offset);
    }
};

template <class G, int Offset>
constexpr MovedTable<G, Offset> kMovedTable;

// The scales or the minimums of a super-block, ready to meet its fields.
template <class G>
struct Factors {
    Floats steps[kPanelVectors], lowest[kPanelVectors];

    TT_INLINE void read(const uint8_t* from) {
        TT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            Floats shared = load_fp16(from + v * kLanes * 2);
            steps[v] = shared * load<Floats>(kFieldLanes<G::kSubBits>.units + v * kLanes);
            lowest[v] = shared * float(G::kSubLowest);
        }
    }

    // Nothing here rounds. The 16 bytes from `field` on lie within its tile.
    TT_INLINE Floats times(const uint8_t* field, int v) const {
        constexpr const auto& lanes = kFieldLanes<G::kSubBits>;
        Ints pairs = look_up(field, load<Ints>(lanes.bytes + v * kLanes));
        Floats counts = to_floats(pairs & load<Ints>(lanes.masks + v * kLanes));
        return G::kSubLowest ? multiply_add(counts, steps[v], lowest[v]) : counts * steps[v];
    }
};

// What the tiles of a span share.
template <class G>
struct SpanFactors {
    Factors<G> scales, minimums;

    TT_INLINE void read([[maybe_unused]] const uint8_t* header) {
        if constexpr (G::kSubBits > 0) {
            scales.read(header);
            if constexpr (G::kHasMinimum) minimums.read(header + G::kMinimumsAt);
        }
    }
};

template <class G>
struct StoredTile {
    const uint8_t* bytes;
    const SpanFactors<G>& span;

    // A word of levels, each plus `Offset` and modulo 256.
    template <int Offset>
    TT_INLINE Ints levels_plus(int v, int word) const {
        Ints codes;
        if constexpr (G::kBits == 3) {
            // The planes are joined for two words at once, in the two nibbles of each byte.
            Unsigneds nibbles = Unsigneds(joined<0x11111111>(v, word % 4));
            codes = Ints(nibbles >> word / 4 * 4 & 0x0F0F0F0F);
        } else {
            codes = joined<0x01010101>(v, word);
        }
        if constexpr (G::kCodes == Codes::kTable) {
            return look_up(kMovedTable<G, Offset>.levels, codes);
        } else {
            return Ints(Bytes(codes) + uint8_t(Offset - G::kCodeOffset));
        }
    }

    TT_INLINE Floats scale(int v, int block) const {
        if constexpr (G::kSubBits > 0) {
            return span.scales.times(bytes + block * G::kFieldBytes, v);
        } else if constexpr (G::kExponentScales) {
            Ints exponents = load_int8(header() + v * kLanes) & 0xFF;
            Ints normal = (exponents - 1) * (1 << 23), subnormal = (exponents + 1) << 21;
            return bits<Floats>(normal > subnormal ? normal : subnormal);
        } else {
            return load_fp16(header() + v * kLanes * 2);
        }
    }

    TT_INLINE Floats minimum(int v, int block) const {
        if constexpr (!G::kHasMinimum) {
            return Floats{};
        } else if constexpr (G::kSubBits > 0) {
            return span.minimums.times(bytes + G::kSubMinimumsAt + block * G::kFieldBytes, v);
        } else {
            return load_fp16(header() + G::kMinimumsAt + v * kLanes * 2);
        }
    }

private:
    TT_INLINE const uint8_t* header() const { return bytes - G::kHeaderBytes; }

    // A code at each bit that is set in `Places`.
    template <uint32_t Places>
    TT_INLINE Ints joined(int v, int word) const {
        using Low = typename G::LowPlane;
        Ints codes = plane<Low, 0, Places>(G::kLinesAt, v, word);
        if constexpr (G::HighPlane::kBits > 0) {
            codes |= plane<typename G::HighPlane, Low::kBits, Places>(G::kHighLinesAt, v, word);
        }
        return codes;
    }

    // The plane's bits of each code, moved to bit `To`.
    template <class P, int To, uint32_t Places>
    TT_INLINE Ints plane(int at, int v, int word) const {
        at += P::line_of(word) * G::kLineBytes;
        auto line = load<Unsigneds>(bytes + at + v * sizeof(Ints));
        int shift = P::shift_of(word) - To;
        constexpr uint32_t mask = (((1u << P::kBits) - 1) << To) * Places;
        return Ints((shift >= 0 ? line >> shift : line << -shift) & mask);
    }
};

// Visits `count` tiles of a panel, from the header at `at` on.
template <class G, class Visit>
TT_INLINE void each_tile(const uint8_t* at, int64_t count, Visit visit) {
    for (; count > 0; count -= G::kSpanTiles) {
        SpanFactors<G> span;
        span.read(at);
        at += G::kHeaderBytes;
        const uint8_t* end = at + least(count, G::kSpanTiles) * G::kTileBytes;
        _Pragma("GCC unroll 1") do {
            visit(StoredTile<G>{at, span});
            at += G::kTileBytes;
        } while (G::kSpanTiles > 1 && at != end);
    }
}

}  // namespace
}  // namespace tt
