// y = x @ weight.T one row at a time: the twin of matmul_matrix.metal, with the same bits.
//
// Thread (i, j) walks slice i % 8 (see product.metal) of the pair i / 8, for row j of x. So eight
// neighbouring lanes read eight neighbouring blocks, and both matrix rows share each read of x.

const int inputs = x_shape[1];
const int outputs = weight_shape[0];
const int runs = inputs / RUN;
const int pairs = (outputs + 1) / 2;
const int slice = int(thread_position_in_grid.x) % SLICES;
const int pair = int(thread_position_in_grid.x) / SLICES;
const int row = int(thread_position_in_grid.y);

const auto x_row = x + size_t(row) * size_t(inputs);
size_t row_starts[2];
float sums[2];
UNROLL
for (int side = 0; side < 2; side++) {
  row_starts[side] = size_t(min(pair + side * pairs, outputs - 1)) * size_t(runs);
  sums[side] = 0.0f;
}

for (int block = slice * BLOCK_RUNS; block < runs; block += SLICES * BLOCK_RUNS) {
  WeightRun<S, BITS> held[2][BLOCK_RUNS];
  UNROLL
  for (int side = 0; side < 2; side++) {
    UNROLL
    for (int r = 0; r < BLOCK_RUNS; r++) {
      held[side][r] =
          load_run<S, BITS, GROUP>(weight, scales, biases, row_starts[side], block, r, runs);
    }
  }

  UNROLL
  for (int octet = 0; octet < 4; octet++) {
    float4 front[BLOCK_RUNS];
    float4 back[BLOCK_RUNS];
    UNROLL
    for (int r = 0; r < BLOCK_RUNS; r++) {
      const int first_input = min(block + r, runs - 1) * RUN + 8 * octet;
      front[r] = load_four(x_row + first_input);
      back[r] = load_four(x_row + first_input + 4);
    }
    UNROLL
    for (int place = 0; place < 4; place++) {
      UNROLL
      for (int r = 0; r < BLOCK_RUNS; r++) {
        UNROLL
        for (int side = 0; side < 2; side++) {
          const float2 two = two_weights(held[side][r], octet, place);
          sums[side] = fma(two.y, back[r][place], fma(two.x, front[r][place], sums[side]));
        }
      }
    }
  }
}

const float2 total = sum_over_lanes<1, SLICES>(float2(sums[0], sums[1]));
if (slice == 0 && pair < pairs) {
  finish_pair(total, row, pair, outputs, options, bias, residual, y);
}
