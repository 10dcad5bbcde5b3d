"""One answer, from its prompt to its last token."""

import copy
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field

import mlx.core as mx

from mlx_mtp.drafters.interface import Drafter
from mlx_mtp.engine.device import wired_memory
from mlx_mtp.engine.prefill import prefill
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
        return self.stats.prompt_tokens / (self.stats.ttft_s or float("inf"))

    @property
    def generation_tps(self) -> float:
        return self.stats.decode_tps or 0.0

    @property
    def peak_memory(self) -> float:
        return self.stats.peak_memory_gb or 0.0


def stream_answer(
    trunk: Trunk,
    drafter: Drafter | None,
    sequence: Sequence,
    prompt_chunk: int | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> Generator[Response, None, None]:
    """Ends with no response at all if it is cancelled while reading the prompt."""
    stats, started = sequence.stats, time.perf_counter()
    report = on_progress or (lambda done, total: None)
    with wired_memory.raised():
        report(0, stats.prompt_tokens)
        chunks = prefill(trunk, sequence, prompt_chunk)
        while not sequence.text.cancelled and (done := next(chunks, None)):
            report(done, stats.prompt_tokens)
        if sequence.text.cancelled:
            return
        stats.prefill_s = time.perf_counter() - started

        while not sequence.finished:
            (emitted,) = run_round(trunk, drafter, [sequence])
            stats.wall_s = time.perf_counter() - started
            stats.peak_memory_gb = mx.get_peak_memory() / 1e9
            stats.estimated_speedup = sequence.policy.estimated_speedup()
            # A size first met in this answer may have taken a fallback.
            stats.kernels = trunk.kernels.name
            stats.exact = stats.exact and trunk.kernels.exact
            if stats.ttft_s is None:
                stats.ttft_s = stats.wall_s
                report(stats.prompt_tokens, stats.prompt_tokens)
            if stats.generated_tokens % _CLEAR_CACHE_EVERY < len(emitted):
                mx.clear_cache()
            yield from _responses(emitted, sequence)


def _responses(emitted: list[Emitted], sequence: Sequence) -> Iterator[Response]:
    stats = copy.copy(sequence.stats)
    first = stats.generated_tokens - len(emitted) + 1
    for count, item in enumerate(emitted, first):
        reason = sequence.text.finish_reason if item is emitted[-1] else None
        yield Response(item.text, item.token, item.from_draft, count, reason, stats, item)
