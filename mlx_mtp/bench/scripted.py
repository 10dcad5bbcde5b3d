"""A head that does all its work, and whose drafts are then replaced to be right at a set rate."""

import time
from collections import Counter
from collections.abc import Sequence

import mlx.core as mx

from mlx_mtp.cache.stack import Cache
from mlx_mtp.drafters.interface import Drafter, DraftRequest, DraftState

MISS_EVERY = 5
ACCEPTANCE = 1 - 1 / MISS_EVERY


class ScriptedHead:
    """For one sequence at a time. `text` is its prompt and the answer that it will get."""

    name = "scripted"

    def __init__(self, real: Drafter) -> None:
        self.real = real
        self.text: Sequence[int] = ()
        # While this is a list, each round waits for its drafts and adds the time of one.
        self.step_seconds: list[float] | None = None
        self._so_far: Sequence[int] = ()
        self._reached: Counter[tuple[int, int]] = Counter()

    def start(self, trunk_cache: Cache, tokens: Sequence[int]) -> DraftState:
        self._so_far = tokens
        return self.real.start(trunk_cache, tokens)

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[mx.array]]:
        if self.step_seconds is not None:
            mx.synchronize()
        started = time.perf_counter()
        (own,) = self.real.draft(requests)
        if self.step_seconds is not None:
            mx.eval(own)
            self.step_seconds.append((time.perf_counter() - started) / len(own))

        tokens = list(self.text[len(self._so_far) :][: len(own)])
        # Each position counts its own turns, which meets the rate far sooner than dice would.
        for position in range(len(tokens)):
            self._reached[len(own), position] += 1
            if self._reached[len(own), position] % MISS_EVERY == (2 * position + 3) % MISS_EVERY:
                tokens[position] ^= 1
                break
        scripted = (mx.array([token], mx.uint32) for token in tokens)
        return [[mx.depends(token, real) for token, real in zip(scripted, own, strict=True)]]
