"""What can make a figure wrong or misleading: tokens that differ from off's, and loops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from mlx_mtp.bench.document import counted
from mlx_mtp.bench.runs import OFF, Arm, Trial
from mlx_mtp.chat.loops import loops

_TOKENS_SHOWN = 6


@dataclass(frozen=True)
class Difference:
    """Where an arm first left `base`'s answer. `exact` means that it had promised not to."""

    arm: str
    base: str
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

    def __str__(self) -> str:
        promise = "is exact, yet" if self.exact else "is not an exact arm, and"
        return (
            f"{self.arm} {promise} differs from {self.base} in {self.answers_differing} of "
            f"{counted(self.answers, 'answer')}. First in {self.prompt} at temperature "
            f"{self.temp:g}, token {self.position + 1}: after {self.text_before!r}, "
            f"{self.base} wrote {self.off_text!r} and {self.arm} {self.arm_text!r}."
        )


def failure(differences: Sequence[Difference]) -> str | None:
    """The verdict, if a promise was broken."""
    broken = "; ".join(difference.arm for difference in differences if difference.exact)
    return f"FAILED: {broken} wrote other tokens than off. This is a bug." if broken else None


def is_looping(trial: Trial) -> bool:
    answer = trial.runs.get(OFF) or trial.runs[OFF.with_cache()]
    return loops(answer.tokens, answer.text)


def first_difference(
    arm: Arm,
    trials: Sequence[Trial],
    decode: Callable[[list[int]], str],
    base: Arm = OFF,
    promised: bool = True,
) -> Difference | None:
    trials = [trial for trial in trials if arm in trial.runs and base in trial.runs]
    differing = [trial for trial in trials if trial.runs[arm].tokens != trial.runs[base].tokens]
    if not differing:
        return None
    broken = [t for t in differing if promised and all(t.runs[a].stats.exact for a in (arm, base))]
    trial = (broken or differing)[0]
    off, own = list(trial.runs[base].tokens), list(trial.runs[arm].tokens)
    at, (off_token, arm_token) = next(
        (at, pair) for at, pair in enumerate(zip_longest(off, own)) if pair[0] != pair[1]
    )
    return Difference(
        arm=arm.name,
        base=base.name,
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
