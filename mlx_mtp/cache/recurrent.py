"""The state of one gated-delta layer, which cannot be trimmed and so is replayed."""

from collections.abc import Sequence

import mlx.core as mx

from mlx_mtp.kernels.interface import Kernels
from mlx_mtp.kernels.operands import DeltaSpec, DeltaState


class RecurrentCache:
    can_trim = False

    def __init__(self, spec: DeltaSpec, dtype: mx.Dtype) -> None:
        self.spec = spec
        self.state = DeltaState(
            window=mx.zeros((len(spec.conv) - 1, spec.channels), dtype),
            memory=mx.zeros((spec.value_heads, spec.value_dim, spec.key_dim)),
        )
        self._last_pass: tuple[Kernels, DeltaState, mx.array] | None = None

    def advance(self, kernels: Kernels, x: mx.array, undoable: bool) -> mx.array:
        """Run the rows `x` through the recurrence and return its output."""
        self._last_pass = (kernels, self.state, x) if undoable else None
        y, self.state = kernels.gated_delta(x, self.spec, self.state)
        return y

    def rewind(self, rows: int) -> None:
        """Drop the last pass's final rows, by running the others again from the state before."""
        if self._last_pass is None or rows > len(self._last_pass[2]):
            raise RuntimeError("Recurrent state can only be rewound within the last decode pass.")
        kernels, self.state, x = self._last_pass
        self._last_pass = None
        if rows < len(x):
            self.advance(kernels, x[:-rows], undoable=True)

    def arrays(self) -> list[mx.array]:
        return list(self.state)

    def export(self, length: int) -> list[mx.array]:
        return list(self.state)  # no kernel writes to a state

    def restore(self, arrays: Sequence[mx.array], length: int) -> None:
        self.state, self._last_pass = DeltaState(*arrays), None
