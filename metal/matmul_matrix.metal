// y = x @ weight.T for up to 8 rows at once, reading and unpacking each weight once.
//
// Threadgroup (i, j) takes 8 * TILES pairs of matrix rows and rows 8j to 8j + 7 of x. Each of its
// 8 SIMD groups walks one slice (see product.metal). Weights are the left operand: a tile's row
// is a matrix row, and each of its four lanes holds one run. Rows of x are the right operand's
// columns. Indices past an edge are clamped, since every lane must reach every multiply.

const int rows = x_shape[0];
const int inputs = x_shape[1];
const int outputs = weight_shape[0];
const int runs = inputs / RUN;
const int pairs = (outputs + 1) / 2;
const int first_pair = int(threadgroup_position_in_grid.x) * 8 * TILES;
const int first_row = int(threadgroup_position_in_grid.y) * 8;
const int slice = int(simdgroup_index_in_threadgroup);
const int tile_row = tile_row_of(int(thread_index_in_simdgroup));
const int tile_column = tile_column_of(int(thread_index_in_simdgroup));

// Tile 2t + side holds that side of the t-th eight pairs.
size_t row_starts[2 * TILES];
float2 sums[2 * TILES];
UNROLL
for (int tile = 0; tile < 2 * TILES; tile++) {
  const int output = first_pair + tile / 2 * 8 + tile_row + tile % 2 * pairs;
  row_starts[tile] = size_t(min(output, outputs - 1)) * size_t(runs);
  sums[tile] = float2(0.0f);
}
const auto x_even = x + size_t(min(first_row + tile_column, rows - 1)) * size_t(inputs);
const auto x_odd = x + size_t(min(first_row + tile_column + 1, rows - 1)) * size_t(inputs);

for (int block = slice * BLOCK_RUNS; block < runs; block += SLICES * BLOCK_RUNS) {
  WeightRun<S, BITS> held[2 * TILES];
  UNROLL
  for (int tile = 0; tile < 2 * TILES; tile++) {
    held[tile] = load_run<S, BITS, GROUP>(weight, scales, biases, row_starts[tile], block,
                                          tile_column / 2, runs);
  }

  const int first_input = min(block + tile_row / 2, runs - 1) * RUN + tile_row % 2 * 4;
  UNROLL
  for (int octet = 0; octet < 4; octet++) {
    const float4 even = load_four(x_even + first_input + 8 * octet);
    const float4 odd = load_four(x_odd + first_input + 8 * octet);
    UNROLL
    for (int place = 0; place < 4; place++) {
      const float2 right = float2(even[place], odd[place]);
      UNROLL
      for (int tile = 0; tile < 2 * TILES; tile++) {
        sums[tile] = tile_multiply_add(two_weights(held[tile], octet, place), right, sums[tile]);
      }
    }
  }
}

// The slices meet in threadgroup memory, and one thread finishes each (row, pair).
threadgroup float2 shares[SLICES][8][8 * TILES];
UNROLL
for (int t = 0; t < TILES; t++) {
  shares[slice][tile_column][8 * t + tile_row] = float2(sums[2 * t].x, sums[2 * t + 1].x);
  shares[slice][tile_column + 1][8 * t + tile_row] = float2(sums[2 * t].y, sums[2 * t + 1].y);
}
threadgroup_barrier(mem_flags::mem_threadgroup);

const int row = int(thread_index_in_threadgroup) / (8 * TILES);
const int pair = int(thread_index_in_threadgroup) % (8 * TILES);
if (row < 8 && first_row + row < rows && first_pair + pair < pairs) {
  float2 twos[4];
  UNROLL
  for (int i = 0; i < 4; i++) {
    twos[i] = float2(shares[2 * i][row][pair]) + float2(shares[2 * i + 1][row][pair]);
  }
  const float2 total = (twos[0] + twos[1]) + (twos[2] + twos[3]);
  finish_pair(total, first_row + row, first_pair + pair, outputs, options, bias, residual, y);
}
