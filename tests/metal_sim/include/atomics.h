// Atomics. Only one thread runs at a time, so plain reads and writes serve.
#pragma once
#pragma clang system_header

namespace metal {
enum memory_order { memory_order_relaxed };

template <__sim::one_of<int, uint, float> T>
struct atomic {
  T __value;
};
using atomic_int = atomic<int>;
using atomic_uint = atomic<uint>;
using atomic_float = atomic<float>;

template <class Atomic>
__SIM_FUNC auto atomic_load_explicit(Atomic* object, memory_order) {
  return object->__value;
}

template <class Atomic, class T>
__SIM_FUNC void atomic_store_explicit(Atomic* object, T value, memory_order) {
  object->__value = value;
}

#define __SIM_ATOMIC_UPDATE(NAME, UPDATED)                          \
  template <class Atomic, class T>                                  \
  __SIM_FUNC auto NAME(Atomic* object, T operand, memory_order) {   \
    auto old = object->__value;                                     \
    decltype(old) value = operand;                                  \
    object->__value = UPDATED;                                      \
    return old;                                                     \
  }
__SIM_ATOMIC_UPDATE(atomic_fetch_add_explicit, old + value)
__SIM_ATOMIC_UPDATE(atomic_fetch_max_explicit, max(old, value))
__SIM_ATOMIC_UPDATE(atomic_fetch_min_explicit, min(old, value))
} // namespace metal
