"""Seeded mistakes that compile, and that a GPU would run without complaint."""

import mlx.core as mx
import pytest

from . import KernelFault, metal_kernel, quick_metal_kernel
from .launching import launch

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
SHARE = "threadgroup float t[64]; t[i] = x[i];"
HEADER = """
    float total(float v) { return simd_sum(v); }
    float at(const thread float* p, long index) { return p[index]; }
"""

# Each runs as 64 threads on 64 floats. name: (body, what the message must say)
FAULTS = {
    "load past the end": ("y[i] = x[i + 1];", "out of bounds: load .* byte 256 of `x`"),
    "load before the start": ("y[i] = x[int(i) - 1];", "out of bounds: load .* byte -4 of `x`"),
    "unused load": ("float v = x[i + 1]; y[i] = 0;", "out of bounds: load"),
    "store past the end": ("y[i + 1] = 0;", "out of bounds: store .* of `y`"),
    "vector over the end": ("y[i] = float2(*(const device packed_float2*)(x + i)).x;", "bounds"),
    "threadgroup overrun": (
        "threadgroup float a[63], b[64]; threadgroup float* p = a; p[i] = 0;",
        "out of bounds: store .* of `a`",
    ),
    "local array overrun": ("float a[4] = {}; y[i] = a[i % 5];", "out of bounds: array index 4"),
    "thread pointer overrun": ("float a[4] = {i * 1.0f}; y[i] = at(a, i % 5);", "thread pointer"),
    "vector component": ("y[i] = float2(1)[i % 3];", "out of bounds: component 2"),
    "wild thread pointer": ("y[i] = *(thread float*)ulong(x[i] + 8);", "crash"),
    "huge local array": ("float a[100000]; a[i] = 1; y[i] = a[uint(x[i])];", "crash"),
    "misaligned load": ("float4 v = *(const device float4*)(x + 1); y[i] = v.x;", "misaligned"),
    "misaligned store": ("*(device float2*)(y + 1) = float2(0);", "misaligned: store"),
    "store to an input": ("((device float*)x)[i] = 0;", "store to the input `x`"),
    "unwritten output": ("if (i != 5) y[i] = 0;", r"unwritten .* 1 of 64 in `y`, first at \[5\]"),
    "SIMD call in a branch": ("y[i] = i % 2 ? simd_sum(x[i]) : 0;", "divergent SIMD call"),
    "helper in two branches": ("y[i] = i % 2 ? total(1) : total(2);", "divergent SIMD call"),
    "return before a matrix product": (
        "if (i == 9) return; simdgroup_float8x8 m(1); simdgroup_multiply(m, m, m);",
        "divergent SIMD call: thread 9 .* returned",
    ),
    "return before a barrier": (f"if (i >= 32) return; {BARRIER}", "divergent barrier"),
    "two barriers": (f"if (i < 32) {{ {BARRIER} }} else {{ {BARRIER} }}", "divergent barrier"),
    "division by zero": ("y[i] = 7 / i;", "division by zero"),
    "shift too far": ("y[i] = 1u << i;", "shift out of range: by 32"),
}

RACES = {
    "no barrier after a write": f"{SHARE} y[i] = t[63 - i];",
    "no barrier before a rewrite": f"{SHARE} {BARRIER} y[i] = t[63 - i]; t[i] = 0;",
    "no barrier within a SIMD group": f"{SHARE} y[i] = t[i ^ 1];",
    "too narrow a barrier": f"{SHARE} simdgroup_barrier(mem_flags::mem_none); y[i] = t[63 - i];",
    "no barrier before a matrix load": (
        f"{SHARE} simdgroup_float8x8 m; simdgroup_load(m, t + i / 32 * 32, 0);"
        "y[i] = m.thread_elements()[0];"
    ),
    "two writers": "y[i] = 0; y[0] = i;",
    "unset threadgroup memory": "threadgroup float t[64]; y[i] = t[i];",
    "output read before it is written": "y[i] += 1;",
    "shuffle from no lane": "y[i] = simd_shuffle(x[i], 32);",
}


@pytest.mark.parametrize("factory", [metal_kernel, quick_metal_kernel], ids=["thorough", "quick"])
@pytest.mark.parametrize(("body", "message"), FAULTS.values(), ids=FAULTS)
def test_fault_is_caught(body, message, factory):
    with pytest.raises(KernelFault, match=message):
        launch(body, header=HEADER, threads=64, factory=factory)


@pytest.mark.parametrize("body", RACES.values(), ids=RACES)
def test_race_is_caught(body):
    with pytest.raises(KernelFault, match="race, missing barrier or read of unset memory"):
        launch(body, threads=64)


def test_race_between_threadgroups_is_caught():
    with pytest.raises(KernelFault, match="race"):
        launch("y[0] = i;", threads=4, group=1, shape=(1,))


def test_fault_names_the_thread_and_the_line():
    with pytest.raises(
        KernelFault, match=r"thread \(31, 0, 0\)\n  line \d+: y\[i\] = x\[i \+ 1\];"
    ):
        launch("y[i] = 0;\ny[i] = x[i + 1];\ny[i] = 1;")


def test_slice_keeps_its_misalignment():
    body = "{0} v = ((const device {0}*)x)[i]; y[i] = v.x;"
    whole = mx.arange(132).astype(mx.bfloat16)
    assert launch(body.format("vec<T, 4>"), whole[4:])[0] == 4
    assert launch(body.format("packed_vec<T, 4>"), whole[1:])[0] == 1
    with pytest.raises(KernelFault, match="misaligned"):
        launch(body.format("vec<T, 4>"), whole[1:])


def test_matrix_needs_a_full_simd_group():
    with pytest.raises(KernelFault, match="needs 32 lanes, not 16"):
        launch("simdgroup_float8x8 m(1); simdgroup_multiply(m, m, m);", threads=16)


def test_unset_local_reads_as_nan():
    assert mx.isnan(launch("float sum; sum += x[i]; y[i] = sum;")).all()


def test_endless_loop_is_stopped_and_the_next_launch_runs():
    class Impatient(metal_kernel):
        loop_limit = 10_000

    with pytest.raises(KernelFault, match="endless loop"):
        launch("for (uint j = 1; j != 0; j += 2) y[i] = j;", factory=Impatient)
    assert launch("y[i] = simd_sum(x[i]);").tolist() == [496] * 32
