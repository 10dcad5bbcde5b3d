"""The training loop."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
from tqdm import tqdm

from mlx_mtp.errors import MTPError
from mlx_mtp.models.trunk import Trunk
from mlx_mtp.train.arithmetic import arithmetic_for
from mlx_mtp.train.curriculum import Curriculum
from mlx_mtp.train.objective import Objective
from mlx_mtp.train.optimizer import Optimizer
from mlx_mtp.train.parameters import Parameters, Start

# Later draft steps teach a new head little until its first is good.
_SINGLE_STEP_SHARE = 0.5
_WARM_UP_SHARE, _COOL_DOWN_SHARE = 0.03, 0.6
_CHECKPOINT_SECONDS = 60
_BAR = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"


@dataclass(frozen=True)
class Schedule:
    tokens: int
    epochs: int
    draft_steps: int
    learning_rate: float
    seed: int
    adapts: bool

    def rate(self, progress: float) -> float:
        ramps = (progress / _WARM_UP_SHARE, (1 - progress) / _COOL_DOWN_SHARE)
        return self.learning_rate * min(1.0, *ramps)

    def steps(self, progress: float) -> int:
        return self.draft_steps if self.adapts or progress >= _SINGLE_STEP_SHARE else 1


def fit(
    trunk: Trunk,
    start: Start,
    curriculum: Curriculum,
    schedule: Schedule,
    publish: Callable[[Parameters], object],
) -> Parameters:
    """Train from the workspace's checkpoint, if it has one for this start and schedule.

    `publish` is given the head so far at each checkpoint.
    """
    arithmetic, workspace = arithmetic_for(trunk.kernels), curriculum.workspace
    plan = repr((schedule, start.parameters["fc.weight"][0, :8].tolist()))
    done, saved = workspace.checkpoint(plan) or (0, start.parameters)
    parameters = {key: value for key, value in saved.items() if "/" not in key}
    optimizer = Optimizer(arithmetic, {key: value for key, value in saved.items() if "/" in key})

    def save(updates: int) -> None:
        workspace.save_checkpoint(plan, updates, {**parameters, **optimizer.state})
        publish(optimizer.averages())
        curriculum.release_memory()

    batches = curriculum.batches(schedule.epochs, schedule.seed)
    last_saved, agreement, known, update = time.monotonic(), 0.0, 0, 0
    with tqdm(desc="Training", total=1.0, bar_format=_BAR, mininterval=1, smoothing=0) as bar:
        for update, (progress, places) in enumerate(batches, 1):
            if update <= done:
                bar.n = bar.initial = progress
                continue
            examples = curriculum.training()
            if len(examples) > known:
                objective = Objective(trunk, arithmetic, examples, start.experts)
                known = len(examples)
            rng = np.random.default_rng([schedule.seed, update])
            gradients, agreed = objective.gradients(
                parameters, [examples[i] for i in places], schedule.steps(progress), rng
            )
            parameters = optimizer.step(parameters, gradients, schedule.rate(progress), update)
            del gradients
            mx.eval(parameters, optimizer.state, agreed)
            if not mx.isfinite(parameters["fc.weight"]).all():
                raise MTPError("Training diverged. Run again with a lower --learning-rate.")

            agreement += (float(agreed) - agreement) * (0.1 if agreement else 1)
            bar.set_postfix_str(f"first draft right {agreement:.0%}", refresh=False)
            bar.update(progress - bar.n)
            if time.monotonic() - last_saved > _CHECKPOINT_SECONDS:
                save(done := update)
                last_saved = time.monotonic()
        bar.update(1 - bar.n)
    if update > done:
        save(update)
    return optimizer.averages()
