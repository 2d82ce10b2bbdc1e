// The search for one block's scale and minimum. torch_tiers/kernels/block_search.py is its twin.
//
// A lane is a row, nothing is summed across lanes and no multiply is fused with an add. So every
// instruction set gives the same bytes.
#pragma once

namespace tt {
namespace {

constexpr float kFp16Overflow = 65520;  // The least value that rounds to infinity.
// Anything smaller is far below the least fp16 scale, and its reciprocal could overflow.
constexpr float kNegligible = 1e-30f;

TT_INLINE Floats reciprocal(Floats x) { return magnitude(x) > kNegligible ? 1.0f / x : Floats{}; }

// weight = scale * level + minimum
struct Line {
    Floats scale, minimum, error;

    // Returns the lanes in which the rival has won.
    TT_INLINE Ints consider(const Line& rival) {
        Ints better = rival.error < error;
        scale = better ? rival.scale : scale;
        minimum = better ? rival.minimum : minimum;
        error = better ? rival.error : error;
        return better;
    }
};

// A grid's table in rising order, with the code of each level.
template <class G>
struct SortedTable {
    float levels[16] = {}, codes[16] = {};
    int count = 0;

    constexpr SortedTable() {
        for (int level = G::kLowest; level <= G::kHighest; ++level) {
            int code = 0;
            while (code < 16 && G::kTable[code] != level) ++code;
            if (code < 16) levels[count] = float(level), codes[count++] = float(code);
        }
    }

    // The one of `values` that belongs to the nearest level.
    TT_INLINE Floats pick(const float (&values)[16], Floats position) const {
        Floats value = splat(values[0]);
        TT_UNROLL for (int i = 1; i < count; ++i) {
            value = position > (levels[i - 1] + levels[i]) / 2 ? splat(values[i]) : value;
        }
        return value;
    }
};

template <class G>
constexpr SortedTable<G> kSortedTable;

// `cols` values of kLanes rows, with a row in each lane. Zeros follow them.
template <int Cols>
[[gnu::noinline]] void read_columns(const tt_quantize_call& call, int64_t row, int64_t col, int cols,
                                    Floats (&x)[Cols]) {
    float rows[kLanes][Cols];
    TT_ROLLED for (int r = 0; r < kLanes; ++r) {
        bool real = cols && row + r < call.matrix.rows;
        const uint8_t* from = real ? element(call.values, row + r, col) : call.values.data;
        prefetch<1>(from, 256);
        TT_UNROLL for (int at = 0; at < Cols; at += kLanes) {
            store(rows[r] + at, load_part(from, call.values.dtype, call.values.col_stride, at,
                                          real ? cols : 0));
        }
    }
    TT_ROLLED for (int c = 0; c < Cols; c += 4) {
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

// One block of kLanes rows. Only its first `cols` columns count; the rest is padding.
template <class G>
struct Block {
    int cols;
    Floats x[G::kBlock], norm, origin, extent, ggml_scale;
    Floats prices[G::kBlock];  // What each value's squared error counts.

    void start(const tt_quantize_call& call, int64_t row, int64_t col) {
        cols = int(most(least(G::kBlock, call.matrix.cols - col), 0));
        read_columns(call, row, col, cols, x);
        Floats low = x[0], high = x[0];
        norm = Floats{};
        TT_ROLLED for (int c = 0; c < cols; ++c) {
            low = lesser(low, x[c]);
            high = greater(high, x[c]);
            norm += x[c] * x[c];
        }
        Floats stress = reciprocal(norm) * (float(call.emphasis) * float(cols));
        TT_ROLLED for (int c = 0; c < cols; ++c) {
            prices[c] = call.prices ? splat(load<float>(call.prices + (col + c) * 4))
                                    : 1.0f + x[c] * x[c] * stress;
        }
        // The minimums of a super-block have one sign.
        if (G::kHasMinimum && G::kSubBits) low = lesser(low, Floats{});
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

    static TT_INLINE Floats level(Floats position) {
        if constexpr (G::kCodes == Codes::kTable) {
            return kSortedTable<G>.pick(kSortedTable<G>.levels, position);
        } else {
            return nearest(clamp(position, G::kLowest, G::kHighest));
        }
    }
    static TT_INLINE Ints code(Floats level) {
        if constexpr (G::kCodes == Codes::kTable) {
            return nearest_ints(kSortedTable<G>.pick(kSortedTable<G>.codes, level));
        } else {
            return (nearest_ints(level) + G::kCodeOffset) & 0xFF;
        }
    }
    static TT_INLINE Floats above(Floats value, Floats minimum) {
        return G::kHasMinimum ? value - minimum : value;
    }
    static TT_INLINE Floats value_of(Floats level, const Line& line) {
        return G::kHasMinimum ? level * line.scale + line.minimum : level * line.scale;
    }

    // The line with its priced error, when each value is at the nearest level.
    [[gnu::noinline]] Line measure(Floats scale, Floats minimum) const {
        Line line = {scale, minimum, {}};
        Floats inverse = reciprocal(scale);
        TT_ROLLED for (int c = 0; c < cols; ++c) {
            Floats miss = value_of(level(above(x[c], minimum) * inverse), line) - x[c];
            line.error += miss * miss * prices[c];
        }
        return line;
    }

    // The best line through the levels of the best trial. Its error is left out.
    Line least_squares(const tt_quantize_call& call) const {
        Floats mass = {}, total = {}, best = {};
        for (int c = 0; G::kHasMinimum && c < cols; ++c) {
            mass += prices[c];
            total += (x[c] - origin) * prices[c];
        }
        // With no minimum the line passes through zero, so nothing is centred.
        Floats share = reciprocal(mass), inverse = reciprocal(extent);
        Line line = {ggml_scale, origin, {}};
        for (int64_t t = 0; t < call.trial_count; ++t) {
            auto trial = load<tt_trial>(call.trials + t * sizeof(tt_trial));
            Floats stretch = inverse * trial.steps, levels = {}, squares = {}, products = {};
            TT_ROLLED for (int c = 0; c < cols; ++c) {
                Floats y = above(x[c], origin);
                Floats q = level(above(y * stretch, splat(trial.shift))), priced = q * prices[c];
                if (G::kHasMinimum) levels += priced;
                squares += q * priced;
                products += y * priced;
            }
            Floats mean = levels * share, covariance = products - mean * total;
            Floats slope = covariance * reciprocal(squares - mean * levels);
            Floats minimum = origin + (total * share - slope * mean);
            Ints better = slope * covariance > best;
            if (G::kHasMinimum && G::kSubBits) better &= minimum <= 0;
            best = better ? slope * covariance : best;
            line.scale = better ? slope : line.scale;
            if (G::kHasMinimum) line.minimum = better ? minimum : line.minimum;
        }
        return line;
    }
};

}  // namespace
}  // namespace tt
