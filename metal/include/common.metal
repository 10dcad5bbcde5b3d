// Helpers for every kernel.

// A multiply fuses with an add only where the source says fma, so that twins keep equal bits.
#pragma METAL fp contract(off)

#define UNROLL _Pragma("clang loop unroll(full)")
// For a loop of unknown length, so that several of its loads are in flight at once.
#define UNROLL_BY_4 _Pragma("clang loop unroll_count(4)")

// Four neighbouring values, widened. Packed types, since a slice can start at any element.
inline float4 load_four(const device float* values) {
  return float4(*(const device packed_float4*)values);
}

inline float4 load_four(const device half* values) {
  return float4(half4(*(const device packed_half4*)values));
}

inline float4 load_four(const device bfloat16_t* values) {
  const uint4 bits = uint4(ushort4(*(const device packed_ushort4*)values));
  return as_type<float4>(bits << uint4(16));
}

// Stores a result in the output's own type, or as float32 when `wide`.
template <typename T>
inline void put(device T* output, size_t index, float value, bool wide) {
  if (wide) {
    ((device float*)output)[index] = value;
  } else {
    output[index] = T(value);
  }
}

// Adds over the lanes whose numbers differ in the bits from FROM up to, but not including, TO.
// Metal does not promise simd_sum's order, so the tree is spelled out.
template <int FROM, int TO, typename V>
inline V sum_over_lanes(V value) {
  UNROLL
  for (int bit = FROM; bit < TO; bit *= 2) {
    value = value + simd_shuffle_xor(value, ushort(bit));
  }
  return value;
}

template <typename V>
inline V max_over_lanes(V value) {
  UNROLL
  for (int bit = 1; bit < 32; bit *= 2) {
    value = max(value, simd_shuffle_xor(value, ushort(bit)));
  }
  return value;
}

inline float logistic(float x) { return 1.0f / (1.0f + precise::exp(-x)); }

inline float swish(float x) { return x * logistic(x); }

// What an RMS norm multiplies `count` values by. A whole SIMD group calls it together.
template <typename Pointer>
inline float inverse_rms(Pointer values, int count, float eps, int lane) {
  float squares = 0.0f;
  for (int i = lane; i < count; i += 32) {
    squares = fma(float(values[i]), float(values[i]), squares);
  }
  return precise::rsqrt(sum_over_lanes<1, 32>(squares) / float(count) + eps);
}
