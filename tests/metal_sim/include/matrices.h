// 8x8 SIMD-group matrices. Each lane holds two adjacent elements of one row, in the layout that
// MLX's own kernels rely on: lane bits 1, 2 and 4 give the row, and bits 0 and 3 the pair.
#pragma once
#pragma clang system_header

namespace __sim {
__SIM_FUNC uint row_of(uint lane) { return ((lane >> 1) & 3) + ((lane >> 2) & 4); }
__SIM_FUNC uint first_column_of(uint lane) { return 2 * (lane & 1) + ((lane >> 1) & 4); }

__SIM_FUNC uint lane_holding(uint row, uint column) {
  return ((row & 3) << 1) | ((row & 4) << 2) | ((column >> 1) & 1) | ((column & 4) << 1);
}

__SIM_FUNC void require_full_simdgroup() {
  if (__sim_lane_count != __SIM_LANES) {
    __sim_fault("divergent SIMD call: a matrix needs 32 lanes, not %u", __sim_lane_count);
  }
}

// Not a vec<T, 2>: Metal's storage type is wider, so a kernel must index it or cast a reference.
template <class T>
struct alignas(2 * sizeof(T)) lane_elements {
  T __values[2];

  template <class Self>
  __SIM_FUNC auto& operator[](this Self& self, long index) {
    if (index < 0 || index > 1) __sim_fault("out of bounds: matrix element %ld of 2", index);
    return self.__values[index];
  }
};

__SIM_FUNC ulong memory_offset(int element, ulong stride, ulong2 origin, bool transpose) {
  ulong row = row_of(__sim_lane), column = first_column_of(__sim_lane) + element;
  return (origin.y + (transpose ? column : row)) * stride + origin.x + (transpose ? row : column);
}

struct operands {
  float left[2], right[2];
};

// Not inlined: unrolled kernels call this hundreds of times, and would compile slowly.
template <class T>
__attribute__((noinline, nodebug)) void accumulate_product(lane_elements<T>& sums, operands own) {
  require_full_simdgroup();
  const __sim_table* table = exchange(own).table;
  uint row = row_of(__sim_lane), column = first_column_of(__sim_lane);
  T first = sums[0], second = sums[1];
  for (uint k = 0; k < 8; k++) {
    float left = ((const operands*)table->slots[lane_holding(row, k)])->left[k % 2];
    const float* right = ((const operands*)table->slots[lane_holding(k, column)])->right;
    first = T(__builtin_fmaf(left, right[0], float(first)));
    second = T(__builtin_fmaf(left, right[1], float(second)));
  }
  sums = {first, second};
}
} // namespace __sim

namespace metal {
template <__sim::floating T, int Columns, int Rows = Columns>
struct simdgroup_matrix {
  static_assert(Columns == 8 && Rows == 8, "SIMD-group matrices are 8x8");
  __sim::lane_elements<T> __elements;

  simdgroup_matrix() = default;

  __SIM_FUNC explicit simdgroup_matrix(T diagonal) {
    uint row = __sim::row_of(__sim_lane), column = __sim::first_column_of(__sim_lane);
    for (int i = 0; i < 2; i++) __elements[i] = row == column + i ? diagonal : T(0);
  }

  __SIM_FUNC auto& thread_elements() { return __elements; }
  __SIM_FUNC const auto& thread_elements() const { return __elements; }
};

using simdgroup_float8x8 = simdgroup_matrix<float, 8, 8>;
using simdgroup_half8x8 = simdgroup_matrix<half, 8, 8>;
using simdgroup_bfloat8x8 = simdgroup_matrix<bfloat, 8, 8>;

template <class T, int Columns, int Rows = Columns>
__SIM_FUNC simdgroup_matrix<T, Columns, Rows> make_filled_simdgroup_matrix(T value) {
  simdgroup_matrix<T, Columns, Rows> matrix;
  matrix.__elements = {value, value};
  return matrix;
}

template <class T, class A, class B, class C>
__SIM_FUNC void simdgroup_multiply_accumulate(
    simdgroup_matrix<T, 8, 8>& result,
    simdgroup_matrix<A, 8, 8> a,
    simdgroup_matrix<B, 8, 8> b,
    simdgroup_matrix<C, 8, 8> c) {
  for (int i = 0; i < 2; i++) result.__elements[i] = __sim::convert<T>(c.__elements[i]);
  __sim::accumulate_product(
      result.__elements,
      {{float(a.__elements[0]), float(a.__elements[1])},
       {float(b.__elements[0]), float(b.__elements[1])}});
}

template <class T, class A, class B>
__SIM_FUNC void simdgroup_multiply(
    simdgroup_matrix<T, 8, 8>& result,
    simdgroup_matrix<A, 8, 8> a,
    simdgroup_matrix<B, 8, 8> b) {
  simdgroup_multiply_accumulate(result, a, b, make_filled_simdgroup_matrix<T, 8, 8>(T(0)));
}

// Lanes meet after a load and before a store, so that neither hides a missing barrier between
// a write and the read that follows it.
#define __SIM_MATRIX_MEMORY(SPACE)                                                         \
  template <class T>                                                                       \
  __SIM_FUNC void simdgroup_load(                                                          \
      simdgroup_matrix<T, 8, 8>& matrix, const SPACE T* source, ulong stride = 8,          \
      ulong2 origin = 0, bool transpose = false) {                                         \
    __sim::require_full_simdgroup();                                                       \
    for (int i = 0; i < 2; i++) {                                                          \
      matrix.__elements[i] = source[__sim::memory_offset(i, stride, origin, transpose)];   \
    }                                                                                      \
    __sim_meet_simdgroup();                                                                \
  }                                                                                        \
  template <class T>                                                                       \
  __SIM_FUNC void simdgroup_store(                                                         \
      simdgroup_matrix<T, 8, 8> matrix, SPACE T* target, ulong stride = 8,                 \
      ulong2 origin = 0, bool transpose = false) {                                         \
    __sim::require_full_simdgroup();                                                       \
    __sim_meet_simdgroup();                                                                \
    for (int i = 0; i < 2; i++) {                                                          \
      target[__sim::memory_offset(i, stride, origin, transpose)] = matrix.__elements[i];   \
    }                                                                                      \
  }
__SIM_MATRIX_MEMORY(device)
__SIM_MATRIX_MEMORY(threadgroup)
} // namespace metal
