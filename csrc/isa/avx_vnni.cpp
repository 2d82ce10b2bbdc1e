// AVX2 with the 256-bit VNNI: Intel from Alder Lake, AMD from Zen 5.
#include "x86_256.h"

namespace tt {
namespace {

constexpr bool kUnsignedInt8 = true, kNarrowSums = false;

struct ByteProducts : WideSums {
    // Given the intrinsic, GCC copies the sums from register to register around each use.
    static TT_INLINE Ints add(Ints sums, Ints codes, Ints inputs) {
        asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(inputs));
        return sums;
    }
};

template <int Bits>
using DotProduct = ByteProducts;

}  // namespace
}  // namespace tt

#include "../generic/product_set.h"

namespace tt {
// Its other kernels would be those of AVX2, so dispatch.cpp takes them from there.
extern const DotKernels kAvxVnniDots = kDotKernels;
}
