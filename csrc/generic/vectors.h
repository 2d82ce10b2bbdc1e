// The vector types of GCC and Clang, in which the generic kernels are written.
#pragma once

#include <utility>

#include "../program/op_kernels.h"

#define TT_INLINE inline __attribute__((always_inline))
#define TT_INLINE_LAMBDA __attribute__((always_inline))
// Register tiles are arrays, which stay in registers only if their loops are unrolled.
#define TT_UNROLL _Pragma("GCC unroll 32")

namespace tt {

template <class T, int Lanes>
struct VectorOf {
    typedef T Type __attribute__((vector_size(sizeof(T) * Lanes)));
};

template <class T, int Lanes>
using Vector = typename VectorOf<T, Lanes>::Type;

namespace {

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
