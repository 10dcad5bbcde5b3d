// Barriers and SIMD-group functions. Each lane posts a value, waits for the rest, reads theirs.
#pragma once
#pragma clang system_header

namespace __sim {
template <class T>
struct lane_values {
  const __sim_table* table;

  // A lane that does not exist has an undefined value: poison, which changes from run to run.
  __SIM_FUNC T operator[](uint lane) const {
    T value;
    if (lane < __sim_lane_count) {
      __builtin_memcpy(&value, table->slots[lane], sizeof(T));
    } else {
      __builtin_memset(&value, __sim_poison, sizeof(T));
    }
    return value;
  }
};

template <class T>
__SIM_FUNC lane_values<T> exchange(T value) {
  static_assert(sizeof(T) <= __SIM_SLOT_BYTES);
  __builtin_memcpy(__sim_outbox->slots[__sim_lane], &value, sizeof(T));
  return {__sim_meet_simdgroup()};
}

// MLX's preamble reduces a bfloat in float.
template <class T>
using reduced_as = metal::conditional_t<one_of<T, bfloat>, float, T>;

// Metal reduces neither 64-bit integers, nor bools, nor vectors of bfloat.
template <class T>
concept reducible = one_of<T, bfloat> ||
    one_of<element<T>, float, half, int, uint, short, ushort, int8_t, uchar>;
} // namespace __sim

namespace metal {
enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2, mem_texture = 4 };

__SIM_FUNC constexpr mem_flags operator|(mem_flags a, mem_flags b) {
  return mem_flags(int(a) | int(b));
}

__SIM_FUNC void threadgroup_barrier(mem_flags) { __sim_meet_threadgroup(); }
__SIM_FUNC void simdgroup_barrier(mem_flags) { __sim_meet_simdgroup(); }

#define __SIM_SHUFFLE(NAME, SOURCE)               \
  template <class T>                              \
    requires __sim::scalar<T> || __sim::vector<T> \
  __SIM_FUNC T NAME(T value, ushort operand) {    \
    uint lane = __sim_lane;                       \
    return __sim::exchange(value)[SOURCE];        \
  }
__SIM_SHUFFLE(simd_shuffle, operand)
__SIM_SHUFFLE(simd_broadcast, operand)
__SIM_SHUFFLE(simd_shuffle_xor, lane ^ operand)
__SIM_SHUFFLE(simd_shuffle_up, lane >= operand ? lane - operand : lane)
__SIM_SHUFFLE(simd_shuffle_down, lane + operand < __SIM_LANES ? lane + operand : lane)
__SIM_SHUFFLE(simd_shuffle_rotate_up, (lane - operand) % __SIM_LANES)
__SIM_SHUFFLE(simd_shuffle_rotate_down, (lane + operand) % __SIM_LANES)

template <class T>
__SIM_FUNC T simd_broadcast_first(T value) {
  return simd_broadcast(value, 0);
}

// Pairs neighbours first, which gives the bits of a butterfly over xor 1, 2, 4, 8 and 16.
#define __SIM_REDUCTION(NAME, COMBINED)                               \
  template <__sim::reducible T>                                       \
  inline __attribute__((nodebug)) T NAME(T value) {                   \
    auto values = __sim::exchange(value);                             \
    uint count = __sim_lane_count;                                    \
    [[clang::uninitialized]] __sim::reduced_as<T> partial[__SIM_LANES]; \
    for (uint i = 0; i < count; i++) partial[i] = values[i];          \
    for (uint step = 1; step < count; step *= 2) {                    \
      for (uint i = 0; i + step < count; i += 2 * step) {             \
        auto a = partial[i], b = partial[i + step];                   \
        partial[i] = COMBINED;                                        \
      }                                                               \
    }                                                                 \
    return T(partial[0]);                                             \
  }
__SIM_REDUCTION(simd_sum, a + b)
__SIM_REDUCTION(simd_product, a * b)
__SIM_REDUCTION(simd_max, max(a, b))
__SIM_REDUCTION(simd_min, min(a, b))
__SIM_REDUCTION(simd_and, a & b)
__SIM_REDUCTION(simd_or, a | b)
__SIM_REDUCTION(simd_xor, a ^ b)

#define __SIM_PREFIX_SUM(NAME, END)                      \
  template <__sim::reducible T>                          \
  __SIM_FUNC T NAME(T value) {                           \
    auto values = __sim::exchange(value);                \
    __sim::reduced_as<T> sum = 0;                        \
    for (uint i = 0; i < END; i++) sum += values[i];     \
    return T(sum);                                       \
  }
__SIM_PREFIX_SUM(simd_prefix_exclusive_sum, __sim_lane)
__SIM_PREFIX_SUM(simd_prefix_inclusive_sum, __sim_lane + 1)

__SIM_FUNC bool simd_any(bool flag) { return simd_or(uint(flag)); }
__SIM_FUNC bool simd_all(bool flag) { return simd_and(uint(flag)); }
__SIM_FUNC bool simd_is_first() { return __sim_lane == 0; }
} // namespace metal
