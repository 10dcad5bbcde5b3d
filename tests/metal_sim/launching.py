"""A short way for the simulator's own tests to launch a kernel from `x` to `y`."""

import mlx.core as mx

from . import metal_kernel


def launch(
    body: str,
    x: mx.array | None = None,
    *,
    header: str = "",
    threads: int = 32,
    group: int | None = None,
    shape: tuple[int, ...] | None = None,
    dtype: mx.Dtype = mx.float32,
    factory=metal_kernel,
    **call_arguments,
) -> mx.array:
    """In `body`, `i` is the thread's index and `T` the type of `x`. By default `x[i]` is `i`."""
    x = mx.arange(threads, dtype=mx.float32) if x is None else x
    source = f"uint i = thread_position_in_grid.x;\n{body}"
    kernel = factory("sample", ["x"], ["y"], source, header=header + "\n")
    (y,) = kernel(
        inputs=[x],
        output_shapes=[shape or (threads,)],
        output_dtypes=[dtype],
        grid=(threads, 1, 1),
        threadgroup=(group or threads, 1, 1),
        template=[("T", x.dtype)],
        **call_arguments,
    )
    return y
