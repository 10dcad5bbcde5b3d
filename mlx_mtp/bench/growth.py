"""Measuring a chat as it grows: off and a drafting arm, each with a prefix cache and cold."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mlx_mtp.bench.calibration import Pace
from mlx_mtp.bench.engines import Engines
from mlx_mtp.bench.histories import History
from mlx_mtp.bench.runs import OFF, Arm, Clock, Job, Trial
from mlx_mtp.bench.schedule import arms_in_turn
from mlx_mtp.bench.setup import Settings, Setup
from mlx_mtp.errors import MTPError

AGENT, CONTEXT = "agent", "context"
_ANSWER_TOKENS, _WARM_UP_TOKENS = 48, 32

# One length's trials. Only the first has cold runs, and only if there was time.
Step = list[Trial]


@dataclass
class Growth:
    """`arms` are the cold ones, off first. Each has a `with_cache` twin."""

    scenario: str
    model: dict[str, Any]
    settings: dict[str, Any]
    arms: list[Arm]
    # Whether a prompt gives the same bits however it was cut into chunks.
    cuts_are_exact: bool
    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    interrupted: bool = False


def measure_growth(
    engines: Engines,
    scenario: str,
    lengths: Sequence[int],
    settings: Settings,
    on_progress: Callable[[str], None] = lambda activity: None,
    clock: Clock = time.perf_counter,
) -> Growth:
    """Ctrl-C ends it early, with the steps that had finished."""
    deadline = clock() + settings.minutes * 60
    setup = Setup(engines, settings, depths=())
    history = History(setup.encoder, settings.max_tokens or _ANSWER_TOKENS, settings.temps[0])
    arms, limit = setup.arms[:2], setup.encoder.context_length
    used = setup.used | {"lengths": lengths, "max_tokens": history.max_tokens, "repeats": None}
    is_exact = engines.model.trunk.kernels.for_prompts.exact
    result = Growth(scenario, setup.facts, used, arms, is_exact, notes=setup.notes)
    lengths = _within(lengths, limit - history.max_tokens, result.notes)

    def run(trial: Trial, some: Sequence[Arm]) -> None:
        for arm in arms_in_turn(some, sum(map(len, result.steps))):
            on_progress(f"{trial.job.name}, {arm.name}")
            trial.runs[arm] = engines.run(arm, trial.job)

    try:
        for at, length in enumerate(lengths):
            jobs = history.next_turn(length) if scenario == AGENT else history.next_length(length)
            if max(len(job.prompt) for job in jobs) + history.max_tokens > limit:
                result.notes.append(f"The chat then filled the context of {limit:,} tokens.")
                lengths = lengths[:at]
                break
            if not at:
                run(Trial(_warm_up(jobs[0])), arms)
            step = [Trial(job) for job in jobs]
            for trial in step:
                run(trial, [arm.with_cache() for arm in arms])
            wants_cold, goes_on = _what_fits(step, lengths[at:], deadline - clock())
            if wants_cold:
                run(step[0], arms)
            result.steps.append(step)
            if not goes_on:
                break
            if scenario == AGENT:
                history.answer(step[0].runs[OFF.with_cache()].text)
    except KeyboardInterrupt:
        result.interrupted = True
        return result
    if not result.steps:
        raise MTPError(f"The context of {limit:,} tokens is too short. Lower --max-tokens.")
    if len(result.steps) < len(lengths) or any(OFF not in s[0].runs for s in result.steps):
        result.notes.append("Some runs were left out to fit the time. Raise --minutes to run all.")
    return result


def _within(lengths: Sequence[int], most: int, notes: list[str]) -> list[int]:
    if max(lengths) > most:
        notes.append(f"Prompts were limited to {most:,} tokens, to leave room in the context.")
    return sorted({max(min(length, most), 1) for length in lengths})


def _warm_up(job: Job) -> Job:
    return replace(job, name="warm-up", prompt=job.prompt[-_WARM_UP_TOKENS:])


def _what_fits(step: Step, lengths: Sequence[int], seconds: float) -> tuple[bool, bool]:
    """Whether to run this step cold too, and whether another step can follow.

    The last step that is reached always runs cold, since it shows the most.
    """
    runs = step[0].runs.values()
    pace = Pace(
        sum(r.stats.prefill_s / (r.stats.prompt_tokens - r.stats.cached_tokens) for r in runs),
        sum(run.decode_s for run in runs),
    )

    def cold(length: int) -> float:
        return length * pace.prefill + pace.decode

    needs = [
        (length - lengths[0]) * pace.prefill + steps * len(step) * pace.decode + cold(length)
        for steps, length in enumerate(lengths[1:], 1)
    ]
    reserved = max((need for need in needs if need <= seconds), default=None)
    return reserved is None or reserved + cold(lengths[0]) <= seconds, reserved is not None
