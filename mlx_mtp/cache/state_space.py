"""The state of one state-space layer, which is undone by replay as a gated-delta layer's is."""

from collections.abc import Callable

import mlx.core as mx

from mlx_mtp.cache.recurrent import RecurrentCache
from mlx_mtp.kernels.interface import Kernels
from mlx_mtp.kernels.operands import DeltaState

# Takes rows, the state before them, and whether they may be undone.
Scan = Callable[[mx.array, DeltaState, bool], tuple[mx.array, DeltaState]]


class StateSpaceCache(RecurrentCache):
    def __init__(self, scan: Scan, state: DeltaState) -> None:
        self.scan = scan
        self.state = state
        self._last_pass = None

    def advance(self, kernels: Kernels, x: mx.array, undoable: bool) -> mx.array:
        self._last_pass = (kernels, self.state, x) if undoable else None
        y, self.state = self.scan(x, self.state, undoable)
        return y
