"""Answers, from their prompts to their last tokens, one step at a time."""

import copy
import threading
import time
from collections import abc
from dataclasses import dataclass, field

import mlx.core as mx

from mlx_mtp.engine.prefill import prefill
from mlx_mtp.engine.reuse import Reuse
from mlx_mtp.engine.round import run_round
from mlx_mtp.engine.sampling import log_probabilities
from mlx_mtp.engine.sequence import Emitted, Sequence
from mlx_mtp.engine.stats import Stats
from mlx_mtp.models.trunk import Trunk

# As the context grows, MLX's buffer cache fills with sizes that are never asked for again.
_CLEAR_CACHE_EVERY = 256


@dataclass
class Response:
    """One token, with mlx-lm's fields. `stats` counts up to the end of this token's round."""

    text: str
    token: int
    from_draft: bool
    generation_tokens: int
    finish_reason: str | None
    stats: Stats
    _emitted: Emitted = field(repr=False)

    @property
    def logprobs(self) -> mx.array:
        """Over the whole vocabulary, after the processors and before the sampler's filters."""
        return log_probabilities(self._emitted.logits[self._emitted.row])

    @property
    def prompt_tokens(self) -> int:
        return self.stats.prompt_tokens

    @property
    def prompt_tps(self) -> float:
        read = self.stats.prompt_tokens - self.stats.cached_tokens
        return read / (self.stats.ttft_s or float("inf"))

    @property
    def generation_tps(self) -> float:
        return self.stats.decode_tps or 0.0

    @property
    def peak_memory(self) -> float:
        return self.stats.peak_memory_gb or 0.0


class Answer:
    """Nothing runs until `advance`. One that is cancelled in its prompt ends with no response."""

    def __init__(
        self,
        trunk: Trunk,
        sequence: Sequence,
        reuse: Reuse | None,
        prompt_chunk: int | None,
        on_progress: abc.Callable[[int, int], None] | None,
        on_finish: abc.Callable[[], None],
    ) -> None:
        self.trunk, self.sequence, self.stats = trunk, sequence, sequence.stats
        self.is_mid_pass = False
        self._reuse, self._prompt_chunk, self._on_finish = reuse, prompt_chunk, on_finish
        self._report = on_progress or (lambda done, total: None)
        self._chunks: abc.Iterator[int] | None = None
        self._started = 0.0
        self._thread: threading.Thread | None = None  # that first ran it
        self._is_closed = False

    @property
    def finished(self) -> bool:
        return self._is_closed or self.sequence.finished

    @property
    def is_decoding(self) -> bool:
        return self._chunks is not None and not self.unread()

    def unread(self) -> int:
        """How many of the prompt's tokens must still be read before the first round."""
        known = self.sequence.cache.length
        if self._chunks is None and self._reuse is not None:
            known = self._reuse.available()
        return max(0, self.stats.prompt_tokens - 1 - known)

    def read_chunk(self) -> None:
        stats = self.stats
        if self._chunks is None:
            self._started, self._thread = time.perf_counter(), threading.current_thread()
            cuts = () if self._reuse is None else self._reuse.begin()
            self._chunks = prefill(self.trunk, self.sequence, self._prompt_chunk, cuts)
            stats.cached_tokens = self.sequence.cache.length
            self._report(stats.cached_tokens, stats.prompt_tokens)
        if not self.sequence.text.cancelled:
            self.is_mid_pass = True
            done = next(self._chunks, None)
            self.is_mid_pass = False
            if done is not None:
                if self._reuse is not None:
                    self._reuse.after_chunk()
                self._report(done, stats.prompt_tokens)
        stats.prefill_s = time.perf_counter() - self._started

    def record_round(self, emitted: list[Emitted]) -> list[Response]:
        stats, sequence, self.is_mid_pass = self.stats, self.sequence, False
        stats.wall_s = time.perf_counter() - self._started
        stats.peak_memory_gb = mx.get_peak_memory() / 1e9
        stats.estimated_speedup = sequence.policy.estimated_speedup()
        # A size first met in this answer may have taken a fallback.
        stats.kernels = self.trunk.kernels.name
        stats.exact = stats.exact and self.trunk.exact
        if stats.ttft_s is None:
            stats.ttft_s = stats.wall_s
            self._report(stats.prompt_tokens, stats.prompt_tokens)
        if stats.generated_tokens % _CLEAR_CACHE_EVERY < len(emitted):
            mx.clear_cache()
        if sequence.finished:
            self.close()
            self._on_finish()
        elif self._reuse is not None:
            self._reuse.after_round()
        return list(_responses(emitted, sequence))

    def close(self) -> None:
        """End it, and give its caches to the prefix cache. It is safe to call again."""
        was_open, self._is_closed = not self._is_closed, True
        if was_open and self._reuse is not None:
            # The garbage collector may end it on a thread that cannot evaluate its arrays.
            is_own_thread = self._thread is threading.current_thread()
            self._reuse.end(is_sound=is_own_thread and not self.is_mid_pass)


def advance(answers: abc.Sequence[Answer]) -> list[list[Response]]:
    """One step for answers of one model: a chunk of one prompt, then a round that they share."""
    if reading := [answer for answer in answers if not (answer.finished or answer.is_decoding)]:
        # The shortest first: it is not held up, and the others may reuse what it has read.
        min(reading, key=Answer.unread).read_chunk()
    for answer in reading:
        if answer.sequence.text.cancelled:
            answer.close()

    live = [answer for answer in answers if not answer.finished]
    decoding = [answer for answer in live if answer.is_decoding]
    responses: dict[Answer, list[Response]] = {}
    if decoding:
        for answer in decoding:
            answer.is_mid_pass = True
        sequences = [answer.sequence for answer in decoding]
        emitted = run_round(decoding[0].trunk, sequences, may_run_ahead=len(live) == len(decoding))
        responses = {a: a.record_round(own) for a, own in zip(decoding, emitted, strict=True)}
    return [responses.get(answer, []) for answer in answers]


def _responses(emitted: list[Emitted], sequence: Sequence) -> abc.Iterator[Response]:
    stats = copy.copy(sequence.stats)
    first = stats.generated_tokens - len(emitted) + 1
    for count, item in enumerate(emitted, first):
        reason = sequence.text.finish_reason if item is emitted[-1] else None
        yield Response(item.text, item.token, item.from_draft, count, reason, stats, item)
