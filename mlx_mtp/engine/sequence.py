"""One answer in progress: its tokens, caches, sampler and figures."""

from array import array
from collections import abc
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mtp.cache.stack import Cache
from mlx_mtp.drafters.interface import Drafter, DraftRequest
from mlx_mtp.engine.policy import DepthPolicy
from mlx_mtp.engine.sampling import Chooser
from mlx_mtp.engine.stats import Stats, count_round
from mlx_mtp.engine.text import TextStream


class Verified(NamedTuple):
    """A sequence's share of a trunk pass. The arrays may still be on their way."""

    drafts: list[mx.array]
    hidden: mx.array
    logits: mx.array  # after the processors
    picks: mx.array


class Emitted(NamedTuple):
    token: int
    text: str
    from_draft: bool
    logits: mx.array  # of the whole pass; this token's are in `row`
    row: int


class Sequence:
    """Between rounds the cache holds every token but the last, unless a pass is `in_flight`."""

    def __init__(
        self,
        prompt: abc.Sequence[int],
        cache: Cache,
        drafter: Drafter | None,
        policy: DepthPolicy,
        chooser: Chooser,
        text: TextStream,
    ) -> None:
        self.tokens = array("I", prompt)
        self.cache = cache
        self.draft_state = None if drafter is None else drafter.start(cache)
        self.policy = policy
        self.chooser = chooser
        self.text = text
        self.last = mx.array([prompt[-1]], mx.uint32)  # the first row of the next pass
        self.in_flight: Verified | None = None
        self._planned_depth: int | None = None
        self._ran_ahead = False
        self.stats = Stats(
            prompt_tokens=len(prompt),
            cached_tokens=cache.length,
            drafter=None if drafter is None else drafter.name,
            kernels=chooser.kernels.name,
            exact=chooser.kernels.exact and chooser.foreign is None,
            seed=chooser.seed,
        )

    @property
    def finished(self) -> bool:
        return self.text.finish_reason is not None

    def next_depth(self) -> int:
        """The depth of the pass about to be built."""
        depth, self._planned_depth = self._plan_depth(), None
        # A drafter needs a hidden state to start from, and a round ends with the trunk's token.
        return min(depth, self.text.remaining - 1) if self.cache.length else 0

    def can_run_ahead(self, current: Verified) -> bool:
        """Whether the next pass can be queued unseen: no drafts now, and none wanted next."""
        return not current.drafts and self.text.remaining > 1 and self._plan_depth() == 0

    def draft_request(self, depth: int) -> DraftRequest:
        start = self.cache.length

        def choose(logits: mx.array, drafts: abc.Sequence[mx.array]) -> mx.array:
            logits = self.chooser.process(logits, lambda: self._history(start, drafts))
            return self.chooser.guess(logits, position=start + 1 + len(drafts))

        return DraftRequest(self.draft_state, depth, choose)

    def choose(self, drafts: list[mx.array], hidden: mx.array, logits: mx.array) -> Verified:
        """Pick a token for each row of the pass that was just built."""
        start = self.cache.length - len(logits)
        logits = self.chooser.process(logits, lambda: self._history(start, drafts))
        return Verified(drafts, hidden, logits, self.chooser.pick(logits, position=start + 1))

    def commit(self, verified: Verified) -> list[Emitted]:
        """Keep drafts while they equal the picks, then one more pick, and undo the other rows."""
        picks: list[int] = verified.picks.tolist()  # type: ignore[assignment]
        drafts = [draft.item() for draft in verified.drafts]
        emitted = []
        for row, token in enumerate(picks):
            from_draft = row < len(drafts) and drafts[row] == token
            emitted.append(Emitted(token, self.text.push(token), from_draft, verified.logits, row))
            if self.finished or not from_draft:
                break

        kept = picks[: len(emitted)]
        self.tokens.extend(kept)
        if self.draft_state is not None:
            self.draft_state.observe(verified.hidden[: len(kept)], kept)
        if self.finished or self.in_flight is None:
            self.in_flight = None
            self.cache.rewind_to(len(self.tokens) - 1)
            self.last = mx.array(kept[-1:], mx.uint32)

        accepted = sum(item.from_draft for item in emitted)
        # Drafts past the end of the answer were never judged.
        judged = accepted if emitted[-1].from_draft else len(drafts)
        count_round(self.stats, judged, accepted, len(kept))
        self._tell_policy(judged, accepted)
        return emitted

    def arrays(self) -> list[mx.array]:
        return self.cache.arrays() + (self.draft_state.arrays() if self.draft_state else [])

    def _plan_depth(self) -> int:
        if self._planned_depth is None:
            self._planned_depth = 0 if self.draft_state is None else self.policy.choose()
        return self._planned_depth

    def _tell_policy(self, drafted: int, accepted: int) -> None:
        # Entering or leaving a run of queued passes puts two passes in a round's time, or none.
        ran_ahead, self._ran_ahead = self._ran_ahead, self.in_flight is not None
        is_one_pass = drafted > 0 or (ran_ahead and self._ran_ahead)
        is_inner = self.stats.rounds > 1 and not self.finished
        self.policy.end_round(drafted, accepted, is_typical=is_one_pass and is_inner)

    def _history(self, start: int, drafts: abc.Sequence[mx.array]) -> mx.array:
        settled = mx.array(np.array(self.tokens[:start], np.uint32))
        return mx.concatenate([settled, self.last, *drafts]).astype(mx.int32)
