// Metal's address spaces, scalar types and type traits.
#pragma once
#pragma clang system_header

// Real address spaces make clang refuse a mix-up, and mark the accesses to check in the IR.
#define device __attribute__((address_space(1)))
#define constant __attribute__((address_space(2)))
#define threadgroup __attribute__((address_space(3)))
#define thread

#define __METAL__ 1
#define __METAL_VERSION__ 310
#define METAL_FUNC inline __attribute__((always_inline))

// Only the kernel's own code has debug lines, which is how the IR tells it from this library.
#define __SIM_FUNC inline __attribute__((always_inline, nodebug))

using half = _Float16;
using bfloat = __bf16;
using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using ulong = unsigned long;
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = uchar;
using uint16_t = ushort;
using uint32_t = uint;
using uint64_t = ulong;
using size_t = ulong;
using ptrdiff_t = long;

extern "C" {
#include "interface.h"
}

namespace __sim {
template <class T, class... Options>
concept one_of = (__is_same(T, Options) || ...);
template <class T>
concept floating = one_of<T, float, half, bfloat>;
template <class T>
concept integer = __is_integral(T);
template <class T>
concept scalar = floating<T> || integer<T> || __is_enum(T);

// Through float, because clang has no direct conversion between half and bfloat.
template <class To, class From>
__SIM_FUNC constexpr To convert(From value) {
  if constexpr (floating<From>) {
    return static_cast<To>(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}
} // namespace __sim

template <class To, class From>
__SIM_FUNC constexpr To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of the same size");
  return __builtin_bit_cast(To, value);
}

#if defined(__x86_64__)
// clang calls this to round a float to bfloat, and there is no compiler runtime to supply it.
extern "C" __attribute__((nodebug, visibility("hidden"))) bfloat __truncsfbf2(float value) {
  uint bits = as_type<uint>(value);
  uint rounded_to_even = bits + 0x7FFF + ((bits >> 16) & 1);
  uint quiet_nan = bits | 0x400000;
  return as_type<bfloat>(ushort((value == value ? rounded_to_even : quiet_nan) >> 16));
}
#endif

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define HUGE_VALF INFINITY
#define FLT_MAX __FLT_MAX__
#define FLT_MIN __FLT_MIN__
#define FLT_EPSILON __FLT_EPSILON__
#define MAXFLOAT FLT_MAX
#define HALF_MAX __FLT16_MAX__
#define INT_MAX __INT_MAX__
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 0xFFFFFFFFu
#define M_E_F 2.71828182845904523536f
#define M_LN2_F 0.69314718055994530942f
#define M_LOG2E_F 1.44269504088896340736f
#define M_PI_F 3.14159265358979323846f
#define M_SQRT1_2_F 0.70710678118654752440f
#define M_SQRT2_F 1.41421356237309504880f

namespace metal {
template <class A, class B>
constexpr bool is_same_v = __is_same(A, B);
template <class A, class B>
struct is_same {
  static constexpr bool value = is_same_v<A, B>;
};
template <class T>
constexpr bool is_integral_v = __sim::integer<T>;
template <class T>
constexpr bool is_floating_point_v = __sim::floating<T>;

template <bool Condition, class Then, class Else>
struct conditional {
  using type = Then;
};
template <class Then, class Else>
struct conditional<false, Then, Else> {
  using type = Else;
};
template <bool Condition, class Then, class Else>
using conditional_t = typename conditional<Condition, Then, Else>::type;

template <bool Condition, class T = void>
struct enable_if {};
template <class T>
struct enable_if<true, T> {
  using type = T;
};
template <bool Condition, class T = void>
using enable_if_t = typename enable_if<Condition, T>::type;

template <class T>
struct numeric_limits {
  static __SIM_FUNC constexpr T max() { return T(~0ul >> (64 - 8 * sizeof(T) + __is_signed(T))); }
  static __SIM_FUNC constexpr T min() { return __is_signed(T) ? T(-max() - 1) : T(0); }
  static __SIM_FUNC constexpr T lowest() { return min(); }
};

#define __SIM_FLOAT_LIMITS(T, LARGEST, SMALLEST, EPSILON)            \
  template <>                                                        \
  struct numeric_limits<T> {                                         \
    static __SIM_FUNC constexpr T max() { return T(LARGEST); }       \
    static __SIM_FUNC constexpr T min() { return T(SMALLEST); }      \
    static __SIM_FUNC constexpr T lowest() { return T(-LARGEST); }   \
    static __SIM_FUNC constexpr T epsilon() { return T(EPSILON); }   \
    static __SIM_FUNC constexpr T infinity() { return T(INFINITY); } \
    static __SIM_FUNC constexpr T quiet_NaN() { return T(NAN); }     \
  };
__SIM_FLOAT_LIMITS(float, FLT_MAX, FLT_MIN, FLT_EPSILON)
__SIM_FLOAT_LIMITS(half, 65504.0f, 0x1p-14f, 0x1p-10f)
__SIM_FLOAT_LIMITS(bfloat, 0x1.FEp127f, FLT_MIN, 0x1p-7f)
} // namespace metal
