// The short causal convolution ahead of a gated-delta layer.

// One channel's input at `time`, counted through the `kept` rows of `window` and on into `x`.
template <typename Rows, typename Window>
inline float input_at(Rows x, Window window, int time, int channel, int kept, int channels,
                      int width) {
  if (time < kept) {
    return float(window[time * channels + channel]);
  }
  return float(x[size_t(time - kept) * size_t(width) + size_t(channel)]);
}

template <typename Rows, typename Window, typename Taps>
inline float convolve(Rows x, Window window, Taps taps, int row, int channel, int kept,
                      int channels, int width) {
  float sum = 0.0f;
  for (int tap = 0; tap <= kept; tap++) {
    const float input = input_at(x, window, row + tap, channel, kept, channels, width);
    sum = fma(float(taps[tap * channels + channel]), input, sum);
  }
  return swish(sum);
}
