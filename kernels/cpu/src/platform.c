/* Reports what the processor and the build support. bindings.py asks the portable build, in order to choose a build. */
#include "api.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

int sf_cpu_has_avx2(void) {
#ifdef __x86_64__
    /* Every processor with both of these also has F16C, which older compilers cannot ask about. */
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
    return 0;
#endif
}

int sf_cpu_has_avx512(void) {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
#else
    return 0;
#endif
}

int sf_cpu_has_bf16(void) {
#ifdef __x86_64__
    /* Older compilers do not know AVX512-BF16 by name. It is bit 5 of EAX in CPUID leaf 7, subleaf 1. */
    unsigned eax, ebx, ecx, edx;
    return sf_cpu_has_avx512() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 5 & 1;
#else
    return 0;
#endif
}

int sf_cpu_has_neon_dot(void) {
#if defined(__aarch64__) && defined(__linux__)
    return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__ARM_FEATURE_DOTPROD) /* as on every Mac */
    return 1;
#else
    return 0;
#endif
}

int sf_is_threaded(void) {
#ifdef _OPENMP
    return 1;
#else
    return 0;
#endif
}
