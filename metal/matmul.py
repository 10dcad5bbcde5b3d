"""Launches the matmul kernels."""

from typing import Protocol

import mlx.core as mx

from mlx_mtp.metal.library import Library, Result, Source, ceil_div, integers, unused

# The variants, which all give the same bits, and the tiles of 8 pairs that a threadgroup takes.
VARIANTS = {"scalar": 0, "matrix 16": 1, "matrix 32": 2}

_RUN = 32
_SLICES = 8
_SCALAR_THREADS = 64
_MATRIX_THREADS = 256
_INPUTS = "x weight scales biases bias residual options"


class Weights(Protocol):
    """A matrix, [outputs, inputs], in MLX's affine layout or else with no `scales`."""

    @property
    def weight(self) -> mx.array: ...
    @property
    def scales(self) -> mx.array | None: ...
    @property
    def biases(self) -> mx.array | None: ...
    @property
    def bias(self) -> mx.array | None: ...
    @property
    def bits(self) -> int: ...
    @property
    def group_size(self) -> int: ...


def handles(inputs: int, stored_elements: int) -> bool:
    # MLX would pass fewer than 8 elements in another address space.
    return inputs % _RUN == 0 and stored_elements >= 8


def matmul(
    library: Library,
    variant: str,
    x: mx.array,
    matrix: Weights,
    swiglu: bool = False,
    residual: mx.array | None = None,
    dtype: mx.Dtype | None = None,
) -> mx.array:
    """`x @ matrix.T + bias`, then SwiGLU, then `+ residual`."""
    weight, scales, bias = matrix.weight, matrix.scales, matrix.bias
    rows, outputs = x.shape[0], weight.shape[0]
    pairs = ceil_div(outputs, 2)
    result = Result(x.dtype, dtype or x.dtype)
    absent = unused(x.dtype)

    # Sizes stay out of the template: Apple's compiler has miscompiled an unrolled loop over them.
    template = [
        ("S", (weight if scales is None else scales).dtype),
        ("BITS", matrix.bits),
        ("GROUP", matrix.group_size),
    ]
    helpers = ("product", "unquantized" if scales is None else "affine")
    if tiles := VARIANTS[variant]:
        source = Source("matmul_matrix", _INPUTS, "y", (*helpers, "tiles"))
        template.append(("TILES", tiles))
        threads = _MATRIX_THREADS
        grid = (ceil_div(pairs, 8 * tiles) * threads, ceil_div(rows, 8), 1)
    else:
        source = Source("matmul_scalar", _INPUTS, "y", helpers)
        threads = _SCALAR_THREADS
        grid = (ceil_div(pairs * _SLICES, threads) * threads, rows, 1)

    (y,) = library[source](
        inputs=[
            x,
            weight,
            absent if scales is None else scales,
            absent if scales is None else matrix.biases,
            absent if bias is None else bias,
            absent if residual is None else residual,
            integers(bias is not None, swiglu, residual is not None, result.is_wide),
        ],
        template=template,
        output_shapes=[result.shape(rows, pairs if swiglu else outputs)],
        output_dtypes=[result.own],
        grid=grid,
        threadgroup=(threads, 1, 1),
    )
    return result.read(y)
