"""The training loop."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
from tqdm import tqdm

from mlx_mtp.errors import MTPError
from mlx_mtp.models.trunk import Trunk
from mlx_mtp.train.arithmetic import arithmetic_for
from mlx_mtp.train.examples import Example
from mlx_mtp.train.objective import Objective, Parameters, initial_parameters
from mlx_mtp.train.optimizer import Optimizer
from mlx_mtp.train.workspace import Workspace

_BATCH_TOKENS = 2048
# Later draft steps cost as much as the first and teach little until the first is good.
_SINGLE_STEP_SHARE = 0.7
_WARM_UP_SHARE, _COOL_DOWN_SHARE = 0.03, 0.6
_CHECKPOINT_SECONDS = 60


@dataclass(frozen=True)
class Schedule:
    epochs: int
    draft_steps: int
    learning_rate: float
    seed: int

    def rate(self, progress: float) -> float:
        ramps = (progress / _WARM_UP_SHARE, (1 - progress) / _COOL_DOWN_SHARE)
        return self.learning_rate * min(1.0, *ramps)

    def steps(self, progress: float) -> int:
        return 1 if progress < _SINGLE_STEP_SHARE else self.draft_steps


def fit(
    trunk: Trunk,
    load_examples: Callable[[], list[Example]],
    schedule: Schedule,
    workspace: Workspace,
) -> Parameters:
    """Train from the workspace's checkpoint, if it has one for this data and schedule."""
    arithmetic, examples = arithmetic_for(trunk.kernels), load_examples()
    objective = Objective(trunk, arithmetic, examples)
    batches = list(_batches([len(example.hidden) for example in examples], schedule))
    plan = repr((schedule, len(examples)))
    done, saved = workspace.checkpoint(plan) or (0, initial_parameters(trunk, arithmetic))
    parameters = {key: value for key, value in saved.items() if "/" not in key}
    optimizer = Optimizer(arithmetic, {key: value for key, value in saved.items() if "/" in key})

    last_saved, agreement = time.monotonic(), None
    with tqdm(
        desc="Training", total=len(batches), initial=done, unit="update", mininterval=1
    ) as bar:
        for update in range(done + 1, len(batches) + 1):
            progress = (update - 0.5) / len(batches)
            batch = [examples[index] for index in batches[update - 1]]
            rng = np.random.default_rng([schedule.seed, update])
            gradients, agreed = objective.gradients(
                parameters, batch, schedule.steps(progress), rng
            )
            parameters = optimizer.step(parameters, gradients, schedule.rate(progress), update)
            del gradients
            mx.eval(parameters, optimizer.state, agreed)
            if not mx.isfinite(parameters["fc.weight"]).all():
                raise MTPError("Training diverged. Run again with a lower --learning-rate.")

            agreement = (
                float(agreed) if agreement is None else 0.9 * agreement + 0.1 * float(agreed)
            )
            bar.set_postfix_str(f"first draft right {agreement:.0%}", refresh=False)
            bar.update()
            if time.monotonic() - last_saved > _CHECKPOINT_SECONDS or update == len(batches):
                workspace.save_checkpoint(plan, update, {**parameters, **optimizer.state})
                # Fresh lazy arrays, so that the data read so far does not pile up in memory.
                examples, last_saved = load_examples(), time.monotonic()
    return parameters


def _batches(lengths: Sequence[int], schedule: Schedule) -> Iterator[list[int]]:
    rng = np.random.default_rng(schedule.seed)
    for _ in range(schedule.epochs):
        batch: list[int] = []
        for index in rng.permutation(len(lengths)).tolist():
            batch.append(index)
            if sum(lengths[i] for i in batch) >= _BATCH_TOKENS:
                yield batch
                batch = []
        if batch:
            yield batch
