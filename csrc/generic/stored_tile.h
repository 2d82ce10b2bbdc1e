// Reads the tiles of a grid whose codes are in planes. A lane is a row, and `v` counts a
// panel's vectors of rows.
#pragma once

namespace tt {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;

using Bytes = Vector<uint8_t, sizeof(Ints)>;

// Shifted so that bit `from` lands on bit `to`.
TT_INLINE Unsigneds moved(Unsigneds x, int from, int to) {
    return from >= to ? x >> (from - to) : x << (to - from);
}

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

// One of a header's 16 numbers for each row.
template <class G>
TT_INLINE Floats load_header(const uint8_t* from, int v) {
    from += v * kLanes * G::kScaleBytes;
    if constexpr (G::kHeader == Header::kExponent) {
        Ints exponents = load_int8(from) & 0xFF;
        Ints normal = (exponents - 1) * (1 << 23), subnormal = (exponents + 1) << 21;
        return bits<Floats>(normal > subnormal ? normal : subnormal);
    } else {
        return G::kHeader == Header::kFp32 ? load<Floats>(from) : load_fp16(from);
    }
}

// The magnitude of the E4M3 float in each lane's low byte. The code of NaN gives 480.
TT_INLINE Floats e4m3_magnitude(Ints codes) {
    Ints size = codes & 0x7F;
    return size < 8 ? to_floats(size) * 0x1p-9f : bits<Floats>((size << 20) + (120 << 23));
}

// Whether a sub-scale is a count in a field.
template <class G>
constexpr bool kHasFields = G::kSubBits && G::kHeader == Header::kFp16 && G::kCodes != Codes::kCodebook;

// The scales or the minimums of a span, ready to meet any fields.
template <class G>
struct Factors {
    Floats steps[kPanelVectors], lowest[kPanelVectors];

    TT_INLINE void read(const uint8_t* from) {
        TT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            steps[v] = load_header<G>(from, v);
            if constexpr (kHasFields<G>) {
                lowest[v] = steps[v] * float(G::kSubLowest);
                steps[v] *= load<Floats>(kFieldLanes<G::kSubBits>.units + v * kLanes);
            }
        }
    }

    // The 16 bytes from `field` on lie within its tile.
    TT_INLINE Floats times([[maybe_unused]] const uint8_t* field, int v) const {
        if constexpr (kHasFields<G>) {  // Nothing here rounds.
            constexpr const auto& lanes = kFieldLanes<G::kSubBits>;
            Ints pairs = look_up(field, load<Ints>(lanes.bytes + v * kLanes));
            Floats counts = to_floats(pairs & load<Ints>(lanes.masks + v * kLanes));
            return G::kSubLowest ? multiply_add(counts, steps[v], lowest[v]) : counts * steps[v];
        } else if constexpr (G::kSubBits > 0) {  // ggml takes NaN for zero.
            Ints codes = load_int8(field + v * kLanes);
            return codes == 0x7F ? Floats{} : e4m3_magnitude(codes) * steps[v];
        } else {
            return steps[v];
        }
    }
};

// What the tiles of a span share.
template <class G>
struct SpanFactors {
    Factors<G> scales, minimums;

    TT_INLINE void read(const uint8_t* header) {
        scales.read(header);
        if constexpr (G::kHasMinimum) minimums.read(header + G::kMinimumsAt);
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
        return span.scales.times(bytes + block * G::kFieldBytes, v);
    }

    TT_INLINE Floats minimum(int v, int block) const {
        if constexpr (!G::kHasMinimum) return Floats{};
        return span.minimums.times(bytes + G::kSubMinimumsAt + block * G::kFieldBytes, v);
    }

private:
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
        constexpr uint32_t mask = (((1u << P::kBits) - 1) << To) * Places;
        return Ints(moved(line, P::shift_of(word), To) & mask);
    }
};

}  // namespace
}  // namespace tt
