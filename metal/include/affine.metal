// Weights in MLX's affine format: `scale * code + bias`, with the codes as one stream of bits.
// A run of 32 codes fills exactly BITS words and lies within one group. S is the scales' type.

template <typename S, int BITS>
struct WeightRun {
  uint words[BITS];
  float scale;
  float bias;
};

// Run `block + r` of the matrix row that starts at run `row_start`. Past its end, zeros.
template <typename S, int BITS, int GROUP, typename Pointer>
inline WeightRun<S, BITS> load_run(const device uint32_t* weight, Pointer scales, Pointer biases,
                                   size_t row_start, int block, int r, int runs) {
  // Clamped a group at a time, so that the compiler can see which runs share a scale.
  constexpr int GROUP_RUNS = GROUP / 32;
  const int first = block + r / GROUP_RUNS * GROUP_RUNS;
  const bool live = first < runs;
  const size_t group_start = row_start + size_t(min(first, runs - GROUP_RUNS));

  WeightRun<S, BITS> run;
  const device uint32_t* words = weight + (group_start + size_t(r % GROUP_RUNS)) * BITS;
  UNROLL
  for (int i = 0; i < BITS / 4; i++) {
    const uint4 four = uint4(*(const device packed_uint4*)(words + 4 * i));
    UNROLL
    for (int j = 0; j < 4; j++) {
      run.words[4 * i + j] = four[j];
    }
  }
  UNROLL
  for (int i = BITS / 4 * 4; i < BITS; i++) {
    run.words[i] = words[i];
  }

  const float scale = float(scales[group_start / GROUP_RUNS]);
  const float bias = float(biases[group_start / GROUP_RUNS]);
  run.scale = live ? scale : 0.0f;
  run.bias = live ? bias : 0.0f;
  // Codes are unpacked 1024 too high. With 16-bit scales, the bias has room to take that back.
  if (sizeof(S) == 2) {
    run.bias = fma(-1024.0f, run.scale, run.bias);
  }
  return run;
}

template <typename S, int BITS>
inline uint code_at(const thread WeightRun<S, BITS>& run, int index) {
  const int word = index * BITS / 32;
  const int shift = index * BITS % 32;
  uint code = run.words[word] >> shift;
  if (shift + BITS > 32) {
    code |= run.words[word + 1] << (32 - shift);
  }
  return code & ((1u << BITS) - 1u);
}

// The weights at `place` and `place + 4` of an octet.
template <typename S, int BITS>
inline float2 two_weights(const thread WeightRun<S, BITS>& run, int octet, int place) {
  uint codes;
  if (BITS == 4) {
    codes = (run.words[octet * BITS / 4] >> (4 * place)) & 0x000F000Fu;
  } else {
    codes = code_at(run, 8 * octet + place) | (code_at(run, 8 * octet + place + 4) << 16);
  }
  // Under the exponent of 1024, a float16's low bits count in ones: no integer conversion needed.
  float2 levels = float2(as_type<half2>(codes | 0x64006400u));
  if (sizeof(S) != 2) {
    levels = levels - float2(1024.0f);
  }
  return fma(levels, float2(run.scale), float2(run.bias));
}
