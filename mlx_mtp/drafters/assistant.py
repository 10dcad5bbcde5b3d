"""Drafting with Gemma 4's assistant, which reads the trunk's cache and has none of its own."""

from collections.abc import Sequence

import mlx.core as mx

from mlx_mtp.cache.stack import Cache
from mlx_mtp.drafters.interface import DraftRequest, DraftState
from mlx_mtp.models.batch import join
from mlx_mtp.models.gemma4_assistant import Assistant


class AssistantState(DraftState):
    """The trunk's latest state, and the token after it."""

    def __init__(self, trunk_cache: Cache) -> None:
        self.trunk_cache = trunk_cache
        self.hidden: list[mx.array] = []
        self.token = 0

    @property
    def ready(self) -> bool:
        return bool(self.hidden)

    def observe(self, hidden: mx.array, next_tokens: Sequence[int]) -> None:
        self.hidden, self.token = [hidden[-1:]], next_tokens[-1]


class AssistantDrafter:
    name = "assistant"

    def __init__(self, head: Assistant) -> None:
        self.head = head

    def start(self, trunk_cache: Cache, tokens: Sequence[int] = ()) -> AssistantState:
        return AssistantState(trunk_cache)

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[mx.array]]:
        states = [request.state for request in requests]
        contexts = [self.head.context(state.trunk_cache) for state in states]
        tokens = [mx.array([state.token], mx.uint32) for state in states]
        hidden = [state.hidden[0] for state in states]
        drafts: list[list[mx.array]] = [[] for _ in requests]

        for step in range(max(request.depth for request in requests)):
            live = [i for i, request in enumerate(requests) if request.depth > step]
            ids, x = (join([part[i] for i in live]) for part in (tokens, hidden))
            logits, out = self.head(ids, x, [contexts[i] for i in live])
            for row, i in enumerate(live):
                tokens[i] = requests[i].choose(logits[row : row + 1], drafts[i])
                hidden[i] = out[row : row + 1]
                drafts[i].append(tokens[i])
        return drafts

    def rehearse(self, hidden: mx.array, trunk_cache: Cache) -> tuple[mx.array, mx.array]:
        """Build a throwaway draft after a pass of one row."""
        return self.head(mx.zeros(1, mx.uint32), hidden, [self.head.context(trunk_cache)])
