"""Real rounds on a trunk and its head: off against the memory's speed, and scripted drafts."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import mlx.core as mx

from mlx_mtp.bench.engines import Engines
from mlx_mtp.bench.figures import decode_speedup, total
from mlx_mtp.bench.ratios import Ratio
from mlx_mtp.bench.runs import OFF, Arm, Clock, Job, Trial
from mlx_mtp.bench.schedule import arms_in_turn
from mlx_mtp.bench.scripted import ACCEPTANCE, ScriptedHead
from mlx_mtp.bench.synthetic import blank_tokenizer
from mlx_mtp.checkpoints.arrays import arrays_in
from mlx_mtp.checkpoints.loader import Model
from mlx_mtp.kernels.cpu.backend import CpuKernels
from mlx_mtp.models.trunk import Trunk

PROMPT_TOKENS, FEWEST_TOKENS, MOST_TOKENS = 16, 16, 64
# About what a trial costs for each token of its answer, in passes of one row.
PASSES_A_TOKEN = 5
_DEPTHS, _TIMED_DEPTH, _MOST_TRIALS = (2, 3, 4, 5), 3, 5
# Far more than any processor's caches hold.
_READ_BYTES, _READS = 2**29, 3


@dataclass(frozen=True)
class ScriptedDepth:
    depth: int
    decode_tps: float | None
    tokens_per_round: float | None
    expected_tokens_per_round: float
    decode_speedup: Ratio


@dataclass(frozen=True)
class RoundCosts:
    """The share is of a plain read's speed, for the weights that a token reads."""

    trials: int
    answer_tokens: int
    off_tps: float
    weights_gb: float | None
    read_gb_per_s: float | None
    share_of_read: float | None
    draft_step_s: float | None
    draft_step_over_pass: float | None
    scripted: list[ScriptedDepth]


def measure_rounds(
    model: Model,
    tokens: int,
    most_trials: int,
    deadline: float,
    on_progress: Callable[[str], None],
    clock: Clock,
) -> RoundCosts:
    head = ScriptedHead(model.drafter) if model.drafter else None
    engines = Engines(lambda: (replace(model, drafter=head), blank_tokenizer()), seed=0)
    arms = [OFF, *(Arm.fixed(depth) for depth in _DEPTHS if head)]
    job = Job("rounds", "", tuple(range(PROMPT_TOKENS)), tokens)
    on_progress("rounds, warming up")
    answer = engines.run(OFF, job).tokens
    if head:
        head.text = (*job.prompt, *answer)

    trials: list[Trial] = []
    steps: list[float] = []
    reads, took = [], 0.0
    while len(trials) < min(most_trials, _MOST_TRIALS) and (
        not trials or clock() + took < deadline
    ):
        started, trial = clock(), Trial(job)
        if head:
            head.step_seconds = steps
            engines.run(Arm.fixed(_TIMED_DEPTH), replace(job, max_tokens=FEWEST_TOKENS))
            head.step_seconds = None
        for arm in arms_in_turn(arms, len(trials)):
            on_progress(f"rounds, {arm.name}")
            trial.runs[arm] = engines.run(arm, job)
        reads += _read_speeds(model.trunk)
        trials.append(trial)
        took = clock() - started

    off_tps, weights = total(OFF, trials).decode_tps or 0, _weights_gb(model.trunk)
    read, step = (median(each) if each else None for each in (reads, steps))
    return RoundCosts(
        trials=len(trials),
        answer_tokens=tokens,
        off_tps=off_tps,
        weights_gb=weights,
        read_gb_per_s=read,
        share_of_read=weights and read and weights * off_tps / read,
        draft_step_s=step,
        draft_step_over_pass=step and step * off_tps,
        scripted=[_scripted(arm, trials) for arm in arms[1:]],
    )


def _scripted(arm: Arm, trials: list[Trial]) -> ScriptedDepth:
    assert isinstance(arm.depth, int)
    stats, speedup = total(arm, trials), decode_speedup(arm, OFF, trials)
    expected = sum(ACCEPTANCE**position for position in range(arm.depth + 1))
    return ScriptedDepth(arm.depth, stats.decode_tps, stats.tokens_per_round, expected, speedup)


def _weights_gb(trunk: Trunk) -> float | None:
    """None for a mixture of experts, where it depends on the token."""
    if any(getattr(trunk.args, name, 0) for name in ("num_experts", "n_routed_experts")):
        return None
    return sum(array.nbytes for array in arrays_in([trunk.layers, trunk.lm_head])) / 1e9


def _read_speeds(trunk: Trunk) -> list[float]:
    """In GB/s. There are none from stock MLX on a CPU, which cannot keep up with memory."""
    read: Any = mx.max if mx.default_device() == mx.gpu else None
    if isinstance(trunk.kernels, CpuKernels):
        read = trunk.kernels.extension.read_through
    if read is None:
        return []
    data, speeds = mx.arange(_READ_BYTES // 4, dtype=mx.uint32), []
    mx.eval(data)
    for _ in range(_READS):
        started = time.perf_counter()
        mx.eval(read(data))
        speeds.append(data.nbytes / 1e9 / (time.perf_counter() - started))
    return speeds
