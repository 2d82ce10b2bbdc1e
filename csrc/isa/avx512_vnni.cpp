// AVX-512 with VNNI: Intel from Cascade Lake, AMD from Zen 4.
#include <immintrin.h>

#include "../generic/vectors.h"

namespace tt {
namespace {

constexpr int kLanes = 16, kRegisters = 32;
constexpr int kDirectTokens = 5, kDirectPasses = 1, kTileTokens = 6, kTilePanels = 2;
constexpr bool kFusedMultiplyAdd = true, kUnsignedInt8 = true, kNarrowSums = false;
constexpr bool kLooksUpBytes = false;

using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;
using Unsigneds = Vector<uint32_t, kLanes>;

TT_INLINE Floats lesser(Floats a, Floats b) { return _mm512_min_ps(a, b); }
TT_INLINE Floats greater(Floats a, Floats b) { return _mm512_max_ps(a, b); }
TT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

TT_INLINE Floats load_fp16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
TT_INLINE Unsigneds load_uint16(const void* from) {
    return Unsigneds(_mm512_cvtepu16_epi32(load<__m256i>(from)));
}
TT_INLINE Ints load_int8(const void* from) {
    return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from)));
}

TT_INLINE void store_fp16(void* to, Floats x) {
    store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
TT_INLINE void store_uint16(void* to, Unsigneds x) { store(to, _mm512_cvtepi32_epi16(__m512i(x))); }
TT_INLINE void store_int8(void* to, Ints x) { store(to, _mm512_cvtepi32_epi8(__m512i(x))); }

TT_INLINE Ints look_up(const void* sixteen, Ints at) {
    return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(sixteen)), __m512i(at)));
}

// One permutation picks among 64 entries, and each further bit of the index among two such picks.
template <int Entries>
TT_INLINE Ints look_up_shorts(const uint16_t* table, Ints at) {
    if constexpr (Entries > 2048) {
        return load_each(table, at);
    } else if constexpr (Entries == 64) {
        const __m512i low = load<__m512i>(table), high = load<__m512i>(table + 32);
        return Ints(_mm512_permutex2var_epi16(low, __m512i(at), high));
    } else {
        constexpr int half = Entries / 2;
        __mmask32 is_upper = _mm512_test_epi16_mask(__m512i(at), _mm512_set1_epi16(half));
        return Ints(_mm512_mask_blend_epi16(is_upper, __m512i(look_up_shorts<half>(table, at)),
                                            __m512i(look_up_shorts<half>(table + half, at))));
    }
}

struct ByteProducts : WideSums {
    // Given the intrinsic, GCC copies the sums from register to register around each use.
    static TT_INLINE Ints add(Ints sums, Ints codes, Ints inputs) {
        asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
        return sums;
    }
};

template <int Bits>
using DotProduct = ByteProducts;

}  // namespace
}  // namespace tt

#include "../generic/kernel_set.h"

namespace tt {
extern const KernelSet kAvx512Vnni = kernel_set("avx512_vnni");
}
