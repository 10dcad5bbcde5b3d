"""One forward pass over some rows after a cached context, on our trunk and on stock's."""

from typing import Any, Protocol

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from mlx_mtp.models.batch import Batch
from mlx_mtp.models.trunk import Trunk


class Passes(Protocol):
    def build(self, tokens: mx.array) -> list[Any]:
        """The lazy results of a pass: every row's logits, and the caches."""

    def undo(self, rows: int) -> None:
        """Return to the context's length, leaving no work pending."""


class OurPasses:
    def __init__(self, trunk: Trunk, context: mx.array) -> None:
        self.trunk, self.cache = trunk, trunk.make_cache()
        trunk(context, Batch.of_prompt(trunk.kernels, self.cache, len(context)))
        mx.eval(self.cache.arrays())

    def build(self, tokens: mx.array) -> list[Any]:
        hidden = self.trunk(tokens, Batch(self.trunk.kernels, [self.cache], [len(tokens)]))
        return [self.trunk.logits(hidden), self.cache.arrays()]

    def undo(self, rows: int) -> None:
        self.cache.rewind_to(self.cache.length - rows)
        mx.eval(self.cache.arrays())


class StockPasses:
    def __init__(self, model: Any, context: mx.array) -> None:
        self.model, self.cache = model, make_prompt_cache(model)
        if len(context):
            model(context[None], cache=self.cache)
            mx.eval([layer.state for layer in self.cache])

    def build(self, tokens: mx.array) -> list[Any]:
        logits = self.model(tokens[None], cache=self.cache)
        return [logits, [layer.state for layer in self.cache if not layer.is_trimmable()]]

    def undo(self, rows: int) -> None:
        # Recurrent state cannot be trimmed, but costs the same however far it has run.
        for layer in self.cache:
            if layer.is_trimmable():
                layer.trim(rows)
