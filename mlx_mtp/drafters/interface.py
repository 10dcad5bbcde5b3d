"""What the engine asks of a drafter."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import mlx.core as mx

from mlx_mtp.cache.stack import Cache


class DraftState(Protocol):
    """What a drafter remembers about one sequence."""

    def observe(self, hidden: mx.array, next_tokens: Sequence[int]) -> None:
        """Learn the trunk's states at newly committed positions, and the token after each."""

    def arrays(self) -> list[mx.array]:
        """Everything to evaluate, so that no lazy graph grows behind this state."""


class DraftRequest(NamedTuple):
    state: Any
    depth: int
    # (one row of logits, the drafts before it) -> the token, picked as the trunk will pick it
    choose: Callable[[mx.array, Sequence[mx.array]], mx.array]


class Drafter(Protocol):
    @property
    def name(self) -> str: ...

    def start(self, trunk_cache: Cache) -> DraftState:
        """A state for a new sequence. The trunk's cache is for reading only."""

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[mx.array]]:
        """For each request, `depth` lazy uint32 tokens of shape [1]. It must not wait for them."""
