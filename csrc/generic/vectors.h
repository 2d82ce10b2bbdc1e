// The vector types of GCC and Clang, in which the generic kernels are written.
#pragma once

#include <utility>

#include "../program/op_kernels.h"

#define TT_INLINE inline __attribute__((always_inline))
#define TT_INLINE_LAMBDA __attribute__((always_inline))
// Register tiles are arrays, which stay in registers only if their loops are unrolled.
#define TT_UNROLL _Pragma("GCC unroll 32")
// Any other loop that the compiler would unroll only makes the build longer.
#define TT_ROLLED _Pragma("GCC unroll 1")

namespace tt {

template <class T, int Lanes>
struct VectorOf {
    typedef T Type __attribute__((vector_size(sizeof(T) * Lanes)));
};

template <class T, int Lanes>
using Vector = typename VectorOf<T, Lanes>::Type;

namespace {

// In place of a dot product's bits: signed bytes other than -128.
constexpr int kSymmetricBytes = -8;

// The entry of `table` for each 16 bits of `at`, one by one. On most CPUs a gather is no faster.
template <class Ints, size_t... I>
TT_INLINE Ints load_each(const uint16_t* table, Ints at, std::index_sequence<I...>) {
    uint16_t indices[sizeof...(I)];
    store(indices, at);
    asm("" : "+m"(indices));  // Loads are cheaper than taking a register apart.
    return Ints(Vector<uint16_t, sizeof...(I)>{table[indices[I]]...});
}

template <class Ints>
TT_INLINE Ints load_each(const uint16_t* table, Ints at) {
    return load_each(table, at, std::make_index_sequence<sizeof at / 2>{});
}

// The ends of a dot product whose sums are 32 bits wide all along.
struct WideSums {
    static constexpr int kMostWords = kTileWords;

    template <class Ints>
    static TT_INLINE Ints start(Ints origin) {
        return origin;
    }
    template <class Ints>
    static TT_INLINE Ints finish(Ints sums, Ints) {
        return sums;
    }
};

}  // namespace
}  // namespace tt
