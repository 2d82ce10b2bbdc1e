// What AVX2 and AVX-VNNI share: everything but the dot product.
#pragma once

#include <immintrin.h>

#include "../generic/vectors.h"

namespace tt {
namespace {

constexpr int kLanes = 8, kRegisters = 16;
constexpr int kDirectTokens = 4, kDirectPasses = 2, kTileTokens = 4, kTilePanels = 1;
constexpr bool kFusedMultiplyAdd = true, kLooksUpBytes = true;

using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;
using Unsigneds = Vector<uint32_t, kLanes>;

TT_INLINE Floats lesser(Floats a, Floats b) { return _mm256_min_ps(a, b); }
TT_INLINE Floats greater(Floats a, Floats b) { return _mm256_max_ps(a, b); }
TT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

TT_INLINE Floats load_fp16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
TT_INLINE Unsigneds load_uint16(const void* from) {
    return Unsigneds(_mm256_cvtepu16_epi32(load<__m128i>(from)));
}
TT_INLINE Ints load_int8(const void* from) {
    return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

TT_INLINE void store_fp16(void* to, Floats x) {
    store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
TT_INLINE void store_uint16(void* to, Unsigneds x) {
    __m256i both = __m256i(x);
    store(to, _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
}
TT_INLINE void store_int8(void* to, Ints x) {
    __m256i both = __m256i(x);
    __m128i shorts =
        _mm_packs_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
    store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

TT_INLINE Ints look_up(const void* sixteen, Ints at) {
    __m256i table = _mm256_broadcastsi128_si256(load<__m128i>(sixteen));
    return Ints(_mm256_shuffle_epi8(table, __m256i(at)));
}

template <int Entries>
TT_INLINE Ints look_up_shorts(const uint16_t* table, Ints at) {
    return load_each(table, at);
}

}  // namespace
}  // namespace tt
