// Which instruction sets this CPU runs. The build defines TT_HAS_* for those that it compiled.
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace tt {

extern const KernelSet kScalar, kAvx2, kAvx512Vnni, kNeonDot;
extern const DotKernels kAvxVnniDots;

namespace {

#if defined(__x86_64__)
// `__builtin_cpu_supports` also checks that the system saves the registers, but older compilers
// lack its names for F16C and AVX-VNNI.
[[maybe_unused]] bool runs_avx2() {
    __builtin_cpu_init();
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

[[maybe_unused]] bool runs_avx512_vnni() {
    return runs_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512vnni");
}

#if defined(TT_HAS_AVX_VNNI)
bool runs_avx_vnni() {
    unsigned a, b, c, d;
    return runs_avx2() && __get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1 &&
           __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI);
}
#endif
#endif

#if defined(TT_HAS_NEON_DOT)
bool runs_neon_dot() {
#if defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__ARM_FEATURE_DOTPROD)
    return true;  // The platform's baseline has it, as on Apple silicon.
#else
    return false;
#endif
}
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
        if (runs_neon_dot()) sets[count++] = &kNeonDot;
#endif
    }
};

const Found found;

}  // namespace

bool streams_at_full_speed() {
#if defined(__x86_64__)
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

const KernelSet* find_kernels(int64_t number) {
    return 0 <= number && number < found.count ? found.sets[number] : nullptr;
}

}  // namespace tt
