// 8x8 SIMD-group matrices. A lane holds two neighbours in one row, as MLX's own kernels assume.

inline int tile_row_of(int lane) { return ((lane >> 1) & 3) | ((lane >> 2) & 4); }

inline int tile_column_of(int lane) { return ((lane & 1) << 1) | ((lane >> 1) & 4); }

// `left @ right + sums`, each given as this lane's two elements.
inline float2 tile_multiply_add(float2 left, float2 right, float2 sums) {
  simdgroup_float8x8 a, b, c, result;
  reinterpret_cast<thread float2&>(a.thread_elements()) = left;
  reinterpret_cast<thread float2&>(b.thread_elements()) = right;
  reinterpret_cast<thread float2&>(c.thread_elements()) = sums;
  simdgroup_multiply_accumulate(result, a, b, c);
  return reinterpret_cast<thread float2&>(result.thread_elements());
}
