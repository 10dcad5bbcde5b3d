"""Launches the attention kernels: rotate, append to the cache, attend by chunks, merge."""

from typing import NamedTuple

import mlx.core as mx

from mlx_mtp.metal.library import (
    SIMD_WIDTH,
    Library,
    Result,
    Source,
    ceil_div,
    floats,
    integers,
    unused,
)

# The keys in a chunk, and the threads that take it.
CHUNK = 256
_QUERIES_AT_ONCE = 4


class _Sources(NamedTuple):
    rotate: Source
    chunks: Source
    merge: Source


def _sources(*helpers: str) -> _Sources:
    rotate_inputs = "qkv turns q_gain k_gain eps sizes span"
    return _Sources(
        Source("attention_rotate", rotate_inputs, "queries keys values", helpers),
        Source("attention_chunks", "queries keys values scale span", "partials", helpers),
        Source("attention_merge", "partials qkv sizes span", "y", helpers),
    )


_PLAIN, _QUANTIZED = _sources("kv_plain"), _sources("kv_quantized")


class AttentionLayer(NamedTuple):
    """`turns` is float32 [positions, rotated dimensions]. A norm is a gain and an epsilon."""

    heads: int
    head_dim: int
    scale: float
    turns: mx.array
    q_norm: tuple[mx.array, float] | None
    k_norm: tuple[mx.array, float] | None
    gated: bool
    window: int
    appends: bool
    kv_bits: int


def handles(head_dim: int) -> bool:
    return head_dim % 4 == 0 and 8 <= head_dim <= 512


def attention(
    library: Library,
    qkv: mx.array,
    layer: AttentionLayer,
    keys: mx.array,
    values: mx.array,
    start: int,
    dtype: mx.Dtype | None = None,
) -> mx.array:
    """Attend from one sequence's rows, which are written into `keys` and `values` at `start`."""
    rows, heads, dim = qkv.shape[0], layer.heads, layer.head_dim
    kv_heads, _, pitch = keys.shape
    sources = _QUANTIZED if layer.kv_bits else _PLAIN
    form = [("PITCH", pitch), ("BITS", layer.kv_bits)]
    result = Result(qkv.dtype, dtype or qkv.dtype)
    is_normed = layer.q_norm is not None and layer.k_norm is not None
    q_gain, q_eps = layer.q_norm or (unused(qkv.dtype), 1.0)
    k_gain, k_eps = layer.k_norm or (unused(qkv.dtype), 1.0)
    first_chunk = max(start + 1 - layer.window, 0) // CHUNK if layer.window else 0
    chunks = ceil_div(start + rows, CHUNK) - first_chunk
    query_pitch = 2 * dim if layer.gated else dim
    sizes = integers(heads, kv_heads, dim, query_pitch, is_normed, result.is_wide)
    span = integers(start, layer.window, first_chunk, chunks)

    queries, new_keys, new_values = library[sources.rotate](
        inputs=[qkv, layer.turns, q_gain, k_gain, floats(q_eps, k_eps), sizes, span],
        template=form,
        output_shapes=[(rows, heads, dim), (kv_heads, rows, pitch), (kv_heads, rows, pitch)],
        output_dtypes=[mx.float32, keys.dtype, keys.dtype],
        grid=(SIMD_WIDTH, heads + 2 * kv_heads, rows),
        threadgroup=(SIMD_WIDTH, 1, 1),
    )
    # A kernel cannot write in place, while a slice update reuses a buffer that nothing else holds.
    if layer.appends:
        keys[:, start : start + rows] = new_keys
        values[:, start : start + rows] = new_values

    # The whole buffers go in, since MLX would copy a slice of them.
    (partials,) = library[sources.chunks](
        inputs=[queries, keys, values, floats(layer.scale), span],
        template=[("DIM", dim), ("CHUNK", CHUNK), *form],
        output_shapes=[(rows, heads, chunks, dim + 2)],
        output_dtypes=[mx.float32],
        grid=(ceil_div(rows * heads // kv_heads, _QUERIES_AT_ONCE) * CHUNK, kv_heads, chunks),
        threadgroup=(CHUNK, 1, 1),
    )
    (y,) = library[sources.merge](
        inputs=[partials, qkv, sizes, span],
        template=[("CHUNK", CHUNK)],
        output_shapes=[result.shape(rows, heads * dim)],
        output_dtypes=[result.own],
        grid=(ceil_div(dim, SIMD_WIDTH) * SIMD_WIDTH, heads, rows),
        threadgroup=(SIMD_WIDTH, 1, 1),
    )
    return result.read(y)
