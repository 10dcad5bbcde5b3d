// Integer dot products of 4-bit codes with int8 activations: all that differs between processors.
// A vector holds four codes for each of kLanes outputs, so no sum ever crosses lanes.
#pragma once

#include "simd.h"

namespace mtp {

#if defined(MTP_AVX512)

constexpr int kRowsInRegisters = 8;
using Partial = Ints;
MTP_INLINE Partial dot(Partial sum, Words codes, const char* x) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, _mm512_set1_epi32(load<int>(x)));
}
MTP_INLINE Ints widen(Partial sum) { return sum; }

#elif defined(MTP_AVX2)

// A partial sum has 16-bit lanes and holds eight dots: 8 * 2 * 15 * 127 < 2^15.
constexpr int kRowsInRegisters = 4;
using Partial = __m256i;
MTP_INLINE Partial dot(Partial sum, Words codes, const char* x) {
  __m256i products = _mm256_maddubs_epi16((__m256i)codes, _mm256_set1_epi32(load<int>(x)));
  // Spelled out, or GCC regroups the additions and spills the products.
  asm volatile("vpaddw %1, %0, %0" : "+x"(sum) : "x"(products));
  return sum;
}
MTP_INLINE Ints widen(Partial sum) { return (Ints)_mm256_madd_epi16(sum, _mm256_set1_epi16(1)); }

#elif defined(__ARM_FEATURE_DOTPROD)

constexpr int kRowsInRegisters = 4;
using Partial = int32x4_t;
MTP_INLINE Partial dot(Partial sum, Words codes, const char* x) {
  return vdotq_s32(sum, (int8x16_t)codes, (int8x16_t)vdupq_n_s32(load<int>(x)));
}
MTP_INLINE Ints widen(Partial sum) { return (Ints)sum; }

#else

// The same sums as AVX2's, from the 16-bit multiplies that every processor has.
constexpr int kRowsInRegisters = 2;
using Partial = int16_t __attribute__((vector_size(4 * kLanes)));
MTP_INLINE Partial dot(Partial sum, Words codes, const char* x) {
  using Unsigned = uint16_t __attribute__((vector_size(4 * kLanes)));
  Unsigned pairs = (Unsigned)(Words{} + load<uint32_t>(x));
  Partial even = (Partial)(pairs << 8) >> 8, odd = (Partial)pairs >> 8;
  return sum + ((Partial)codes & 0xff) * even + ((Partial)codes >> 8) * odd;
}
MTP_INLINE Ints widen(Partial sum) { return ((Ints)((Words)sum << 16) >> 16) + ((Ints)sum >> 16); }

#endif

}  // namespace mtp
