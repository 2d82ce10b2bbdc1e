// AVX2 with FMA and F16C: Intel from Haswell, AMD from Zen.
#include "x86_256.h"

namespace tt {
namespace {

constexpr bool kUnsignedInt8 = false, kNarrowSums = true;

TT_INLINE Ints add_halves(__m256i pairs) {
    return Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

// Stops the compiler from regrouping a chain of sums into a tree that spills the registers.
TT_INLINE Ints settle(Ints sums) {
    asm("" : "+x"(sums));
    return sums;
}

// Sums of 16 bits, which take two products from each word.
template <int Bits>
struct DotProduct {
    static constexpr int kMostWords = Bits <= 4 ? 8 : 1 << (7 - Bits);
    static_assert(2 * kMostWords * ((1 << Bits) - 1) * 127 < 1 << 15);

    static TT_INLINE Ints start(Ints) { return Ints{}; }
    static TT_INLINE Ints add(Ints sums, Ints codes, Ints inputs) {
        __m256i pairs = _mm256_maddubs_epi16(__m256i(codes), __m256i(inputs));
        return settle(Ints(_mm256_add_epi16(__m256i(sums), pairs)));
    }
    static TT_INLINE Ints finish(Ints sums, Ints origin) {
        return add_halves(__m256i(sums)) + origin;
    }
};

// The weight's sign moves to the input, so that a pair cannot saturate: 2 * 128 * 127 < 2^15.
template <>
struct DotProduct<8> : WideSums {
    static TT_INLINE Ints add(Ints sums, Ints codes, Ints inputs) {
        __m256i signed_inputs = _mm256_sign_epi8(__m256i(inputs), __m256i(codes));
        __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(codes)), signed_inputs);
        return settle(sums + add_halves(pairs));
    }
};

// Or the input's sign moves to the weight, and its magnitude serves every vector of rows.
template <>
struct DotProduct<kSymmetricBytes> : WideSums {
    static TT_INLINE Ints add(Ints sums, Ints codes, Ints inputs) {
        return DotProduct<8>::add(sums, inputs, codes);
    }
};

}  // namespace
}  // namespace tt

#include "../generic/kernel_set.h"

namespace tt {
extern const KernelSet kAvx2 = kernel_set("avx2");
}
