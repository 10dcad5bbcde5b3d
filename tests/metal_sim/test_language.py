"""Types, vectors and math give Metal's results."""

import mlx.core as mx
import numpy as np
import pytest

from .launching import launch

FLOAT_TYPES = [mx.float32, mx.float16, mx.bfloat16]

MATH = {
    "exp(v)": np.exp,
    "fast::exp2(v)": np.exp2,
    "metal::precise::log(v)": np.log,
    "log1p(v)": np.log1p,
    "precise::rsqrt(v)": lambda v: v**-0.5,
    "tanh(v)": np.tanh,
    "fma(v, v, v)": lambda v: v * v + v,
    "fma(float(v), 2.0, 1.0)": lambda v: 2 * v + 1,
    "max(v, T(1))": lambda v: np.maximum(v, 1),
    "abs(-v)": np.abs,
    "select(v, T(0), v > 1)": lambda v: np.where(v > 1, 0, v),
    "isinf(Limits<T>::min) * v": lambda v: v,
}

# expression: value
EXPRESSIONS = {
    "sizeof(1.0) + sizeof(1e3) + sizeof(.5h) + sizeof(2.0bf)": 12,
    "sizeof(float3) + sizeof(packed_float3) + alignof(half4) + alignof(packed_half4)": 38,
    "float4(uint4(1, 2, 3, 4)).w": 4,
    "float4(float2(1, 2), 3, 4).zw.x": 3,
    "dot(float4(1, 2, 3, 4), 2 * float4(half4(1.5h)) - 1)": 20,
    "((uint2(0x21, 0x43) >> 4) & 0xF).y": 4,
    "fma(float2(1, 2), float2(3), float2(4, 5))[1]": 11,
    "all(int2(1, 2) < 3) + any(-int2(1, 2) > 0)": 1,
    "as_type<float>(0x40400000u)": 3,
    "as_type<half2>(0x40003C00u).y": 2,
    "as_type<uint>(ushort2(1, 1))": 65537,
    "extract_bits(0xABCDu, 4, 8)": 0xBC,
    "bfloat2(half2(x[3])).x": 3,
    "Limits<short>::min + numeric_limits<uchar>::max()": -32513,
    "ceildiv(7, 2)": 4,
    # Only the fused form keeps the low bit of the product.
    "(x[1] + 0x1p-12f) * (x[1] + 0x1p-12f) - (1 + 0x1p-11f)": 0,
    "fma(x[1] + 0x1p-12f, x[1] + 0x1p-12f, -(1 + 0x1p-11f))": 2**-24,
}


def test_expressions():
    body = "\n".join(f"y[{index}] = {code};" for index, code in enumerate(EXPRESSIONS))
    y = launch(body, mx.arange(8.0), threads=1, shape=(len(EXPRESSIONS),))
    assert dict(zip(EXPRESSIONS, y.tolist(), strict=True)) == EXPRESSIONS


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_math(dtype):
    x = mx.linspace(0.01, 3, 32).astype(dtype)
    rows = (f"y[{row} * 32 + i] = {code};" for row, code in enumerate(MATH))
    y = launch("T v = x[i];" + "\n".join(rows), x, shape=(len(MATH), 32))
    expected = [function(np.array(x.tolist())) for function in MATH.values()]
    np.testing.assert_allclose(np.array(y), expected, rtol=2 * mx.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_arithmetic_rounds_at_every_step(dtype):
    x = mx.random.normal((256,), key=mx.random.key(0)).astype(dtype)
    y = launch("y[i] = x[i] * x[i] + x[i] - T(0.3f);", x, threads=256, dtype=dtype)
    assert mx.array_equal(y, x * x + x - mx.array(0.3).astype(dtype))


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_vectors_move_through_every_address_space(dtype):
    body = """
        using V = vec<T, 4>;
        threadgroup V staged[32];
        staged[i] = ((const device packed_vec<T, 4>*)x)[i];
        staged[i] += V(T(1));
        staged[i][0] = staged[i].y;
        simdgroup_barrier(mem_flags::mem_threadgroup);
        V mirrored;
        mirrored = staged[31 - i];
        float4 wide = float4(mirrored);
        wide *= SCALE;
        ((device V*)y)[i] = static_cast<V>(wide);
    """
    x = mx.arange(128).astype(dtype).reshape(32, 4)
    header = "constant float4 SCALE = float4(1, 2, 4, 8);"
    y = launch(body, x, header=header, shape=x.shape, dtype=dtype)
    assert mx.array_equal(y, (x[::-1, [1, 1, 2, 3]] + 1) * mx.array([1, 2, 4, 8]))
