// Which instruction sets this CPU runs. The build defines TT_HAS_* for those that it compiled.
#include "kernels.h"
#include "system/system.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace tt {

extern const KernelSet kScalar, kAvx2, kAvx512Vnni, kNeonDot;
extern const DotKernels kAvxVnniDots;

namespace {

#if defined(__x86_64__)
// Not `__builtin_cpu_supports`, whose tables only some compilers' runtimes have.
struct Leaf {
    unsigned a = 0, b = 0, c = 0, d = 0;
    explicit Leaf(unsigned leaf, unsigned subleaf = 0) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }
};

bool has_all(unsigned found, unsigned wanted) { return (found & wanted) == wanted; }

// Whether the system keeps these registers when it switches threads.
bool saves(unsigned registers) {
    if (!has_all(Leaf(1).c, bit_OSXSAVE)) return false;
    unsigned low, high;
    asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return has_all(low, registers);
}

[[maybe_unused]] bool runs_avx2() {
    constexpr unsigned kYmm = 0x06;
    return saves(kYmm) && has_all(Leaf(1).c, bit_AVX | bit_FMA | bit_F16C) && has_all(Leaf(7).b, bit_AVX2);
}

[[maybe_unused]] bool runs_avx512_vnni() {
    constexpr unsigned kZmmAndMasks = 0xE0;
    return runs_avx2() && saves(kZmmAndMasks) && has_all(Leaf(7).c, bit_AVX512VNNI) &&
           has_all(Leaf(7).b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}

[[maybe_unused]] bool runs_avx_vnni() {
    constexpr unsigned kAvxVnni = 1 << 4;
    return runs_avx2() && Leaf(7).a >= 1 && has_all(Leaf(7, 1).a, kAvxVnni);
}

const bool is_amd = Leaf(0).b == signature_AMD_ebx;
#else
const bool is_amd = false;
#endif

struct Found {
    const KernelSet* sets[8] = {&kScalar};
    int64_t count = 1;
    KernelSet avx_vnni = {};

    Found() {
#if defined(TT_HAS_AVX2)
        if (runs_avx2()) sets[count++] = &kAvx2;
#endif
#if defined(TT_HAS_AVX_VNNI)
        if (runs_avx_vnni()) {
            avx_vnni = kAvx2;
            avx_vnni.name = "avx_vnni";
            static_cast<DotKernels&>(avx_vnni) = kAvxVnniDots;
            sets[count++] = &avx_vnni;
        }
#endif
#if defined(TT_HAS_AVX512_VNNI)
        if (runs_avx512_vnni()) sets[count++] = &kAvx512Vnni;
#endif
#if defined(TT_HAS_NEON_DOT)
        if (system::has_arm_dot_product()) sets[count++] = &kNeonDot;
#endif
    }
};

const Found found;

}  // namespace

bool streams_at_full_speed() { return is_amd; }

const KernelSet* find_kernels(int64_t number) {
    return 0 <= number && number < found.count ? found.sets[number] : nullptr;
}

}  // namespace tt
