// The quantizer: from each block's best line to numbers that the grid can store, and to its bytes.
// torch_tiers/kernels/search.py is its twin.
#pragma once

#include "block_search.h"

namespace tt {
namespace {

constexpr float kHalfOfLeastScale = 0x1p-25f, kLeastPower = 0x1p-126f;

TT_INLINE Floats as_stored(Floats x) {
    uint8_t stored[sizeof x];
    store_floats(stored, TT_FP16, saturate(x, TT_FP16));
    return load_floats(stored, TT_FP16);
}

// Among fp16's subnormals, rounding a scale down clips the block or flushes it to zero.
TT_INLINE Floats nudged(Floats x) {
    Floats nudge = splat(kHalfOfLeastScale);
    return x + (x > 0 ? nudge : x < 0 ? -nudge : Floats{});
}

// The columns of kLanes rows that share a header.
template <class G>
class Span {
public:
    Floats error = {}, norm = {};

    Span(const tt_quantize_call& call, int lane, int tiles)
        : call(call), lane(lane), tiles(tiles) {}

    // False if the format cannot hold the values.
    bool read(int64_t row, int64_t col) {
        for (int b = 0; b < count(); ++b) {
            blocks[b].start(call, row, col + b * G::kBlock);
            if (!blocks[b].fits_the_format()) return false;
            norm += blocks[b].norm;
        }
        return true;
    }

    void encode(uint8_t* to) {
        if constexpr (G::kSubBits > 0) {
            choose_multiples();
        } else {
            lines[0] = G::kHeader == Header::kExponent ? best_power(blocks[0]) : best_fp16(blocks[0]);
            scale = lines[0].scale, minimum = lines[0].minimum;
        }
        for (int b = 0; b < count(); ++b) round(b);
        write(to);
    }

private:
    static constexpr int kBlocks = G::kSpanTiles * G::kTileBlocks;
    using Low = typename G::LowPlane;
    using High = typename G::HighPlane;

    const tt_quantize_call& call;
    const int lane, tiles;
    Block<G> blocks[kBlocks];
    Line lines[kBlocks];  // As decoding will see them.
    Floats scale, minimum, sub_scales[kBlocks], sub_minimums[kBlocks];
    Unsigneds words[G::kSpanTiles][G::kBits] = {};

    int count() const { return kBlocks > 1 ? tiles * G::kTileBlocks : 1; }  // Of blocks.

    Line best_fp16(const Block<G>& block) const {
        auto measure = [&](Floats scale, Floats minimum) {
            return block.measure(as_stored(scale), as_stored(minimum));
        };
        Line best = measure(block.ggml_scale, block.origin), fit = block.least_squares(call);
        best.consider(measure(nudged(block.ggml_scale), block.origin));
        best.consider(measure(fit.scale, fit.minimum));
        return best;
    }

    // The powers of two on both sides of the scale that just reaches the block's extreme.
    Line best_power(const Block<G>& block) const {
        Floats below = bits<Floats>(bits<Ints>(block.ggml_scale) & 0x7F800000);
        below = greater(below, splat(kLeastPower));
        Line best = block.measure(below, Floats{});
        best.consider(block.measure(below * 2.0f, Floats{}));
        return best;
    }

    // The largest of the blocks' numbers sets the shared one. Each block then tries the multiples
    // of that around its own best line.
    void choose_multiples() {
        Floats peak = {}, lowest = {};
        for (int b = 0; b < count(); ++b) {
            lines[b] = blocks[b].least_squares(call);
            peak = magnitude(lines[b].scale) > magnitude(peak) ? lines[b].scale : peak;
            lowest = lines[b].minimum < lowest ? lines[b].minimum : lowest;
        }
        constexpr float reach = G::kSubLowest ? G::kSubLowest : G::kSubHighest;
        scale = as_stored(nudged(peak / reach)), minimum = as_stored(nudged(lowest / reach));
        const int far = int(call.reach), wide = G::kHasMinimum ? far : 0;
        for (int b = 0; b < count(); ++b) {
            Floats own_scale = lines[b].scale * reciprocal(scale);
            Floats own_minimum = lines[b].minimum * reciprocal(minimum);
            lines[b].error = splat(__builtin_inff());
            sub_scales[b] = sub_minimums[b] = lines[b].scale = lines[b].minimum = Floats{};
            for (int i = -far; i <= far; ++i) {
                for (int j = -wide; j <= wide; ++j) {
                    Floats s = multiple(own_scale + float(i)), m = multiple(own_minimum + float(j));
                    Ints better = lines[b].consider(blocks[b].measure(scale * s, minimum * m));
                    sub_scales[b] = better ? s : sub_scales[b];
                    sub_minimums[b] = better ? m : sub_minimums[b];
                }
            }
        }
    }

    static TT_INLINE Floats multiple(Floats x) {
        return nearest(clamp(x, G::kSubLowest, G::kSubHighest));
    }

    // Puts a block's codes into `words`, and adds to the plain error.
    void round(int b) {
        const Block<G>& block = blocks[b];
        Floats inverse = reciprocal(lines[b].scale);
        Unsigneds* tile = words[b / G::kTileBlocks];
        TT_ROLLED for (int c = 0; c < G::kBlock; ++c) {
            Unsigneds code = Unsigneds(splat(int32_t(G::kCodeOffset)));
            if (c < block.cols) {
                Floats level = block.level(block.above(block.x[c], lines[b].minimum) * inverse);
                Floats miss = block.value_of(level, lines[b]) - block.x[c];
                error += miss * miss;
                code = Unsigneds(block.code(level));
            }
            int col = b % G::kTileBlocks * G::kBlock + c, word = col / kWord, at = col % kWord * 8;
            tile[Low::line_of(word)] |= (code & ((1 << Low::kBits) - 1))
                                        << (at + Low::shift_of(word));
            if constexpr (High::kBits > 0) {
                tile[Low::kLines + High::line_of(word)] |= code >> Low::kBits
                                                                       << (at + High::shift_of(word));
            }
        }
    }

    void write(uint8_t* to) const {
        if constexpr (G::kHeader == Header::kExponent) {
            Ints exponent = (bits<Ints>(scale) >> 23) + 1;
            for (int i = 0; i < kLanes; ++i) to[lane + i] = uint8_t(exponent[i]);
        } else {
            store_fp16(to + lane * 2, scale);
            if (G::kHasMinimum) store_fp16(to + G::kMinimumsAt + lane * 2, minimum);
        }
        for (int t = 0; t < count() / G::kTileBlocks; ++t) {
            int tile = G::kHeaderBytes + t * G::kTileBytes;
            for (int b = 0; G::kSubBits && b < G::kTileBlocks; ++b) {
                int at = tile + b * G::kFieldBytes, block = t * G::kTileBlocks + b;
                write_field(to, at, sub_scales[block]);
                if (G::kHasMinimum) write_field(to, at + G::kSubMinimumsAt, sub_minimums[block]);
            }
            for (int i = 0; i < G::kBits; ++i) {
                store(to + tile + G::kLinesAt + i * G::kLineBytes + lane * kWord, words[t][i]);
            }
        }
    }

    // Four rows fill whole bytes of a field.
    void write_field(uint8_t* to, int at, Floats multiples) const {
        Unsigneds counts = Unsigneds(nearest_ints(multiples) - G::kSubLowest);
        for (int first = 0; first < kLanes; first += 4) {
            int start = at + (lane + first) * G::kSubBits / 8;
            uint32_t four = 0;
            for (int i = 0; i < 4; ++i) four |= counts[first + i] << i * G::kSubBits;
            std::memcpy(to + start, &four, G::kSubBits / 2);
        }
    }
};

template <class G>
SquaredSums quantize_spans(const tt_quantize_call& call, int64_t panel) {
    int64_t tiles = divide_up(call.matrix.cols, kTile), at = panel * bytes_of_tiles<G>(tiles);
    double errors[kPanel] = {}, norms[kPanel] = {};
    for (int64_t t = 0; t < tiles; t += G::kSpanTiles, at += G::kSpanBytes) {
        TT_ROLLED for (int lane = 0; lane < kPanel; lane += kLanes) {
            Span<G> span(call, lane, int(least(G::kSpanTiles, tiles - t)));
            if (!span.read(panel * kPanel + lane, t * kTile)) {
                return {__builtin_nan(""), __builtin_nan("")};
            }
            span.encode(call.matrix.data + at);
            for (int i = 0; i < kLanes; ++i) {
                errors[lane + i] += double(span.error[i]);
                norms[lane + i] += double(span.norm[i]);
            }
        }
    }
    SquaredSums sums = {};
    TT_ROLLED for (int lane = 0; lane < kPanel; ++lane) {
        sums.error += errors[lane];
        sums.norm += norms[lane];
    }
    return sums;
}

SquaredSums quantize_panel(const tt_quantize_call& call, int64_t panel) {
    SquaredSums sums = {};
    with_quantized_grid(call.matrix.format,
                        [&](auto grid) { sums = quantize_spans<decltype(grid)>(call, panel); });
    return sums;
}

}  // namespace
}  // namespace tt
