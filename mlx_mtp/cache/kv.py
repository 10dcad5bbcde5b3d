"""The keys and values of one attention layer."""

import mlx.core as mx

from mlx_mtp.kernels.operands import KVSpan

_GROWTH = 256


class KVCache:
    """Buffers with room to spare. Entries past `length` are stale, and no kernel uses them."""

    def __init__(self, kv_heads: int, head_dim: int, dtype: mx.Dtype) -> None:
        self.keys = mx.zeros((kv_heads, 0, head_dim), dtype)
        self.values = mx.zeros((kv_heads, 0, head_dim), dtype)
        self.length = 0

    def extend(self, rows: int) -> KVSpan:
        """Claim `rows` more positions, for the attention kernel to fill."""
        start = self.length
        self.length += rows
        if self.length > self.keys.shape[1]:
            spare = self.length + -self.length % _GROWTH - self.keys.shape[1]
            self.keys = mx.pad(self.keys, [(0, 0), (0, spare), (0, 0)])
            self.values = mx.pad(self.values, [(0, 0), (0, spare), (0, 0)])
        return KVSpan(self.keys, self.values, start, rows)

    def rewind(self, rows: int) -> None:
        self.length -= rows

    def arrays(self) -> list[mx.array]:
        return [self.keys, self.values]
