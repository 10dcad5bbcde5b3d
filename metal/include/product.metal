// The arithmetic that both matmul kernels follow, which gives them the same bits.
//
// A row of inputs is cut into runs of 32. Four runs are a block, and blocks are dealt in turn to
// 8 slices. A slice is one chain of fma. Within a block the chain goes through
//
//   each octet of a run (4) > each place in the octet's first half (4) > each run (4)
//
// and takes the input at that place, then the one four further on. The slices add up as a tree.
//
// Matrix rows go in pairs, one from each half of the matrix, which is what SwiGLU combines.

constant constexpr int RUN = 32;
constant constexpr int BLOCK_RUNS = 4;
constant constexpr int SLICES = 8;

// Finishes one pair for one row of x: bias, then SwiGLU, then the residual.
template <typename T, typename BiasPointer, typename ResidualPointer>
inline void finish_pair(float2 sums, int row, int pair, int outputs, const constant int* options,
                        BiasPointer bias, ResidualPointer residual, device T* y) {
  const bool has_bias = options[0] != 0;
  const bool swiglu = options[1] != 0;
  const bool has_residual = options[2] != 0;
  const bool wide = options[3] != 0;
  const int pairs = (outputs + 1) / 2;
  if (has_bias) {
    sums = sums + float2(float(bias[pair]), float(bias[min(pair + pairs, outputs - 1)]));
  }
  const int width = swiglu ? pairs : outputs;
  if (swiglu) {
    sums.x = swish(sums.x) * sums.y;
  }
  UNROLL
  for (int side = 0; side < 2; side++) {
    const int column = pair + side * pairs;
    if (column < width) {
      const size_t index = size_t(row) * size_t(width) + size_t(column);
      float value = sums[side];
      if (has_residual) {
        value = value + float(residual[index]);
      }
      put(y, index, value, wide);
    }
  }
}
