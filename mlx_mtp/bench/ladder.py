"""Measuring the ladder: our arms against off, and then stock against off."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mlx_mtp.bench import sizing
from mlx_mtp.bench.calibration import Pace, calibrate
from mlx_mtp.bench.engines import Engines
from mlx_mtp.bench.prompts import LONG, Prompt
from mlx_mtp.bench.runs import OFF, STOCK, Arm, Clock, Job, Run, Trial
from mlx_mtp.bench.schedule import arms_in_turn, jobs_until
from mlx_mtp.bench.setup import Settings, Setup
from mlx_mtp.bench.stock import StockLeftOut
from mlx_mtp.errors import MTPError, notify

DEFAULT_DEPTHS = (1, 2, 3, 4, 5)
_STOCK_SHARE = 0.2
_CALIBRATION_SHARE = 0.08


@dataclass
class Measurements:
    """Stock has trials of its own, each with a run of off, since it may need smaller jobs."""

    model: dict[str, Any]
    settings: dict[str, Any]
    arms: list[Arm]
    trials: list[Trial] = field(default_factory=list)
    stock_trials: list[Trial] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    interrupted: bool = False
    seconds: float = 0.0


class Ladder:
    def __init__(
        self,
        engines: Engines,
        prompts: Sequence[Prompt],
        settings: Settings,
        on_progress: Callable[[str], None] = lambda activity: None,
        clock: Clock = time.perf_counter,
    ) -> None:
        self.engines = engines
        self.prompts = prompts
        self.settings = settings
        self.on_progress = on_progress
        self.clock = clock

        setup = Setup(engines, settings, DEFAULT_DEPTHS)
        self.encoder = setup.encoder
        self.result = Measurements(setup.facts, setup.used, setup.arms, notes=setup.notes)

    def measure(self) -> Measurements:
        """Ctrl-C ends it early, with the runs that had finished."""
        started, seconds = self.clock(), self.settings.minutes * 60
        stock_seconds = 0 if self.settings.no_stock else seconds * _STOCK_SHARE
        try:
            jobs, off_pace = self._measure_ours(seconds - stock_seconds)
            if not self.settings.no_stock:
                self._measure_stock(jobs, off_pace, stock_seconds)
        except StockLeftOut as reason:
            self.result.notes.append(f"Stock mlx-lm was left out: {reason}.")
        except KeyboardInterrupt:
            self.result.interrupted = True
        self.result.seconds = self.clock() - started
        return self.result

    def _measure_ours(self, seconds: float) -> tuple[list[Job], Pace]:
        settings, arms = self.settings, self.result.arms
        deadline = self.clock() + seconds
        paces = self._calibrate(arms, seconds * _CALIBRATION_SHARE)
        pace = sum(paces.values(), Pace(0, 0))
        plan = sizing.plan_ladder(
            self.prompts,
            self.encoder,
            settings.temps,
            settings.max_tokens,
            pace,
            max(deadline - self.clock(), 0),
        )
        if not plan.jobs:
            raise MTPError(f"{' '.join(plan.notes)} There is nothing else to run.")
        self.result.notes += plan.notes
        if (least := len(settings.temps) * pace.seconds(plan.jobs[0])) > seconds:
            notify(
                f"One prompt through every arm takes about {least / 60:.2g} minutes, which is "
                "over the time. Use fewer --depths or a smaller --max-tokens to shorten it."
            )

        self._run_trials(self.result.trials, arms, plan.jobs, pace, deadline)
        self._note_missed(plan.jobs)
        return plan.jobs, paces[OFF]

    def _note_missed(self, planned: Sequence[Job]) -> None:
        ran = [trial.job for trial in self.result.trials]
        done, wanted = (len({job.name for job in jobs}) for jobs in (ran, planned))
        if done < wanted:
            kinds = sorted({job.kind for job in planned} - {job.kind for job in ran})
            gaps = f", and none of kind {', '.join(kinds)}" if kinds else ""
            self.result.notes.append(
                f"The time allowed {done:,} of the {wanted:,} prompts{gaps}. "
                "Raise --minutes to run more."
            )

    def _measure_stock(self, jobs: Sequence[Job], off_pace: Pace, seconds: float) -> None:
        deadline, trials = self.clock() + seconds, self.result.stock_trials
        self.on_progress("loading stock")
        self.engines.load_stock(seconds, self.clock)
        pace = self._calibrate([STOCK], seconds * _CALIBRATION_SHARE)[STOCK]
        left = max(deadline - self.clock(), 0)
        plan = sizing.plan_stock(jobs, pace + off_pace, left)
        self.result.notes += plan.notes
        if self.engines.both_fit:
            self._run_trials(trials, [STOCK, OFF], plan.jobs, pace + off_pace, deadline)
            return

        self.result.notes.append(
            "Two copies of the model would not fit in memory, so stock and off ran one after the "
            "other instead of taking turns. Heat or other work may favour either."
        )
        kept_for_off = left * off_pace.decode / (pace + off_pace).decode
        self._run_trials(trials, [STOCK], plan.jobs, pace, deadline - kept_for_off)
        for trial in trials:
            trial.runs[OFF] = self._run(OFF, trial.job)

    def _calibrate(self, arms: Sequence[Arm], seconds: float) -> dict[Arm, Pace]:
        self.on_progress("warming up")
        encoded = [self.encoder.encode(prompt) for prompt in self.prompts]
        context = self.encoder.context_length
        prompt = min(encoded, key=len)[-min(context // 2, sizing.FULL_ANSWER) :]
        sample = Job("warm-up", "", prompt, context - len(prompt), max(self.settings.temps))
        longest = min(max(map(len, encoded)), context - 1)
        return calibrate(self._run, arms, sample, longest, seconds)

    def _run_trials(
        self,
        trials: list[Trial],
        arms: Sequence[Arm],
        jobs: Sequence[Job],
        pace: Pace,
        deadline: float,
    ) -> None:
        for job in jobs_until(deadline, jobs, self.settings.repeats, pace, self.clock):
            alike = [trial for trial in trials if trial.job.temp == job.temp]
            if job.kind == LONG and all(trial.job.kind != LONG for trial in trials):
                # Or the first arm alone would pay for growing the tables and buffers.
                self._run(arms[0], replace(job, max_tokens=1))
            trials.append(trial := Trial(job))
            for arm in arms_in_turn(arms, len(alike)):
                trial.runs[arm] = self._run(arm, job)

    def _run(self, arm: Arm, job: Job) -> Run:
        self.on_progress(f"{job.kind or job.name}, {arm.name}")
        return self.engines.run(arm, job)
