"""How quantized keys and values are stored, in plain MLX. The kernels follow this definition.

A head at one position is one row of uint32 words: its codes, lowest bits first, then a word for
each group of 32, which holds a float16 scale and a float16 bias. An entry is `scale * code + bias`.

Each group is first spread by a Hadamard transform, since one loud channel would otherwise set the
scale for all 32. That keeps dot products, so attention spreads its queries, works on the entries
as they are, and spreads its result back.
"""

import mlx.core as mx

from mlx_mtp.errors import MTPError

GROUP = 32
BITS = (4, 8)
# So that a group's range fits in a float16.
_LARGEST = 30000.0


def row_words(head_dim: int, bits: int) -> int:
    if bits not in BITS:
        raise MTPError(f"The KV cache can be quantized to 8 or 4 bits, not {bits}.")
    if head_dim % GROUP:
        raise MTPError(
            f"This model's attention heads have size {head_dim}, and the KV cache can be "
            f"quantized only if that is a multiple of {GROUP}. Leave out --kv-bits."
        )
    return head_dim // GROUP * (bits + 1)


def bits_of(buffer: mx.array, head_dim: int) -> int:
    """The width of a buffer's codes, or 0 if it holds floats."""
    return buffer.shape[-1] * GROUP // head_dim - 1 if buffer.dtype == mx.uint32 else 0


def spread(x: mx.array) -> mx.array:
    """The Hadamard transform of each group, which is its own inverse, in float32."""
    return mx.hadamard_transform(x.astype(mx.float32).reshape(-1, GROUP)).reshape(x.shape)


def quantize(x: mx.array, bits: int) -> mx.array:
    """Floats, [..., head_dim], as rows of words."""
    top = 2**bits - 1
    groups = mx.unflatten(mx.clip(spread(x), -_LARGEST, _LARGEST), -1, (-1, GROUP))
    least, most = groups.min(axis=-1, keepdims=True), groups.max(axis=-1, keepdims=True)
    scale, bias = ((most - least) / top).astype(mx.float16), least.astype(mx.float16)
    levels = mx.where(scale > 0, (groups - bias) / scale, 0)
    codes = mx.clip(mx.round(levels), 0, top).astype(mx.uint8).flatten(-2)
    if bits == 4:
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    affine = mx.concatenate([scale, bias], axis=-1).flatten(-2)
    return mx.concatenate([codes.view(mx.uint32), affine.view(mx.uint32)], axis=-1)


def entries(rows: mx.array, bits: int, dtype: mx.Dtype = mx.float32) -> mx.array:
    """Rows of words as floats that are still spread. Only float32 takes a float32's memory."""
    groups = rows.shape[-1] // (bits + 1)
    affine = mx.contiguous(rows[..., -groups:]).view(mx.float16)
    if dtype == mx.float32:
        affine = affine.astype(dtype)
    scales, biases = affine[..., ::2], affine[..., 1::2]
    return mx.dequantize(rows[..., :-groups], scales, biases, GROUP, bits).astype(dtype)
