// Unquantized weights of type S, behind the same three names as affine.metal.

template <typename S, int BITS>
struct WeightRun {
  const device S* weights;
  bool live;
};

template <typename S, int BITS, int GROUP, typename Pointer>
inline WeightRun<S, BITS> load_run(const device S* weight, Pointer, Pointer, size_t row_start,
                                   int block, int r, int runs) {
  WeightRun<S, BITS> run;
  run.weights = weight + (row_start + size_t(min(block + r, runs - 1))) * 32;
  run.live = block + r < runs;
  return run;
}

template <typename S, int BITS>
inline float2 two_weights(const thread WeightRun<S, BITS>& run, int octet, int place) {
  const device S* first = run.weights + 8 * octet + place;
  const float2 weights = float2(float(first[0]), float(first[4]));
  return run.live ? weights : float2(0.0f);
}
