"""The few tokens that a trained head drafts, which spares it most of the output matrix."""

import mlx.core as mx

from mlx_mtp.kernels.operands import Matrix
from mlx_mtp.models.trunk import Trunk

# Rows are unpacked to floats a few at a time, to keep the peak memory of a load low.
_ROWS_AT_ONCE = 512


class DraftVocabulary:
    def __init__(self, trunk: Trunk, ids: mx.array) -> None:
        self.kernels = trunk.kernels
        self.ids = ids[None]
        self.never = mx.full((1, trunk.vocab_size), -mx.inf)
        group_size = 64 if trunk.hidden_size % 64 == 0 else 32
        parts = []
        for first in range(0, len(ids), _ROWS_AT_ONCE):
            rows = self.kernels.embed(ids[first : first + _ROWS_AT_ONCE], trunk.lm_head)
            parts.append(Matrix.quantize(rows.astype(trunk.dtype), 4, group_size))
            mx.eval(parts[-1].weight)
        self.matrix = self.kernels.pack(Matrix.stack(parts))

    def logits(self, hidden: mx.array) -> mx.array:
        """Over the whole vocabulary, so that processors and the noise see true ids."""
        own = self.kernels.matmul(hidden, self.matrix, dtype=mx.float32)
        never = mx.broadcast_to(self.never, (len(own), self.never.size))
        return mx.put_along_axis(never, self.ids, own, axis=-1)
