"""Drafting with the model's own MTP head."""

from collections.abc import Sequence

import mlx.core as mx

from mlx_mtp.cache.stack import Cache
from mlx_mtp.drafters.chain import MOST_WAITING, chain, row_by_row
from mlx_mtp.drafters.interface import DraftRequest, DraftState
from mlx_mtp.models.batch import Batch, join
from mlx_mtp.models.draft_vocabulary import ContextVocabulary
from mlx_mtp.models.head import MTPHead
from mlx_mtp.models.trunk import Trunk


class HeadState(DraftState):
    """The head's cache holds true (state, next token) pairs only. Newer pairs wait their turn."""

    cache: Cache

    def __init__(self, drafter: "MTPDrafter", tokens: Sequence[int]) -> None:
        self.drafter = drafter
        self.cache = drafter.head.make_cache()
        common = drafter.head.vocabulary
        self.vocabulary = common and ContextVocabulary(common, tokens)
        self._hidden: list[mx.array] = []
        self._tokens: list[int] = []

    @property
    def ready(self) -> bool:
        return bool(self._tokens)

    def observe(self, hidden: mx.array, next_tokens: Sequence[int]) -> None:
        self._hidden.append(hidden)
        self._tokens += next_tokens
        if len(self._tokens) > MOST_WAITING:
            # The last pair stays behind, since its output is the next draft.
            last = self._tokens[-1:]
            tokens, hidden = self.take_waiting()
            self._store(tokens[:-1], hidden[:-1])
            self._hidden, self._tokens = [hidden[-1:]], last

    def settle(self) -> None:
        if self._tokens:
            self._store(*self.take_waiting())

    def take_waiting(self) -> tuple[mx.array, mx.array]:
        waiting = mx.array(self._tokens, mx.uint32), join(self._hidden)
        self._hidden, self._tokens = [], []
        return waiting

    def arrays(self) -> list[mx.array]:
        own = self.vocabulary.arrays() if self.vocabulary else []
        return [*self.cache.arrays(), *self._hidden, *own]

    def _store(self, tokens: mx.array, hidden: mx.array) -> None:
        """Nothing reads the output, so the layer's MLP never runs."""
        batch = Batch.of_prompt(self.drafter.trunk.kernels, self.cache, len(tokens))
        self.drafter.run(tokens, hidden, batch)


class MTPDrafter:
    name = "mtp"

    def __init__(self, trunk: Trunk, head: MTPHead) -> None:
        self.trunk = trunk
        self.head = head

    def start(self, trunk_cache: Cache, tokens: Sequence[int] = ()) -> HeadState:
        return HeadState(self, tokens)

    def run(self, tokens: mx.array, hidden: mx.array, batch: Batch) -> mx.array:
        return self.head(self.trunk.embed(batch.kernels, tokens), hidden, batch)

    def logits(self, output: mx.array) -> mx.array:
        """As for a sequence with no tokens of its own."""
        return self._each_logits([output], [HeadState(self, ())])[0]

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[mx.array]]:
        waiting = [request.state.take_waiting() for request in requests]
        for request in requests:
            if request.state.vocabulary:
                request.state.vocabulary.update()
        return chain(self.trunk.kernels, requests, waiting, self.run, self._each_logits)

    def _each_logits(self, outputs: list[mx.array], states: list[HeadState]) -> list[mx.array]:
        common = self.head.vocabulary
        own = [s.vocabulary for s in states if s.vocabulary and s.vocabulary.is_enough]
        if common is None or len(own) < len(states):
            return row_by_row(self.trunk.logits, outputs)
        scores = row_by_row(common.scores, outputs)
        return list(map(ContextVocabulary.logits, own, outputs, scores))
