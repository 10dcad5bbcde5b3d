// vec<T, N> and the packed types. They are structs because clang's own vectors have no
// float4(a, b, c, d), and their casts copy bits where Metal converts.
#pragma once
#pragma clang system_header

namespace metal {
template <class T, int N, bool Packed = false>
struct vec;
}

namespace __sim {
template <class T>
struct shape {
  using element = T;
  static constexpr int width = 1;
};
template <class T, int N, bool Packed>
struct shape<metal::vec<T, N, Packed>> {
  using element = T;
  using unpacked = metal::vec<T, N>;
  static constexpr int width = N;
};
template <class T>
using element = typename shape<T>::element;
template <class T>
constexpr int width = shape<T>::width;
template <class T>
concept vector = width<T> > 1;

// The vector type that an operation on these operands works in.
template <class First, class... Rest>
struct common : common<Rest...> {};
template <vector First, class... Rest>
struct common<First, Rest...> {
  using type = typename shape<First>::unpacked;
};
template <class... Operands>
using common_vector = typename common<Operands...>::type;

// Metal has no implicit conversion to bfloat from another floating type.
template <class Part, class T>
concept component_of = (scalar<Part> || vector<Part>) &&
    !(one_of<T, bfloat> && one_of<element<Part>, float, half>);

template <class T, int N>
struct components;
template <class T>
struct components<T, 2> {
  T x, y;
};
template <class T>
struct components<T, 3> {
  T x, y, z;
};
template <class T>
struct components<T, 4> {
  T x, y, z, w;
};
} // namespace __sim

namespace metal {
template <class T, int N, bool Packed>
struct alignas(sizeof(T) * (Packed ? 1 : N == 3 ? 4 : N)) vec : __sim::components<T, N> {
  vec() = default;

  template <__sim::scalar Scalar>
    requires __sim::component_of<Scalar, T>
  __SIM_FUNC constexpr vec(Scalar value) {
    for (int i = 0; i < N; i++) (*this)[i] = __sim::convert<T>(value);
  }

  template <class... Parts>
    requires(sizeof...(Parts) > 1 && (__sim::width<Parts> + ...) == N &&
             (__sim::component_of<Parts, T> && ...))
  __SIM_FUNC constexpr vec(Parts... parts) {
    int filled = 0;
    (__append(filled, parts), ...);
  }

  // A reference binds in one address space only, so each needs a constructor. Memory is read
  // with one copy, so that the alignment of the whole vector is checked.
#define __SIM_CONSTRUCT_FROM(SPACE)                                                   \
  template <class U, bool P>                                                          \
  __SIM_FUNC explicit(!__is_same(U, T)) vec(const SPACE vec<U, N, P>& source) {       \
    vec<U, N, P> loaded;                                                              \
    __builtin_memcpy(&loaded, &source, N * sizeof(U));                                \
    for (int i = 0; i < N; i++) (*this)[i] = __sim::convert<T>(loaded[i]);            \
  }
  __SIM_CONSTRUCT_FROM(thread)
  __SIM_CONSTRUCT_FROM(device)
  __SIM_CONSTRUCT_FROM(constant)
  __SIM_CONSTRUCT_FROM(threadgroup)

#define __SIM_ASSIGN_IN(SPACE)                                   \
  template <class = void>                                        \
  __SIM_FUNC void operator=(this SPACE vec& self, vec value) {   \
    __builtin_memcpy(&self, &value, N * sizeof(T));              \
  }
  __SIM_ASSIGN_IN(thread)
  __SIM_ASSIGN_IN(device)
  __SIM_ASSIGN_IN(threadgroup)

  template <class Self>
  __SIM_FUNC constexpr auto& operator[](this Self&& self, long index) {
    if (index < 0 || index >= N) __sim_fault("out of bounds: component %ld of %d", index, N);
    if constexpr (N > 3) if (index == 3) return self.w;
    if constexpr (N > 2) if (index == 2) return self.z;
    return index == 1 ? self.y : self.x;
  }

#define __SIM_SWIZZLE(NAME, WIDTH, ...)                                           \
  template <class Self>                                                           \
  __SIM_FUNC const vec<T, WIDTH> __get_##NAME(this const Self& v) {               \
    return {__VA_ARGS__};                                                         \
  }                                                                               \
  __declspec(property(get = __get_##NAME)) vec<T, WIDTH> NAME;
  __SIM_SWIZZLE(xy, 2, v.x, v.y)
  __SIM_SWIZZLE(yx, 2, v.y, v.x)
  __SIM_SWIZZLE(xz, 2, v.x, v.z)
  __SIM_SWIZZLE(yw, 2, v.y, v.w)
  __SIM_SWIZZLE(zw, 2, v.z, v.w)
  __SIM_SWIZZLE(xyz, 3, v.x, v.y, v.z)

 private:
  template <class Part>
  __SIM_FUNC constexpr void __append(int& filled, Part part) {
    if constexpr (__sim::vector<Part>) {
      for (int i = 0; i < __sim::width<Part>; i++) __append(filled, part[i]);
    } else {
      (*this)[filled++] = __sim::convert<T>(part);
    }
  }
};

template <class T, int N>
using packed_vec = vec<T, N, true>;

#define __SIM_ELEMENTWISE(OP, RESULT)                                        \
  template <class A, class B>                                                \
    requires(__sim::vector<A> || __sim::vector<B>)                           \
  __SIM_FUNC auto operator OP(A a, B b) {                                    \
    using V = __sim::common_vector<A, B>;                                    \
    V left = a, right = b;                                                   \
    vec<RESULT, __sim::width<V>> result;                                     \
    for (int i = 0; i < __sim::width<V>; i++) result[i] = left[i] OP right[i]; \
    return result;                                                           \
  }
#define __SIM_ARITHMETIC(OP)                                    \
  __SIM_ELEMENTWISE(OP, __sim::element<V>)                      \
  template <class A, class B>                                   \
    requires requires(A& a) { a.x; a[0]; }                      \
  __SIM_FUNC A& operator OP##=(A& target, B operand) {          \
    target = target OP operand;                                 \
    return target;                                              \
  }
__SIM_ARITHMETIC(+)
__SIM_ARITHMETIC(-)
__SIM_ARITHMETIC(*)
__SIM_ARITHMETIC(/)
__SIM_ARITHMETIC(%)
__SIM_ARITHMETIC(&)
__SIM_ARITHMETIC(|)
__SIM_ARITHMETIC(^)
__SIM_ARITHMETIC(<<)
__SIM_ARITHMETIC(>>)
__SIM_ELEMENTWISE(==, bool)
__SIM_ELEMENTWISE(!=, bool)
__SIM_ELEMENTWISE(<, bool)
__SIM_ELEMENTWISE(<=, bool)
__SIM_ELEMENTWISE(>, bool)
__SIM_ELEMENTWISE(>=, bool)

#define __SIM_UNARY(OP)                                             \
  template <__sim::vector V>                                        \
  __SIM_FUNC V operator OP(V value) {                               \
    for (int i = 0; i < __sim::width<V>; i++) value[i] = OP value[i]; \
    return value;                                                   \
  }
__SIM_UNARY(-)
__SIM_UNARY(~)
__SIM_UNARY(!)
} // namespace metal

#define __SIM_VECTOR_NAME(NAME, T, N) \
  using NAME##N = metal::vec<T, N>;   \
  using packed_##NAME##N = metal::packed_vec<T, N>;
#define __SIM_VECTOR_NAMES(NAME, T) \
  __SIM_VECTOR_NAME(NAME, T, 2) __SIM_VECTOR_NAME(NAME, T, 3) __SIM_VECTOR_NAME(NAME, T, 4)
__SIM_VECTOR_NAMES(bool, bool)
__SIM_VECTOR_NAMES(char, int8_t)
__SIM_VECTOR_NAMES(uchar, uchar)
__SIM_VECTOR_NAMES(short, short)
__SIM_VECTOR_NAMES(ushort, ushort)
__SIM_VECTOR_NAMES(int, int)
__SIM_VECTOR_NAMES(uint, uint)
__SIM_VECTOR_NAMES(long, long)
__SIM_VECTOR_NAMES(ulong, ulong)
__SIM_VECTOR_NAMES(half, half)
__SIM_VECTOR_NAMES(bfloat, bfloat)
__SIM_VECTOR_NAMES(float, float)
