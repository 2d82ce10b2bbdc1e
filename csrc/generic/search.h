// The quantizer: the search for each block's scale. torch_tiers/kernels/search.py is its twin.
//
// A lane is a row, nothing is summed across lanes and no multiply is fused with an add. So every
// instruction set gives the same bytes.
#pragma once

namespace tt {
namespace {

constexpr float kFp16Overflow = 65520;  // The least value that rounds to infinity.
constexpr float kHalfOfLeastScale = 0x1p-25f;
// Anything smaller is far below the least fp16 scale, and its reciprocal could overflow.
constexpr float kNegligible = 1e-30f;

TT_INLINE Floats reciprocal(Floats x) { return magnitude(x) > kNegligible ? 1.0f / x : Floats{}; }

TT_INLINE Floats as_stored(Floats x, int64_t dtype) {
    uint8_t stored[sizeof x];
    store_floats(stored, dtype, saturate(x, dtype));
    return load_floats(stored, dtype);
}

// weight = scale * level + minimum
struct Line {
    Floats scale, minimum, error;

    TT_INLINE void take(Ints where, const Line& other) {
        scale = where ? other.scale : scale;
        minimum = where ? other.minimum : minimum;
        error = where ? other.error : error;
    }
};

// One block of kLanes rows. Only its first `cols` columns count; the rest is padding.
template <class G>
class Block {
public:
    Floats norm = {};

    Block(const tt_quantize_call& call, int64_t row, int64_t col)
        : cols(int(least(G::kBlock, call.matrix.cols - col))), dtype(call.values.dtype) {
        read(call, row, col);
        Floats low = x[0], high = x[0];
        for (int c = 0; c < cols; ++c) {
            low = lesser(low, x[c]);
            high = greater(high, x[c]);
            norm += x[c] * x[c];
        }
        // Adding zero turns -0 into 0: which of the two a minimum picks differs between CPUs.
        Floats peak = (high > -low ? high : low) + 0.0f;
        origin = G::kHasMinimum ? low + 0.0f : Floats{};
        extent = G::kHasMinimum ? (high - low) + 0.0f : G::kSteps < 0 ? peak : magnitude(peak);
        ggml_scale = extent / float(G::kSteps);
    }

    bool fits_the_format() const {
        // The norm is not finite if any value is not.
        Ints fits = (norm < __builtin_inff()) & (magnitude(ggml_scale) < kFp16Overflow) &
                    (magnitude(origin) < kFp16Overflow);
        return greatest_lane(fits + 1) == 0;
    }

    // Writes its lanes of `tile`, and returns their squared errors.
    Floats encode(uint8_t* tile, const uint8_t* earlier_tile, int lane) const {
        Line best = measure(ggml_scale, origin);
        auto consider = [&](const Line& rival) { best.take(rival.error < best.error, rival); };
        // Among fp16's subnormals, rounding a scale down clips the block or flushes it to zero.
        Floats nudge = splat(kHalfOfLeastScale);
        nudge = ggml_scale > 0 ? nudge : ggml_scale < 0 ? -nudge : Floats{};
        consider(measure(ggml_scale + nudge, origin));
        consider(least_squares());

        Line earlier = {};
        if (earlier_tile) {
            earlier.scale = load_fp16(earlier_tile + lane * 2);
            if (G::kHasMinimum) {
                earlier.minimum = load_fp16(earlier_tile + G::kMinimumsAt + lane * 2);
            }
            consider(measure(earlier.scale, earlier.minimum));
        }
        Unsigneds lines[G::LowPlane::kLines] = {};
        pack(best, lines);
        if (earlier_tile) {
            Unsigneds earlier_lines[G::LowPlane::kLines];
            for (int i = 0; i < G::LowPlane::kLines; ++i) {
                earlier_lines[i] = load<Unsigneds>(earlier_tile + line_at(i, lane));
            }
            Ints keep = is_unchanged(earlier, earlier_lines);
            keep |= earlier.error <= best.error;
            best.take(keep, earlier);
            for (int i = 0; i < G::LowPlane::kLines; ++i) lines[i] = keep ? earlier_lines[i] : lines[i];
        }
        store_fp16(tile + lane * 2, best.scale);
        if (G::kHasMinimum) store_fp16(tile + G::kMinimumsAt + lane * 2, best.minimum);
        for (int i = 0; i < G::LowPlane::kLines; ++i) store(tile + line_at(i, lane), lines[i]);
        return best.error;
    }

private:
    static_assert(G::kCodes == Codes::kSignedBytes || G::kBits == 4,
                  "`line_of` and `shift_of` do not place these codes");

    const int cols;
    const int64_t dtype;
    Floats x[G::kBlock], origin, extent, ggml_scale;

    static int line_at(int line, int lane) {
        return G::kHeaderBytes + line * G::kLineBytes + lane * kWord;
    }
    static constexpr int line_of(int col) { return col / kWord % G::LowPlane::kLines; }
    static constexpr int shift_of(int col) {
        return col % kWord * 8 + col / kWord / G::LowPlane::kLines * G::kBits;
    }

    static TT_INLINE Floats level(Floats position) {
        return nearest(clamp(position, G::kLowest, G::kHighest));
    }
    static TT_INLINE Floats above(Floats value, Floats minimum) {
        return G::kHasMinimum ? value - minimum : value;
    }
    static TT_INLINE Floats value_of(Floats level, const Line& line) {
        return G::kHasMinimum ? level * line.scale + line.minimum : level * line.scale;
    }

    TT_INLINE void read(const tt_quantize_call& call, int64_t row, int64_t col) {
        float rows[kLanes][G::kBlock];
        for (int r = 0; r < kLanes; ++r) {
            bool real = row + r < call.matrix.rows;
            const uint8_t* from = element(call.values, real ? row + r : 0, col);
            prefetch<1>(from, 256);
            TT_UNROLL for (int at = 0; at < G::kBlock; at += kLanes) {
                store(rows[r] + at,
                      load_part(from, dtype, call.values.col_stride, at, real ? cols : 0));
            }
        }
        for (int c = 0; c < G::kBlock; c += 4) {
            TT_UNROLL for (int r = 0; r < kLanes; r += 4) {
                Quad square[4];
                TT_UNROLL for (int i = 0; i < 4; ++i) square[i] = load<Quad>(rows[r + i] + c);
                transpose(square);
                TT_UNROLL for (int i = 0; i < 4; ++i) {
                    store(reinterpret_cast<uint8_t*>(x + c + i) + r * sizeof(float), square[i]);
                }
            }
        }
    }

    // The line as fp16 holds it, and its error with each value at the nearest level.
    Line measure(Floats scale, Floats minimum) const {
        Line line = {as_stored(scale, TT_FP16), as_stored(minimum, TT_FP16), {}};
        Floats inverse = reciprocal(line.scale);
        for (int c = 0; c < cols; ++c) {
            Floats miss = value_of(level(above(x[c], line.minimum) * inverse), line) - x[c];
            line.error += miss * miss;
        }
        return line;
    }

    // The best line through the levels of the best trial.
    Line least_squares() const {
        // With no minimum the line passes through zero, so nothing is centred.
        float share = G::kHasMinimum ? 1.0f / float(cols) : 0;
        Floats total = {}, best = {}, scale = ggml_scale, minimum = origin;
        for (int c = 0; G::kHasMinimum && c < cols; ++c) total += x[c] - origin;
        Floats inverse = reciprocal(extent);
        for (const Trial& trial : G::kTrials) {
            Floats stretch = inverse * trial.steps, levels = {}, squares = {}, products = {};
            for (int c = 0; c < cols; ++c) {
                Floats y = above(x[c], origin);
                Floats q = level(above(y * stretch, splat(trial.shift)));
                if (G::kHasMinimum) levels += q;
                squares += q * q;
                products += y * q;
            }
            Floats mean = levels * share, covariance = products - mean * total;
            Floats slope = covariance * reciprocal(squares - mean * levels);
            Ints better = slope * covariance > best;
            best = better ? slope * covariance : best;
            scale = better ? slope : scale;
            if (G::kHasMinimum) {
                minimum = better ? origin + (total * share - slope * mean) : minimum;
            }
        }
        return measure(scale, minimum);
    }

    TT_INLINE void pack(const Line& line, Unsigneds (&lines)[G::LowPlane::kLines]) const {
        Floats inverse = reciprocal(line.scale);
        TT_UNROLL for (int c = 0; c < G::kBlock; ++c) {
            Floats position = clamp(above(x[c], line.minimum) * inverse, G::kLowest, G::kHighest);
            Ints code = (c < cols ? nearest_ints(position) : Ints{}) + G::kCodeOffset;
            lines[line_of(c)] |= Unsigneds(code & 0xFF) << shift_of(c);
        }
    }

    // Whether an earlier encoding unpacks to these very values in their dtype. Sets its error.
    Ints is_unchanged(Line& line, const Unsigneds (&lines)[G::LowPlane::kLines]) const {
        Ints unchanged = splat(-1);
        for (int c = 0; c < cols; ++c) {
            Unsigneds top = lines[line_of(c)] << (32 - G::kBits - shift_of(c));
            Ints levels = G::kCodes == Codes::kSignedBytes
                              ? Ints(top) >> (32 - G::kBits)
                              : Ints(top >> (32 - G::kBits)) - G::kCodeOffset;
            Floats value = value_of(to_floats(levels), line);
            line.error += (value - x[c]) * (value - x[c]);
            unchanged &= as_stored(value, dtype) == x[c];
        }
        return unchanged;
    }
};

template <class G>
SquaredSums quantize_tiles(const tt_quantize_call& call, int64_t panel) {
    int64_t blocks = divide_up(call.matrix.cols, G::kBlock);
    double errors[kPanel] = {}, norms[kPanel] = {};
    for (int64_t b = 0; b < blocks; ++b) {
        int64_t at = (panel * blocks + b) * G::kSpanBytes;
        const uint8_t* earlier = call.previous ? call.previous + at : nullptr;
        for (int lane = 0; lane < kPanel; lane += kLanes) {
            Block<G> block(call, panel * kPanel + lane, b * G::kBlock);
            if (!block.fits_the_format()) return {__builtin_nan(""), __builtin_nan("")};
            Floats error = block.encode(call.matrix.data + at, earlier, lane);
            for (int i = 0; i < kLanes; ++i) {
                errors[lane + i] += double(error[i]);
                norms[lane + i] += double(block.norm[i]);
            }
        }
    }
    SquaredSums sums = {};
    for (int lane = 0; lane < kPanel; ++lane) {
        sums.error += errors[lane];
        sums.norm += norms[lane];
    }
    return sums;
}

SquaredSums quantize_panel(const tt_quantize_call& call, int64_t panel) {
    switch (call.matrix.format) {
        case TT_INT8: return quantize_tiles<Int8>(call, panel);
        case TT_Q4: return quantize_tiles<Q4>(call, panel);
        case TT_Q4_MIN: return quantize_tiles<Q4Min>(call, panel);
    }
    return {__builtin_nan(""), __builtin_nan("")};
}

}  // namespace
}  // namespace tt
