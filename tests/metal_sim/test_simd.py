"""SIMD groups, their matrices, and barriers."""

import mlx.core as mx
import numpy as np
import pytest

from .launching import launch

FLOAT_TYPES = [mx.float32, mx.float16, mx.bfloat16]

# With each lane's own number as `v`, the result in lane `n`.
SIMD_CALLS = {
    "simd_sum(v)": lambda n: 496,
    "simd_max(v)": lambda n: 31,
    "simd_min(v)": lambda n: 0,
    "simd_broadcast(v, 5)": lambda n: 5,
    "simd_broadcast_first(v)": lambda n: 0,
    "simd_shuffle(v, 31 - i % 32)": lambda n: 31 - n,
    "simd_shuffle_xor(v, 4)": lambda n: n ^ 4,
    "simd_shuffle_down(v, 3)": lambda n: n + 3 if n < 29 else n,
    "simd_shuffle_up(v, 3)": lambda n: n - 3 if n >= 3 else n,
    "simd_shuffle_rotate_up(v, 1)": lambda n: (n - 1) % 32,
    "simd_prefix_exclusive_sum(uint(v))": lambda n: sum(range(n)),
    "simd_sum(float2(1, v)).x": lambda n: 32,
    "simd_any(v == 7) + simd_all(v == 7)": lambda n: 1,
}


def random_matrices(count):
    return mx.random.normal((count, 8, 8), key=mx.random.key(0))


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_simd_calls(dtype):
    rows = (f"y[{row} * 64 + i] = {code};" for row, code in enumerate(SIMD_CALLS))
    x = (mx.arange(64) % 32).astype(dtype)
    y = launch("T v = x[i];" + "\n".join(rows), x, threads=64, shape=(len(SIMD_CALLS), 64))
    assert y.tolist() == [[result(n % 32) for n in range(64)] for result in SIMD_CALLS.values()]


def test_last_simd_group_may_be_partial():
    assert launch("y[i] = simd_sum(1.0f);", threads=37).tolist() == [32] * 32 + [5] * 5


def test_simd_groups_may_take_different_paths():
    y = launch("y[i] = i < 32 ? simd_min(x[i]) : simd_max(x[i]);", threads=64)
    assert y.tolist() == [0] * 32 + [63] * 32


def test_each_threadgroup_reduces_in_its_own_memory():
    body = """
        threadgroup float partial[128];
        uint own = thread_index_in_threadgroup;
        partial[own] = x[i];
        for (uint step = 64; step > 0; step /= 2) {
          threadgroup_barrier(mem_flags::mem_threadgroup);
          if (own < step) partial[own] += partial[own + step];
        }
        if (own == 0) y[threadgroup_position_in_grid.x] = partial[0];
    """
    y = launch(body, threads=384, group=128, shape=(3,))
    assert mx.array_equal(y, mx.arange(384).reshape(3, 128).sum(axis=1))


def test_lane_layout_of_a_matrix():
    body = """
        simdgroup_float8x8 m;
        simdgroup_load(m, x);
        ((device float2*)y)[i] = reinterpret_cast<thread float2&>(m.thread_elements());
    """
    y = launch(body, mx.arange(64.0), shape=(32, 2))
    for lane, elements in enumerate(y.tolist()):
        bit = [lane >> place & 1 for place in range(5)]
        row, column = bit[1] + 2 * bit[2] + 4 * bit[4], 2 * bit[0] + 4 * bit[3]
        assert elements == [8 * row + column, 8 * row + column + 1]


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_matrix_product_has_the_bits_of_an_fma_chain(dtype):
    body = """
        simdgroup_matrix<T, 8, 8> a, b;
        auto sums = make_filled_simdgroup_matrix<float, 8, 8>(0.1f);
        simdgroup_load(a, x);
        simdgroup_load(b, x + 64);
        simdgroup_multiply_accumulate(sums, a, b, sums);
        simdgroup_store(sums, y);
        for (uint at = i; at < 64; at += 32) {
          float sum = 0.1f;
          for (int k = 0; k < 8; k++) {
            sum = fma(float(x[at / 8 * 8 + k]), float(x[64 + k * 8 + at % 8]), sum);
          }
          y[64 + at] = sum;
        }
    """
    x = random_matrices(2).astype(dtype)
    product, chain = launch(body, x, shape=(2, 8, 8))
    a, b = np.array(x.tolist())
    np.testing.assert_allclose(np.array(product), a @ b + 0.1, atol=1e-5)
    assert mx.array_equal(product, chain)


def test_matrix_load_and_store_take_a_stride_an_origin_and_a_transpose():
    body = """
        threadgroup float tile[8][8];
        simdgroup_float8x8 m;
        simdgroup_load(m, x, 16, ulong2(3, 2), true);
        simdgroup_multiply(m, m, simdgroup_float8x8(2));
        simdgroup_store(m, &tile[0][0]);
        simdgroup_barrier(mem_flags::mem_threadgroup);
        simdgroup_load(m, tile[0]);
        simdgroup_store(m, y, 8);
    """
    x = random_matrices(4).reshape(16, 16)
    assert mx.array_equal(launch(body, x, shape=(8, 8)), 2 * x[2:10, 3:11].T)
