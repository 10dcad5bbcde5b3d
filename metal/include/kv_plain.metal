// Keys and values in the model's own type. kv_quantized.metal has the same three functions.

inline float spread(float value, int) { return value; }

template <typename T>
inline void store_entry(device T* row, int i, float value, int, int) {
  row[i] = T(value);
}

template <typename T>
inline float4 stored_four(const device T* row, int i, int, int) {
  return load_four(row + i);
}
