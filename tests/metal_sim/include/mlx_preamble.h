// The names that MLX declares ahead of every custom kernel, as far as kernels commonly use them.
#pragma once
#pragma clang system_header

using namespace metal;

using float16_t = half;
using bfloat16_t = bfloat;

#define MLX_MTL_PRAGMA_UNROLL _Pragma("clang loop unroll(full)")

template <class T>
struct Limits {
  static constexpr T finite_max = numeric_limits<T>::max();
  static constexpr T finite_min = numeric_limits<T>::lowest();
  static constexpr T max = __sim::floating<T> ? T(INFINITY) : finite_max;
  static constexpr T min = __sim::floating<T> ? T(-INFINITY) : finite_min;
};

template <class T, class U>
__SIM_FUNC T ceildiv(T dividend, U divisor) {
  return (dividend + divisor - 1) / divisor;
}

template <class Index = int64_t>
__SIM_FUNC Index
elem_to_loc(Index element, const constant int* shape, const constant int64_t* strides, int ndim) {
  Index location = 0;
  while (ndim--) {
    location += element % shape[ndim] * Index(strides[ndim]);
    element /= shape[ndim];
  }
  return location;
}

// Metal has no log1p. MLX corrects log(1 + x) for the rounding of the sum, so libm's would differ.
__SIM_FUNC float log1p(float x) {
  float sum = 1.0f + x;
  if (sum == 1.0f || sum == INFINITY) return x;
  return x * (log(sum) / (sum - 1.0f));
}

template <__sim::one_of<bfloat> T>
__SIM_FUNC T log1p(T x) {
  return T(log1p(float(x)));
}
