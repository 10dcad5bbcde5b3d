"""One sequence's caches, a layer each."""

from collections.abc import Sequence
from typing import Protocol

import mlx.core as mx


class LayerCache(Protocol):
    def rewind(self, rows: int) -> None:
        """Forget the last `rows` positions."""

    def arrays(self) -> list[mx.array]:
        """Everything to evaluate after a pass, so that no lazy graph grows behind the cache."""


class Cache:
    def __init__(self, layers: Sequence[LayerCache]) -> None:
        for layer in layers:
            if not hasattr(layer, "rewind"):
                raise TypeError(f"{type(layer).__name__} cannot undo rejected drafts.")
        self.layers = layers
        self.length = 0

    def rewind_to(self, length: int) -> None:
        if length < self.length:
            for layer in self.layers:
                layer.rewind(self.length - length)
            self.length = length

    def arrays(self) -> list[mx.array]:
        return [array for layer in self.layers for array in layer.arrays()]
