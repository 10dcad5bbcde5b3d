"""Warming the arms up, which also tells how fast they are and so how much work fits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from mlx_mtp.bench.runs import Arm, Job, Runner

_PREFILL_PROBES = (8, 32, 128, 512)
_FEWEST_TOKENS, _MOST_TOKENS = 4, 32


@dataclass(frozen=True)
class Pace:
    """Seconds for a token of the prompt and for one of the answer, summed over some arms."""

    prefill: float
    decode: float

    def __add__(self, other: "Pace") -> "Pace":
        return Pace(self.prefill + other.prefill, self.decode + other.decode)

    def seconds(self, job: Job) -> float:
        return len(job.prompt) * self.prefill + job.max_tokens * self.decode


def calibrate(
    run: Runner, arms: Sequence[Arm], sample: Job, longest_prompt: int, seconds: float
) -> dict[Arm, Pace]:
    """Takes about `seconds`. Probes start tiny and grow, since an arm may be very slow."""
    each = seconds / (len(arms) + 1)
    tiny = replace(sample, prompt=sample.prompt[-2:], max_tokens=min(2, sample.max_tokens))
    run(arms[0], tiny)
    prefill = _prefill_pace(run, arms[0], sample, longest_prompt, each)

    # A real prompt where there is time for one, since acceptance depends on the text.
    prompt = sample.prompt[-max(2, int(each / 2 / prefill)) :]
    paces = {}
    for arm in arms:
        cold = run(arm, tiny)
        affordable = int(each / 2 / cold.decode_s * len(cold.tokens))
        length = min(max(affordable, _FEWEST_TOKENS), _MOST_TOKENS, sample.max_tokens)
        warm = run(arm, replace(sample, prompt=prompt, max_tokens=length))
        paces[arm] = Pace(prefill, warm.decode_s / len(warm.tokens))
    return paces


def _prefill_pace(run: Runner, arm: Arm, sample: Job, longest: int, seconds: float) -> float:
    """From the longest probe that there is time for, since a GPU reads long prompts faster."""
    for size in _PREFILL_PROBES:
        prompt = tuple(islice(cycle(sample.prompt), max(2, min(size, longest))))
        took = run(arm, replace(sample, prompt=prompt, max_tokens=1)).stats.prefill_s
        if size >= longest or 4 * took > seconds:
            break
    return took / (len(prompt) - 1)
