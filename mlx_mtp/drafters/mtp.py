"""Drafting with the model's own MTP head."""

from collections.abc import Sequence

import mlx.core as mx

from mlx_mtp.cache.stack import Cache
from mlx_mtp.drafters.interface import DraftRequest
from mlx_mtp.models.batch import Batch, join
from mlx_mtp.models.head import MTPHead
from mlx_mtp.models.trunk import Trunk

# Past this many, as after a prompt chunk or rounds without drafts, pairs go into the cache at once.
# That skips the layer's MLP, and keeps the head ready to resume.
_MOST_WAITING = 8


class HeadState:
    """The head's cache holds true (state, next token) pairs only. Newer pairs wait their turn."""

    def __init__(self, drafter: "MTPDrafter") -> None:
        self.drafter = drafter
        self.cache = drafter.head.make_cache()
        self._hidden: list[mx.array] = []
        self._tokens: list[int] = []

    def observe(self, hidden: mx.array, next_tokens: Sequence[int]) -> None:
        self._hidden.append(hidden)
        self._tokens += next_tokens
        if len(self._tokens) > _MOST_WAITING:
            # The last pair stays behind, since its output is the next draft.
            hidden, tokens = self.take_waiting()
            batch = Batch.of_prompt(self.drafter.trunk.kernels, self.cache, len(tokens) - 1)
            self.drafter.run(mx.array(tokens[:-1], mx.uint32), hidden[:-1], batch)
            self._hidden, self._tokens = [hidden[-1:]], tokens[-1:]

    def take_waiting(self) -> tuple[mx.array, list[int]]:
        waiting = join(self._hidden), self._tokens
        self._hidden, self._tokens = [], []
        return waiting

    def arrays(self) -> list[mx.array]:
        return [*self.cache.arrays(), *self._hidden]


class MTPDrafter:
    name = "mtp"

    def __init__(self, trunk: Trunk, head: MTPHead) -> None:
        self.trunk = trunk
        self.head = head

    def start(self, trunk_cache: Cache) -> HeadState:
        return HeadState(self)

    def run(self, tokens: mx.array, hidden: mx.array, batch: Batch) -> mx.array:
        return self.head(batch.kernels.embed(tokens, self.trunk.embed_tokens), hidden, batch)

    def logits(self, output: mx.array) -> mx.array:
        return (self.head.vocabulary or self.trunk).logits(output)

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[mx.array]]:
        kernels = self.trunk.kernels
        caches = [request.state.cache for request in requests]
        waiting = [request.state.take_waiting() for request in requests]
        hidden = [states for states, _ in waiting]
        tokens = [mx.array(ids, mx.uint32) for _, ids in waiting]
        true_lengths = [cache.length + len(ids) for cache, ids in zip(caches, tokens, strict=True)]
        drafts: list[list[mx.array]] = [[] for _ in requests]

        for step in range(max(request.depth for request in requests)):
            live = [i for i, request in enumerate(requests) if request.depth > step]
            batch = Batch(kernels, [caches[i] for i in live], [len(tokens[i]) for i in live])
            out = self.run(join([tokens[i] for i in live]), join([hidden[i] for i in live]), batch)
            last = [rows if len(rows) == 1 else rows[-1:] for rows in batch.split(out)]
            logits = self.logits(join(last))
            for row, i in enumerate(live):
                hidden[i] = last[row]
                own_logits = logits if len(live) == 1 else logits[row : row + 1]
                tokens[i] = requests[i].choose(own_logits, drafts[i])
                drafts[i].append(tokens[i])

        # Chained entries came from guessed states; the accepted ones return with the trunk's.
        for cache, length in zip(caches, true_lengths, strict=True):
            cache.rewind_to(length)
        return drafts
