// Reads the tiles of a `CodebookGrid`. Entries are looked up for all rows at once and put together
// as nibbles, each a code and its sign bit, which a table of 16 levels then turns into bytes.
#pragma once

namespace tt {
namespace {

// The byte of `table` for each byte of `at`. Each bit past the fourth picks among two look-ups.
template <int Bits>
TT_INLINE Unsigneds look_up_bytes(const uint8_t* table, Unsigneds at) {
    if constexpr (Bits == 4) {
        return Unsigneds(look_up(table, Ints(at & 0x0F0F0F0F)));
    } else {
        using Bytes = Vector<int8_t, 4 * kLanes>;
        auto lower = Bytes(look_up_bytes<Bits - 1>(table, at));
        auto upper = Bytes(look_up_bytes<Bits - 1>(table + (1 << (Bits - 1)), at));
        return Unsigneds(Bytes(at << (8 - Bits)) < 0 ? upper : lower);
    }
}

template <class G>
class CodebookTile {
public:
    TT_INLINE CodebookTile(const uint8_t* bytes, const SpanFactors<G>& span) : span(span) {
        TT_UNROLL for (int v = 0; v < kPanelVectors; ++v) decode(bytes, v);
    }

    template <int Offset>
    TT_INLINE Ints levels_plus(int v, int word) const {
        static_assert(Offset % Codebook::kOffsetStep == 0);
        Ints codes = Ints(nibbles[v][word / 2] >> word % 2 * 4 & 0x0F0F0F0F);
        return look_up(codebook_of(G::kFormat).levels[Offset / Codebook::kOffsetStep], codes);
    }

    TT_INLINE Floats scale(int v, int block) const {
        if constexpr (G::kSubBits == 0) return span.scales.steps[v];
        Ints sub = Ints(rest[v] >> (G::kSubsBit + block * G::kSubBits) & G::kSubHighest);
        Floats unit = span.scales.steps[v] * G::kUnit;
        return multiply_add(to_floats(sub), unit + unit, unit);  // Nothing here rounds.
    }

    TT_INLINE Floats minimum(int, int) const { return Floats{}; }

private:
    const SpanFactors<G>& span;
    // For each eight columns: the first word in the low nibbles, and the second in the high ones.
    Unsigneds nibbles[kPanelVectors][4];
    Unsigneds rest[kPanelVectors];

    TT_INLINE void decode(const uint8_t* bytes, int v) {
        auto line = [&](int at) TT_INLINE_LAMBDA {
            return load<Unsigneds>(bytes + at + v * sizeof(Ints));
        };
        rest[v] = read_fields(bytes, v);
        Unsigneds signs = {};
        if constexpr (G::kSigns == Signs::kEach) signs = line(G::kSignsAt);
        if constexpr (G::kSigns == Signs::kEven) {
            // Each stored nibble is the parity of the signs up to its own, so the last needs none.
            Unsigneds parities = line(G::kSignsAt);
            rest[v] |= parities >> 28 << G::kFieldBits;
            signs = (parities & 0x0FFFFFFF) ^ parities << 4;
        }
        if constexpr (G::kSigns == Signs::kByEntry) signs = (rest[v] >> G::kSignsBit & 15) * 0x11111111;
        if constexpr (G::kSigns == Signs::kByTile) signs = -(rest[v] >> G::kSignsBit & 1);

        TT_UNROLL for (int first = 0; first < G::kIndices / 2; first += 2) {
            Unsigneds pairs[2];
            entries(line(G::kLinesAt + first / 2 * G::kLineBytes), rest[v], first, pairs);
            TT_UNROLL for (int pair = first; pair < first + 2; ++pair) {
                Unsigneds codes = by_word(pairs[pair - first]);
                if constexpr (G::kWidth == 4) {
                    nibbles[v][pair] = codes;
                } else {
                    nibbles[v][2 * pair] = codes & 0x33333333;
                    nibbles[v][2 * pair + 1] = codes >> 2 & 0x33333333;
                }
            }
        }
        TT_UNROLL for (int i = 0; i < 4; ++i) {
            nibbles[v][i] |= moved(signs, i, G::kBits) & 0x11111111u << G::kBits;
        }
    }

    static TT_INLINE Unsigneds read_fields([[maybe_unused]] const uint8_t* at, [[maybe_unused]] int v) {
        Unsigneds found = {};
        if constexpr (G::kFieldBits & 4) {
            Ints both = look_up(at, load<Ints>(kFieldLanes<4>.bytes + v * kLanes));
            both &= load<Ints>(kFieldLanes<4>.masks + v * kLanes);
            found = Unsigneds((both | both >> 4) & 15) << (G::kFieldBits - 4);
            at += kPanel / 2;
        }
        if constexpr (G::kFieldBits & 8) {
            found |= Unsigneds(load_int8(at + v * kLanes) & 0xFF) << (G::kFieldBits & 16);
            at += kPanel;
        }
        if constexpr (G::kFieldBits & 16) found |= load_uint16(at + v * kLanes * 2);
        return found;
    }

    // A line's two pairs of neighbouring entries, which are the tile's from `first` on.
    static TT_INLINE void entries(Unsigneds line, [[maybe_unused]] Unsigneds rest,
                                  [[maybe_unused]] int first, Unsigneds (&pairs)[2]) {
        const Codebook& book = codebook_of(G::kFormat);
        if constexpr (kLooksUpBytes && G::kHighBits == 0) {
            Unsigneds low = look_up_bytes<8>(book.entry_bytes[0], line);
            Unsigneds high = look_up_bytes<8>(book.entry_bytes[1], line);
            pairs[0] = (low & 0x00FF00FF) | (high << 8 & 0xFF00FF00);
            pairs[1] = (low >> 8 & 0x00FF00FF) | (high & 0xFF00FF00);
        } else {
            TT_UNROLL for (int i = 0; i < 2; ++i) {
                Unsigneds indices = line >> i * 8 & 0x00FF00FF;
                if constexpr (G::kHighBits > 0) {
                    constexpr uint32_t high = ((1 << G::kHighBits) - 1) << 8;
                    indices |= moved(rest, 2 * (first + i) * G::kHighBits, 8) & high;
                    indices |= moved(rest, (2 * (first + i) + 1) * G::kHighBits, 24) & high << 16;
                }
                pairs[i] = Unsigneds(look_up_shorts<G::kEntries>(book.entries, Ints(indices)));
            }
        }
    }

    // The codes of a pair, with the columns of each word in the four bytes.
    static TT_INLINE Unsigneds by_word(Unsigneds both) {
        // Every other code of the first entry changes places with one of the second.
        constexpr int distance = G::kWidth == 4 ? 12 : 14;
        Unsigneds changed = (both ^ both >> distance) & (G::kWidth == 4 ? 0xF0F0 : 0xCCCC);
        return both ^ changed ^ changed << distance;
    }
};

}  // namespace
}  // namespace tt
