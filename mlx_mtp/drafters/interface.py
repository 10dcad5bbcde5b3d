"""What the engine asks of a drafter."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import mlx.core as mx

from mlx_mtp.cache.stack import Cache


class DraftState:
    """What a drafter remembers about one sequence. By default, nothing."""

    # The prefix cache keeps this beside the trunk's, and fills it before anything is observed.
    cache: Cache | None = None

    @property
    def ready(self) -> bool:
        """Whether it has seen enough to draft."""
        return True

    def observe(self, hidden: mx.array, next_tokens: Sequence[int]) -> None:
        """Learn the trunk's states at newly committed positions, and the token after each."""

    def settle(self) -> None:
        """Bring `cache` up to all that has been observed."""

    def arrays(self) -> list[mx.array]:
        """Everything to evaluate, so that no lazy graph grows behind this state."""
        return [] if self.cache is None else self.cache.arrays()


class DraftRequest(NamedTuple):
    state: Any
    depth: int
    # (one row of logits, the drafts before it) -> the token, picked as the trunk will pick it
    choose: Callable[[mx.array, Sequence[mx.array]], mx.array]


class Drafter(Protocol):
    @property
    def name(self) -> str: ...

    def start(self, trunk_cache: Cache, tokens: Sequence[int]) -> DraftState:
        """A state for a new sequence. Both arguments grow with it, and are for reading only."""

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[mx.array]]:
        """For each request, `depth` lazy uint32 tokens of shape [1]. It must not wait for them."""
