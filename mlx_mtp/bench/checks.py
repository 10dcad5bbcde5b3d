"""What can make a figure wrong or misleading: tokens that differ from off's, and loops."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest

from mlx_mtp.bench.runs import OFF, Arm, Trial

_PHRASE = 6
_SHORTEST_LOOP = 24
_LOOPING_SHARE = 0.85
_TOKENS_SHOWN = 6


@dataclass(frozen=True)
class Difference:
    """Where an arm first left off's answer. `exact` means that it had promised not to."""

    arm: str
    exact: bool
    prompt: str
    temp: float
    position: int
    off_token: int | None
    arm_token: int | None
    text_before: str
    off_text: str
    arm_text: str
    answers_differing: int
    answers: int


def is_looping(trial: Trial) -> bool:
    answer = trial.runs[OFF]
    return loops(answer.tokens, answer.text)


@cache
def loops(tokens: tuple[int, ...], text: str) -> bool:
    # Words too, since nesting can loop while its indentation, and so its tokens, keep changing.
    return _ends_repeating(tokens) or _ends_repeating(text.split())


def _ends_repeating(items: Sequence[Hashable]) -> bool:
    """Whether the last third is almost all phrases that came before.

    Phrases rather than a strict period, since a numbered list can loop while its numbers rise.
    """
    seen: set[tuple[Hashable, ...]] = set()
    repeated: set[int] = set()
    for start in range(len(items) - _PHRASE + 1):
        phrase = tuple(items[start : start + _PHRASE])
        if phrase in seen:
            repeated.update(range(start, start + _PHRASE))
        seen.add(phrase)
    tail = max(len(items) // 3, _SHORTEST_LOOP)
    return sum(at >= len(items) - tail for at in repeated) >= _LOOPING_SHARE * tail


def first_difference(
    arm: Arm, trials: Sequence[Trial], decode: Callable[[list[int]], str]
) -> Difference | None:
    differing = [trial for trial in trials if trial.runs[arm].tokens != trial.runs[OFF].tokens]
    if not differing:
        return None
    broken = [t for t in differing if t.runs[arm].stats.exact and t.runs[OFF].stats.exact]
    trial = (broken or differing)[0]
    off, own = list(trial.runs[OFF].tokens), list(trial.runs[arm].tokens)
    at, (off_token, arm_token) = next(
        (at, pair) for at, pair in enumerate(zip_longest(off, own)) if pair[0] != pair[1]
    )
    return Difference(
        arm=arm.name,
        exact=bool(broken),
        prompt=trial.job.name,
        temp=trial.job.temp,
        position=at,
        off_token=off_token,
        arm_token=arm_token,
        text_before=decode(off[max(at - _TOKENS_SHOWN, 0) : at]),
        off_text=decode(off[at : at + _TOKENS_SHOWN]),
        arm_text=decode(own[at : at + _TOKENS_SHOWN]),
        answers_differing=len(differing),
        answers=len(trials),
    )
