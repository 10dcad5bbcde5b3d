"""From trials to each arm's figures."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from statistics import fmean
from typing import Any

from mlx_mtp.bench.checks import is_looping
from mlx_mtp.bench.ratios import Ratio, ratio_of_totals
from mlx_mtp.bench.runs import AUTO, OFF, STOCK, Arm, Run, Trial
from mlx_mtp.engine.stats import Stats


@dataclass(frozen=True)
class ArmFigures:
    """A speed-up is above 1 when the arm is faster than off, and a cost when it is slower."""

    trials: int
    decode_tps: float
    decode_speedup: Ratio
    wall_speedup: Ratio
    ttft_s: float
    ttft_cost: Ratio
    prefill_tps: float
    prefill_cost: Ratio
    break_even_tokens: int | None
    drafted: int
    acceptance_rate: float | None
    acceptance_by_position: list[float] | None
    acceptance_rate_with_loops: float | None
    mean_depth: float | None
    tokens_per_round: float | None
    peak_memory_gb: float


@dataclass(frozen=True)
class AgainstStock:
    """`off` is off on stock's own jobs, and the speed-ups are off's over stock."""

    off: ArmFigures
    decode_speedup: Ratio
    prefill_speedup: Ratio


@dataclass(frozen=True)
class Group:
    """The figures of some prompts at one temperature."""

    prompts: int
    mean_prompt_tokens: float
    mean_answer_tokens: float
    all_looping: bool
    arms: dict[str, ArmFigures]
    best_fixed: str
    auto_over_best_fixed: Ratio | None
    auto_over_compared: dict[str, Ratio]
    against_stock: AgainstStock | None


def group_figures(
    arms: Sequence[Arm], trials: Sequence[Trial], stock_trials: Sequence[Trial]
) -> Group:
    figures = {STOCK.name: arm_figures(STOCK, stock_trials)} if stock_trials else {}
    figures |= {arm.name: arm_figures(arm, trials) for arm in arms}
    fixed = [arm for arm in arms if arm.depth != AUTO.depth]
    best = max(fixed, key=lambda arm: figures[arm.name].decode_speedup.value)
    sound = without_loops(trials)
    return Group(
        prompts=len({trial.job.name for trial in trials}),
        mean_prompt_tokens=fmean(len(trial.job.prompt) for trial in trials),
        mean_answer_tokens=fmean(len(trial.runs[OFF].tokens) for trial in trials),
        all_looping=all(map(is_looping, trials)),
        arms=figures,
        best_fixed=best.name,
        auto_over_best_fixed=decode_speedup(AUTO, best, sound) if AUTO in arms else None,
        auto_over_compared={
            arm.name: decode_speedup(AUTO, arm, sound)
            for arm in arms
            if AUTO in arms and arm not in (AUTO, *fixed)
        },
        against_stock=_against_stock(stock_trials) if stock_trials else None,
    )


def arm_figures(arm: Arm, trials: Sequence[Trial]) -> ArmFigures:
    """Looping answers count only for what they cannot inflate: the prompt's cost, and memory."""
    sound = without_loops(trials)
    runs, decoded = [trial.runs[arm] for trial in trials], total(arm, sound)
    speedup = decode_speedup(arm, OFF, sound)
    token_seconds = (decoded.wall_s - decoded.prefill_s) / decoded.generated_tokens
    head_start = fmean(t.runs[arm].stats.prefill_s - t.runs[OFF].stats.prefill_s for t in trials)
    break_even = None
    if arm.drafts and speedup.value > 1:
        break_even = max(1, math.ceil(head_start / (token_seconds * (speedup.value - 1))))
    everything = total(arm, trials)
    return ArmFigures(
        trials=len(trials),
        decode_tps=1 / token_seconds,
        decode_speedup=speedup,
        wall_speedup=ratio_of_totals([_wall_seconds(OFF, arm, trial) for trial in sound]),
        ttft_s=fmean(map(_ttft, runs)),
        ttft_cost=_cost(arm, OFF, trials, _ttft),
        prefill_tps=sum(len(trial.job.prompt) - 1 for trial in trials) / everything.prefill_s,
        prefill_cost=_cost(arm, OFF, trials, _prefill),
        break_even_tokens=break_even,
        drafted=everything.drafted,
        acceptance_rate=decoded.acceptance_rate,
        acceptance_by_position=decoded.acceptance_by_position,
        acceptance_rate_with_loops=everything.acceptance_rate,
        mean_depth=decoded.mean_depth,
        tokens_per_round=decoded.tokens_per_round,
        peak_memory_gb=max(run.peak_bytes for run in runs) / 1e9,
    )


def trial_data(trial: Trial) -> dict[str, Any]:
    job, off = trial.job, trial.runs.get(OFF) or trial.runs.get(OFF.with_cache())
    runs = {
        arm.name: run.stats.as_dict()
        | {"prefill_s": run.stats.prefill_s, "peak_memory_gb": run.peak_bytes / 1e9}
        for arm, run in trial.runs.items()
    }
    return {
        "prompt": job.name,
        "kind": job.kind,
        "temp": job.temp,
        "max_tokens": job.max_tokens,
        "loops": off and is_looping(trial),
        "answer": off and off.text,
        "runs": runs,
    }


def without_loops(trials: Sequence[Trial]) -> Sequence[Trial]:
    """All of them if all loop, which the report then says, or if no arm drafts."""
    if not any(arm.drafts for arm in trials[0].runs):
        return trials
    return [trial for trial in trials if not is_looping(trial)] or trials


def _against_stock(trials: Sequence[Trial]) -> AgainstStock:
    return AgainstStock(
        off=arm_figures(OFF, trials),
        decode_speedup=decode_speedup(OFF, STOCK, trials),
        prefill_speedup=_cost(STOCK, OFF, trials, _prefill),
    )


def decode_speedup(arm: Arm, base: Arm, trials: Sequence[Trial]) -> Ratio:
    return ratio_of_totals([(_decode(base, trial), _decode(arm, trial)) for trial in trials])


def _cost(arm: Arm, base: Arm, trials: Sequence[Trial], seconds: Callable[[Run], float]) -> Ratio:
    return ratio_of_totals([(seconds(t.runs[arm]), seconds(t.runs[base])) for t in trials])


def _decode(arm: Arm, trial: Trial) -> float:
    """Seconds for the trial's shortest answer, since an arm that is not exact may end elsewhere."""
    run, length = trial.runs[arm], min(len(run.tokens) for run in trial.runs.values())
    return run.decode_s / len(run.tokens) * length


def _wall_seconds(first: Arm, second: Arm, trial: Trial) -> tuple[float, float]:
    def wall(arm: Arm) -> float:
        return _prefill(trial.runs[arm]) + _decode(arm, trial)

    return wall(first), wall(second)


def _prefill(run: Run) -> float:
    return run.stats.prefill_s


def _ttft(run: Run) -> float:
    assert run.stats.ttft_s is not None
    return run.stats.ttft_s


def total(arm: Arm, trials: Sequence[Trial]) -> Stats:
    """The runs as if they were one answer, so that `Stats` alone defines its rates."""
    parts = [trial.runs[arm].stats for trial in trials]
    return replace(
        parts[0],
        generated_tokens=sum(part.generated_tokens for part in parts),
        rounds=sum(part.rounds for part in parts),
        prefill_s=sum(part.prefill_s for part in parts),
        wall_s=sum(part.wall_s for part in parts),
        drafted_by_position=_add_up([part.drafted_by_position for part in parts]),
        accepted_by_position=_add_up([part.accepted_by_position for part in parts]),
    )


def _add_up(counts: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(map(sum, zip_longest(*counts, fillvalue=0)))
