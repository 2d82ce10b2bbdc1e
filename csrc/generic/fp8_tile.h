// Reads a tile of E4M3 floats for a product of bytes. Each row is scaled by the power of two that
// takes its largest magnitude to between 64 and 120. Its top four octaves are then whole numbers,
// and smaller values are rounded.
#pragma once

namespace tt {
namespace {

template <class G>
class Fp8Tile {
public:
    TT_INLINE Fp8Tile(const uint8_t* bytes, const SpanFactors<G>& span) : bytes(bytes), span(span) {
        TT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            Bytes peak = {};
            TT_UNROLL for (int word = 0; word < kTileWords; ++word) {
                peak = larger(peak, line(v, word) & 0x7F);
            }
            peak = larger(peak, Bytes(Unsigneds(peak) >> 16 | Unsigneds(peak) << 16));
            peak = larger(peak, Bytes(Unsigneds(peak) >> 8 | Unsigneds(peak) << 24));
            tops[v] = exponents(peak);
        }
    }

    template <int Offset>
    TT_INLINE Ints levels_plus(int v, int word) const {
        using Shorts = Vector<uint16_t, sizeof(Ints) / 2>;
        static constexpr uint8_t kHalvings[kTableLevels] = {128, 64, 32, 16, 8, 4, 2, 1};
        const Bytes codes = line(v, word), size = codes & 0x7F, normal = (codes & 7) | 8;
        Shorts digits = Shorts(size < normal ? size : normal);
        Shorts factors = Shorts(look_up(kHalvings, Ints(tops[v] - exponents(codes))));
        Shorts even = ((digits & 0xFF) * (factors & 0xFF) + 8) >> 4;
        Shorts odd = ((digits >> 8) * (factors >> 8) + 8) << 4 & 0xFF00;
        const Bytes levels = Bytes(even | odd), offset = Bytes{} + uint8_t(Offset);
        return Ints(codes == size ? offset + levels : offset - levels);
    }

    TT_INLINE Floats scale(int v, int) const {
        return span.scales.steps[v] * bits<Floats>(((Ints(tops[v]) & 15) + 127 - 13) << 23);
    }

    TT_INLINE Floats minimum(int, int) const { return Floats{}; }

private:
    const uint8_t* bytes;
    const SpanFactors<G>& span;
    Bytes tops[kPanelVectors];  // Each row's greatest exponent, in all four bytes.

    TT_INLINE Bytes line(int v, int word) const {
        return load<Bytes>(bytes + word * G::kLineBytes + v * sizeof(Bytes));
    }
    static TT_INLINE Bytes larger(Bytes a, Bytes b) { return a > b ? a : b; }
    // Subnormals count in steps of the least exponent.
    static TT_INLINE Bytes exponents(Bytes codes) {
        return larger(Bytes(Unsigneds(codes) >> 3 & 0x0F0F0F0F), Bytes{} + 1);
    }
};

}  // namespace
}  // namespace tt
