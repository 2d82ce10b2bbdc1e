// AVX2 with the 256-bit VNNI of Intel's Alder Lake and later.
//
// With TT_AVX_VNNI_AS_EVEX the same instruction takes its AVX-512 encoding, so that the tests can
// run this file on a CPU that has only that.
#include "x86_256.h"

namespace tt {
namespace {

constexpr bool kUnsignedInt8 = true;

template <int Bits>
struct DotProduct : WideSums {
    // Given the intrinsic, GCC copies the sums from register to register around each use.
    static TT_INLINE Ints add(Ints sums, Ints codes, Ints inputs) {
#if defined(TT_AVX_VNNI_AS_EVEX)
        asm("vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(inputs));
#else
        asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(inputs));
#endif
        return sums;
    }
};

}  // namespace
}  // namespace tt

#include "../generic/kernel_set.h"

namespace tt {
extern const KernelSet kAvxVnni = kernel_set("avx_vnni");
}
