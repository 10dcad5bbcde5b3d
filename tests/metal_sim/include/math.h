// Metal's math functions. The default, precise:: and fast:: forms all use the host's libm.
#pragma once
#pragma clang system_header

#define __SIM_OVER_VECTORS(NAME)                                                   \
  template <class... Operands>                                                     \
    requires(__sim::vector<Operands> || ...)                                       \
  __SIM_FUNC auto NAME(Operands... operands) {                                     \
    using V = __sim::common_vector<Operands...>;                                   \
    static_assert(!is_same_v<__sim::element<V>, bfloat>, "no math on bfloat vectors"); \
    static_assert((__is_convertible(Operands, V) && ...), "mixed vector types");   \
    vec<decltype(NAME(V(operands).x...)), __sim::width<V>> result;                 \
    for (int i = 0; i < __sim::width<V>; i++) result[i] = NAME(V(operands)[i]...); \
    return result;                                                                 \
  }

// Overloads, not one template, so that a call which is ambiguous in Metal is ambiguous here.
// The bfloat form takes only bfloats, as nothing converts to one implicitly.
#define __SIM_FLOAT_FUNCTION(NAME, PARAMETERS, ARGUMENTS, VALUE)               \
  __SIM_FUNC float NAME(PARAMETERS(float)) { return VALUE; }                   \
  __SIM_FUNC half NAME(PARAMETERS(half)) { return half(NAME(ARGUMENTS)); }     \
  template <__sim::one_of<bfloat> T>                                           \
  __SIM_FUNC T NAME(PARAMETERS(T)) { return T(NAME(ARGUMENTS)); }              \
  __SIM_OVER_VECTORS(NAME)

#define __SIM_X(T) T x
#define __SIM_XY(T) T x, T y
#define __SIM_XYZ(T) T x, T y, T z
#define __SIM_WIDE_XY float(x), float(y)
#define __SIM_WIDE_XYZ float(x), float(y), float(z)
#define __SIM_MATH1(NAME, VALUE) __SIM_FLOAT_FUNCTION(NAME, __SIM_X, float(x), VALUE)
#define __SIM_MATH2(NAME, VALUE) __SIM_FLOAT_FUNCTION(NAME, __SIM_XY, __SIM_WIDE_XY, VALUE)
#define __SIM_MATH3(NAME, VALUE) __SIM_FLOAT_FUNCTION(NAME, __SIM_XYZ, __SIM_WIDE_XYZ, VALUE)

#define __SIM_INTEGER_FUNCTIONS(T)                                      \
  __SIM_FUNC constexpr T min(T x, T y) { return y < x ? y : x; }        \
  __SIM_FUNC constexpr T max(T x, T y) { return x < y ? y : x; }        \
  __SIM_FUNC constexpr T abs(T x) { return x < 0 ? T(-x) : x; }         \
  __SIM_FUNC constexpr T clamp(T x, T low, T high) { return min(max(x, low), high); }

namespace metal {
__SIM_INTEGER_FUNCTIONS(int8_t)
__SIM_INTEGER_FUNCTIONS(uchar)
__SIM_INTEGER_FUNCTIONS(short)
__SIM_INTEGER_FUNCTIONS(ushort)
__SIM_INTEGER_FUNCTIONS(int)
__SIM_INTEGER_FUNCTIONS(uint)
__SIM_INTEGER_FUNCTIONS(long)
__SIM_INTEGER_FUNCTIONS(ulong)

__SIM_MATH1(abs, __builtin_fabsf(x))
__SIM_MATH1(fabs, __builtin_fabsf(x))
__SIM_MATH1(ceil, __builtin_ceilf(x))
__SIM_MATH1(floor, __builtin_floorf(x))
__SIM_MATH1(rint, __builtin_rintf(x))
__SIM_MATH1(round, __builtin_roundf(x))
__SIM_MATH1(trunc, __builtin_truncf(x))
__SIM_MATH1(sqrt, __builtin_sqrtf(x))
__SIM_MATH1(rsqrt, 1.0f / __builtin_sqrtf(x))
__SIM_MATH1(exp, __builtin_expf(x))
__SIM_MATH1(exp2, __builtin_exp2f(x))
__SIM_MATH1(log, __builtin_logf(x))
__SIM_MATH1(log2, __builtin_log2f(x))
__SIM_MATH1(log10, __builtin_log10f(x))
__SIM_MATH1(sin, __builtin_sinf(x))
__SIM_MATH1(cos, __builtin_cosf(x))
__SIM_MATH1(tan, __builtin_tanf(x))
__SIM_MATH1(tanh, __builtin_tanhf(x))
__SIM_MATH2(divide, x / y)
__SIM_MATH2(min, __builtin_fminf(x, y))
__SIM_MATH2(max, __builtin_fmaxf(x, y))
__SIM_MATH2(fmin, __builtin_fminf(x, y))
__SIM_MATH2(fmax, __builtin_fmaxf(x, y))
__SIM_MATH2(fmod, __builtin_fmodf(x, y))
__SIM_MATH2(pow, __builtin_powf(x, y))
__SIM_MATH2(powr, __builtin_powf(x, y))
__SIM_MATH2(atan2, __builtin_atan2f(x, y))
__SIM_MATH2(copysign, __builtin_copysignf(x, y))
__SIM_MATH3(fma, __builtin_fmaf(x, y, z))
__SIM_MATH3(clamp, fmin(fmax(x, y), z))

#define __SIM_PREDICATE(NAME)                                              \
  template <__sim::floating T>                                             \
  __SIM_FUNC bool NAME(T x) { return __builtin_##NAME(float(x)); }         \
  __SIM_OVER_VECTORS(NAME)
__SIM_PREDICATE(isnan)
__SIM_PREDICATE(isinf)
__SIM_PREDICATE(isfinite)

template <__sim::scalar T>
__SIM_FUNC T select(T if_false, T if_true, bool condition) {
  return condition ? if_true : if_false;
}

template <class T, int N>
__SIM_FUNC vec<T, N> select(vec<T, N> if_false, vec<T, N> if_true, vec<bool, N> condition) {
  for (int i = 0; i < N; i++) if_false[i] = select(if_false[i], if_true[i], condition[i]);
  return if_false;
}

template <__sim::one_of<float, half> T, int N, bool P, bool Q>
__SIM_FUNC T dot(vec<T, N, P> a, vec<T, N, Q> b) {
  T sum = a[0] * b[0];
  for (int i = 1; i < N; i++) sum += a[i] * b[i];
  return sum;
}

template <int N>
__SIM_FUNC bool any(vec<bool, N> flags) {
  for (int i = 0; i < N; i++) {
    if (flags[i]) return true;
  }
  return false;
}

template <int N>
__SIM_FUNC bool all(vec<bool, N> flags) {
  return !any(!flags);
}

template <__sim::integer T>
__SIM_FUNC T extract_bits(T x, uint offset, uint bits) {
  constexpr uint width = 8 * sizeof(T);
  if (offset + bits > width) __sim_fault("out of bounds: extract_bits past bit %u", width);
  return bits == 0 ? T(0) : T(T(x << (width - offset - bits)) >> (width - bits));
}

__SIM_FUNC uint popcount(uint x) { return __builtin_popcount(x); }
__SIM_FUNC uint clz(uint x) { return __builtin_clzg(x, 32); }
__SIM_FUNC uint ctz(uint x) { return __builtin_ctzg(x, 32); }

#define __SIM_MATH_VARIANT(NAMESPACE)                                                      \
  namespace NAMESPACE {                                                                    \
  using metal::abs, metal::fabs, metal::ceil, metal::floor, metal::rint, metal::round;     \
  using metal::trunc, metal::sqrt, metal::rsqrt, metal::exp, metal::exp2, metal::log;      \
  using metal::log2, metal::log10, metal::sin, metal::cos, metal::tan, metal::tanh;        \
  using metal::divide, metal::min, metal::max, metal::fmin, metal::fmax, metal::fmod;      \
  using metal::pow, metal::powr, metal::atan2, metal::copysign, metal::fma, metal::clamp;  \
  }
__SIM_MATH_VARIANT(precise)
__SIM_MATH_VARIANT(fast)
} // namespace metal
