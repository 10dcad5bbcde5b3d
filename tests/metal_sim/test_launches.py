"""The contract of `mx.fast.metal_kernel`, recording, and the cache."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

from . import Launch, build, cache, metal_kernel, quick_metal_kernel, record_launches, toolchain
from .launching import launch


def test_grid_counts_threads_and_edge_groups_are_smaller():
    source = """
        uint3 at = thread_position_in_grid;
        device uint* out = y + ((at.z * threads_per_grid.y + at.y) * threads_per_grid.x + at.x) * 3;
        out[0] = thread_index_in_threadgroup;
        out[1] = threads_per_threadgroup.x;
        out[2] = threadgroup_position_in_grid.y;
    """
    (y,) = metal_kernel("positions", [], ["y"], source)(
        inputs=[],
        output_shapes=[(2, 4, 5, 3)],
        output_dtypes=[mx.uint32],
        grid=(5, 4, 2),
        threadgroup=(3, 2, 8),
    )
    depth, row, column = np.indices((2, 4, 5))
    width = np.where(column < 3, 3, 2)
    index = (depth * 2 + row % 2) * width + column % 3
    np.testing.assert_array_equal(np.array(y), np.stack([index, width, row // 2], axis=-1))


def test_one_kernel_serves_changing_types_sizes_and_templates():
    kernel = metal_kernel("scale", ["x", "by"], ["y"], "y[0] = x[0] * by + N;")

    def scale(x, by, add):
        (y,) = kernel(
            inputs=[x, by],
            output_shapes=[()],
            output_dtypes=[mx.float32],
            grid=(1, 1, 1),
            threadgroup=(1, 1, 1),
            template=[("N", add)],
        )
        return y.item()

    assert scale(mx.ones(8), 3, 0) == 3
    assert scale(mx.ones(8), 3, 1) == 4
    assert scale(mx.ones(8), 0.5, 1) == 1.5
    assert scale(mx.ones(1), mx.array(2.0), 1) == 3


@pytest.mark.parametrize("copied", [True, False])
def test_strided_inputs(copied):
    body = "y[i] = x[elem_to_loc(int(i), x_shape, x_strides, x_ndim)]; y[32] = x_strides[0];"
    x = mx.arange(80).astype(mx.bfloat16).reshape(8, 10)[::-1, 2:6]
    y = launch(body, x, shape=(33,), factory=partial(metal_kernel, ensure_row_contiguous=copied))
    assert y.tolist() == [*x.flatten().tolist(), 4 if copied else -10]


def test_init_value_fills_the_output():
    y = launch("if (i == 0) y[0] = x[1];", shape=(3,), init_value=7)
    assert y.tolist() == [1, 7, 7]


def test_atomic_outputs():
    body = "atomic_fetch_add_explicit(y + i % 2, x[i], memory_order_relaxed);"
    y = launch(body, shape=(2,), init_value=0, factory=partial(metal_kernel, atomic_outputs=True))
    assert y.tolist() == [240, 256]


@pytest.mark.parametrize("factory", [metal_kernel, quick_metal_kernel], ids=["thorough", "quick"])
def test_recording_counts_each_launch_and_its_loads_once(factory):
    body = "uint4 words = ((const device uint4*)x)[i / 4]; y[i] = words.x + x[0];"
    with record_launches() as launches:
        launch(body, mx.arange(32), group=64, factory=factory)
    launch(body, mx.arange(32), factory=factory)
    bytes_loaded = {"x": 32 * (16 + 4)}
    assert launches == [Launch("sample", (32, 1, 1), (32, 1, 1), {"T": mx.int32}, bytes_loaded)]


def test_launches_from_several_threads():
    def total(value):
        return launch("y[i] = simd_sum(x[i]);", mx.array([value] * 32, mx.float32))[0].item()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(total, range(8))) == [32 * value for value in range(8)]


def test_the_same_text_is_compiled_once(monkeypatch):
    launch("y[i] = x[i];")
    monkeypatch.setattr(build, "build_kernel", lambda *_: pytest.fail("compiled again"))
    assert launch("y[i] = x[i];").tolist() == list(range(32))


def test_an_interrupted_build_leaves_nothing_in_the_cache(monkeypatch, tmp_path):
    def write_half(path):
        path.write_text("half")
        raise OSError("disk full")

    monkeypatch.setenv("METAL_SIM_CACHE", str(tmp_path))
    with pytest.raises(OSError, match="disk full"):
        cache.cached("kernel.so", write_half)
    assert list(cache.cache_folder().iterdir()) == []


@pytest.mark.parametrize("machine", toolchain.MACHINE_FLAGS)
def test_runtime_and_headers_compile_for(machine, tmp_path):
    clang = partial(toolchain.clang, "-c", folder=tmp_path, machine=machine)
    clang(*toolchain.libc_header_flags(machine), build.RUNTIME)
    clang(*toolchain.METAL_FLAGS, "-xc++", build.PRELUDE)
    assert {path.name for path in tmp_path.iterdir()} == {"runtime.o", "prelude.o"}
