"""Sampling with shared noise, and the logits processors that come before it.

A token is `argmax(filtered logits / temp + g)`, where the Gumbel noise `g` depends only on the
seed, the token's position and its id. That is an exact sample, and a drafter can add the same `g`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import mlx.core as mx
from mlx_lm import sample_utils

from mlx_mtp.errors import MTPError, refuse_unknown
from mlx_mtp.kernels.interface import Kernels
from mlx_mtp.kernels.operands import Filters
from mlx_mtp.models.batch import join

LogitsProcessor = Callable[[mx.array, mx.array], mx.array]
ForeignSampler = Callable[[mx.array], mx.array]

PENALTY_WINDOW = 20
_MASK = 2**64 - 1
_MOST_TOKENS = 2**31 - 1


@dataclass(frozen=True)
class Sampler:
    """Made by `make_sampler`. With no seed, each answer draws its own."""

    filters: Filters
    seed: int | None = None


def make_sampler(
    temp: float = 0.0,
    top_p: float = 0.0,
    min_p: float = 0.0,
    *,
    top_k: int = 0,
    seed: int | None = None,
    **unsupported: object,
) -> Sampler:
    """A sampler whose tokens depend on the seed and not on the depth. 0 turns a filter off."""
    refuse_unknown("make_sampler", unsupported)
    check_number("temp", temp, 0, 100)
    check_number("top_p", top_p, 0, 1)
    check_number("min_p", min_p, 0, 1)
    check_number("top_k", top_k, 0, _MOST_TOKENS, whole=True)
    if seed is not None:
        check_number("seed", seed, 0, _MASK, whole=True)
        seed = int(seed)
    return Sampler(Filters(float(temp), float(top_p), float(min_p), int(top_k)), seed)


@dataclass(frozen=True)
class LogitBias:
    """A processor that keeps its ids, so that they can be checked against the vocabulary."""

    ids: tuple[int, ...]
    values: tuple[float, ...]

    def __call__(self, _: mx.array, logits: mx.array) -> mx.array:
        return logits.at[:, mx.array(self.ids)].add(mx.array(self.values))


def make_logits_processors(
    logit_bias: Mapping[int, float] | None = None,
    repetition_penalty: float | None = None,
    repetition_context_size: int = PENALTY_WINDOW,
    presence_penalty: float | None = None,
    presence_context_size: int = PENALTY_WINDOW,
    frequency_penalty: float | None = None,
    frequency_context_size: int = PENALTY_WINDOW,
) -> list[LogitsProcessor]:
    """mlx-lm's processors, with the values checked. By default a penalty sees 20 tokens."""
    processors: list[LogitsProcessor] = []
    if logit_bias:
        for token, bias in logit_bias.items():
            check_number("a token id in logit_bias", token, 0, _MOST_TOKENS, whole=True)
            if bias != -math.inf:
                check_number("a value in logit_bias", bias, -1e9, 1e9)
        ids, values = map(int, logit_bias), map(float, logit_bias.values())
        processors.append(LogitBias(tuple(ids), tuple(values)))
    for kind, penalty, window, least, neutral in (
        ("repetition", repetition_penalty, repetition_context_size, 0, 1),
        ("presence", presence_penalty, presence_context_size, -100, 0),
        ("frequency", frequency_penalty, frequency_context_size, -100, 0),
    ):
        check_number(f"{kind}_context_size", window, 1, _MOST_TOKENS, whole=True)
        if penalty is not None and penalty not in (0, neutral):
            check_number(f"{kind}_penalty", penalty, least, 100)
            make_penalty = getattr(sample_utils, f"make_{kind}_penalty")
            processors.append(make_penalty(float(penalty), int(window)))
    return processors


def check_number(name: str, value: object, least: float, most: float, whole: bool = False) -> None:
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (is_number and least <= value <= most):  # type: ignore[operator]
        kind = "a whole number" if whole else "a number"
        raise MTPError(f"{name} must be {kind} from {least} to {most}, not {value!r}.")


def noise_key(seed: int, position: int) -> int:
    """64 well-mixed bits for one position of one answer."""
    return _mix((_mix(seed) + position) & _MASK)


def _mix(x: int) -> int:
    # SplitMix64's step.
    x = (x + 0x9E3779B97F4A7C15) & _MASK
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _MASK
    return x ^ x >> 31


def log_probabilities(logits: mx.array) -> mx.array:
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


class Chooser:
    """Turns logits into tokens for one answer, for the trunk and the drafter alike."""

    def __init__(
        self,
        kernels: Kernels,
        sampler: Sampler | ForeignSampler | None = None,
        processors: Sequence[LogitsProcessor] = (),
    ) -> None:
        self.kernels = kernels
        self.processors = processors
        self.foreign: ForeignSampler | None = None
        self.filters = Filters()
        self.seed: int | None = None
        if isinstance(sampler, Sampler):
            self.filters, self.seed = sampler.filters, sampler.seed
        elif sampler is not None:
            self.foreign = sampler
        if self.seed is None and self.foreign is None:
            # From MLX's generator, so that `mx.random.seed` works as it does with mlx-lm.
            self.seed = int(mx.random.randint(0, 2**31 - 1))

    def process(self, logits: mx.array, history: Callable[[], mx.array]) -> mx.array:
        """Run the processors on each row. The last row follows all of `history()`, and so back."""
        if not self.processors:
            return logits
        tokens, rows = history(), []
        for index in range(len(logits)):
            row, own_history = logits[index : index + 1], tokens[: index + 1 - len(logits) or None]
            for processor in self.processors:
                row = processor(own_history, row)
            rows.append(row)
        return join(rows)

    def guess(self, logits: mx.array, position: int) -> mx.array:
        """A token for each row, the first at `position`. Greedy under a foreign sampler."""
        keys = [noise_key(self.seed or 0, position + row) for row in range(len(logits))]
        return self.kernels.pick(logits, self.filters, keys)

    def pick(self, logits: mx.array, position: int) -> mx.array:
        if self.foreign is None:
            return self.guess(logits, position)
        rows = [log_probabilities(logits[row : row + 1]) for row in range(len(logits))]
        return join([self.foreign(row).reshape(1) for row in rows]).astype(mx.uint32)
