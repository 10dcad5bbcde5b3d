// Causal grouped-query attention, with the q and k norms, RoPE, cache write and output gate.
//
// A task takes up to 4 queries of one KV head and reads each key and value once for all of them.
// A query's sums are laid out by absolute position, and keys that it cannot see add exact zeros,
// so its bits never depend on its companions.
#pragma once

#include <algorithm>

#include "pool.h"
#include "tensor.h"

namespace mtp {

struct KVSpan {
  Tensor keys, values;  // [kv_heads, capacity, head_dim]
  int capacity, start, rows, first_row;
};

struct Attention {
  int heads, kv_heads, head_dim, rope_dims, window;
  bool gated;
  float scale;
  Norm q_norm, k_norm;
  Tensor qkv, out;
  const float* rope;  // [position, rope_dims]: cosines, then sines
  std::vector<KVSpan> spans;

  static constexpr int kMostDims = 512;

  void run(Pool& pool) const {
    std::vector<Task> tasks;
    for (const KVSpan& span : spans) {
      for (int row = 0; row < span.rows; ++row) append(span, row);
      const int queries = span.rows * group();
      for (int head = 0; head < kv_heads; ++head) {
        for (int first = 0; first < queries; first += kQueries) {
          tasks.push_back({&span, head, first, std::min(kQueries, queries - first)});
        }
      }
    }
    pool.run(tasks.size(), [&](int i) {
      with_constant<kQueries>(tasks[i].count, [&](auto count) {
        const Type type = tasks[i].span->keys.type;
        if (type == Type::f32) attend<count(), Type::f32>(tasks[i]);
        if (type == Type::f16) attend<count(), Type::f16>(tasks[i]);
        if (type == Type::bf16) attend<count(), Type::bf16>(tasks[i]);
      });
    });
  }

 private:
  static constexpr int kQueries = 4;
  static constexpr int kStripe = 16;      // dimensions of the output held in registers
  static constexpr int kValueBlock = 32;  // values that stay in L1 across the stripes

  // A KV head's queries are numbered row by row.
  struct Task {
    const KVSpan* span;
    int kv_head, first, count;
  };

  int group() const { return heads / kv_heads; }
  int query_stride() const { return gated ? 2 * head_dim : head_dim; }
  Tensor input_row(const KVSpan& span, int row) const {
    return qkv + size_t(span.first_row + row) * (heads * query_stride() + 2 * kv_heads * head_dim);
  }
  int oldest_visible(int position) const { return window ? std::max(0, position - window + 1) : 0; }

  void read_rotated(Tensor from, const Norm& norm, int position, float* x) const {
    from.read(x, head_dim);
    norm.apply(x, head_dim);
    const int half = rope_dims / 2;
    const float *cosine = rope + size_t(position) * rope_dims, *sine = cosine + half;
    for (int i = 0; i < half; ++i) {
      const float a = x[i], b = x[half + i];
      x[i] = a * cosine[i] - b * sine[i];
      x[half + i] = a * sine[i] + b * cosine[i];
    }
  }

  void append(const KVSpan& span, int row) const {
    const Tensor keys = input_row(span, row) + heads * query_stride();
    float x[kMostDims];
    for (int head = 0; head < kv_heads; ++head) {
      const size_t at = (size_t(head) * span.capacity + span.start + row) * head_dim;
      read_rotated(keys + head * head_dim, k_norm, span.start + row, x);
      (span.keys + at).write(x, head_dim);
      (keys + (kv_heads + head) * head_dim).read(x, head_dim);
      (span.values + at).write(x, head_dim);
    }
  }

  // The scores of kLanes keys, two keys at a time so that enough sums are in flight.
  template <int Count, Type KV>
  MTP_INLINE void score(const float (*queries)[kMostDims], Tensor keys, int first, int last,
                        float* scores, int stride) const {
    Floats sums[Count][kLanes];
    for (int j = 0; j < kLanes; j += 2) {
      Tensor pair[2];
      MTP_UNROLL for (int n = 0; n < 2; ++n) {
        pair[n] = Tensor{keys.data, KV} + size_t(std::min(first + j + n, last)) * head_dim;
      }
      Floats partial[Count][2] = {};
      for (int d = 0; d < head_dim; d += kLanes) {
        __builtin_prefetch((pair[0] + 2 * d).data + 2048);
        const Floats key[2] = {pair[0].vector(d), pair[1].vector(d)};
        MTP_UNROLL for (int q = 0; q < Count; ++q) {
          const Floats query = load<Floats>(queries[q] + d);
          MTP_UNROLL for (int n = 0; n < 2; ++n) partial[q][n] =
              fmadd(query, key[n], partial[q][n]);
        }
      }
      MTP_UNROLL for (int q = 0; q < Count; ++q) {
        MTP_UNROLL for (int n = 0; n < 2; ++n) sums[q][j + n] = partial[q][n];
      }
    }
    for (int q = 0; q < Count; ++q) store(scores + q * stride, sum_each(sums[q]) * scale);
  }

  // Turns scores into unnormalised weights, zero outside [from, to], and returns their sum.
  static float soften(float* scores, int length, int from, int to) {
    std::fill(scores, scores + from, -INFINITY);
    std::fill(scores + to + 1, scores + length, -INFINITY);
    Floats peaks = splat(-INFINITY), sums{};
    for (int j = 0; j < length; j += kLanes) peaks = larger(peaks, load<Floats>(scores + j));
    const float peak = max_lane(peaks);
    for (int j = 0; j < length; j += kLanes) {
      const Floats weights = exponential(load<Floats>(scores + j) - peak);
      store(scores + j, weights);
      sums += weights;
    }
    return sum_lanes(sums);
  }

  template <int Count, Type KV>
  MTP_INLINE void add_values(Tensor values, int count, const float* weights, int stride,
                             float (*results)[kMostDims]) const {
    constexpr int kVectors = kStripe / kLanes;
    for (int d = 0; d < head_dim; d += kStripe) {
      Floats sums[Count][kVectors];
      MTP_UNROLL for (int q = 0; q < Count; ++q) {
        MTP_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[q][v] = load<Floats>(results[q] + d + v * kLanes);
        }
      }
      for (int j = 0; j < count; ++j) {
        const Tensor value = Tensor{values.data, KV} + (size_t(j) * head_dim + d);
        __builtin_prefetch((value + kValueBlock * head_dim).data);
        MTP_UNROLL for (int q = 0; q < Count; ++q) {
          const Floats weight = splat(weights[q * stride + j]);
          MTP_UNROLL for (int v = 0; v < kVectors; ++v) {
            sums[q][v] = fmadd(weight, value.vector(v * kLanes), sums[q][v]);
          }
        }
      }
      MTP_UNROLL for (int q = 0; q < Count; ++q) {
        MTP_UNROLL for (int v = 0; v < kVectors; ++v)
            store(results[q] + d + v * kLanes, sums[q][v]);
      }
    }
  }

  template <int Count, Type KV>
  void attend(const Task& task) const {
    const KVSpan& span = *task.span;
    alignas(64) float queries[Count][kMostDims], results[Count][kMostDims];
    int rows[Count], head[Count];
    for (int q = 0; q < Count; ++q) {
      rows[q] = (task.first + q) / group();
      head[q] = task.kv_head * group() + (task.first + q) % group();
      read_rotated(input_row(span, rows[q]) + head[q] * query_stride(), q_norm,
                   span.start + rows[q], queries[q]);
      std::fill_n(results[q], head_dim, 0.0f);
    }

    const int begin = oldest_visible(span.start + rows[0]) / kLanes * kLanes;
    const int last = span.start + rows[Count - 1];
    const int length = ceil_div(last + 1 - begin, kLanes) * kLanes;
    const size_t base = size_t(task.kv_head) * span.capacity * head_dim;
    static thread_local Scratch<float> scratch;
    float* scores = scratch.reserve(size_t(Count) * length);
    for (int j = 0; j < length; j += kLanes) {
      score<Count, KV>(queries, span.keys + base, begin + j, last, scores + j, length);
    }

    float totals[Count];
    for (int q = 0; q < Count; ++q) {
      const int position = span.start + rows[q];
      totals[q] =
          soften(scores + q * length, length, oldest_visible(position) - begin, position - begin);
    }
    for (int j = begin; j <= last; j += kValueBlock) {
      add_values<Count, KV>(span.values + (base + size_t(j) * head_dim),
                            std::min(kValueBlock, last + 1 - j), scores + j - begin, length,
                            results);
    }

    for (int q = 0; q < Count; ++q) {
      const Tensor gate = input_row(span, rows[q]) + (head[q] * query_stride() + head_dim);
      for (int d = 0; d < head_dim; d += kLanes) {
        const Floats result = load<Floats>(results[q] + d) / totals[q];
        store(results[q] + d, gated ? result * sigmoid(gate.vector(d)) : result);
      }
      (out + (size_t(span.first_row + rows[q]) * heads + head[q]) * head_dim)
          .write(results[q], head_dim);
    }
  }
};

}  // namespace mtp
