"""Times a variant as a pass would run it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_mtp.kernels.gpu.check import Trial
from mlx_mtp.kernels.gpu.operation import Arrays, State, Variant, arrays_of, copy_of

_MOST_TURNS = 15


@dataclass(frozen=True)
class Stopwatch:
    """`chain` calls are timed together, at least `repeats` times, and the best time counts."""

    clock: Callable[[], float] = time.perf_counter
    chain: int = 8
    repeats: int = 3
    # Quick calls get more turns, until so many seconds are spent. An idle GPU runs at a low clock
    # for a while, which would count against the kernels that do more arithmetic.
    patience: float = 0.1
    # Handing work to a GPU and waiting for it takes long enough to hide a slow kernel.
    less_overhead: bool = True

    def seconds(self, trial: Trial, variants: dict[str, Variant], rows: int) -> dict[str, float]:
        """Each variant's time for one call.

        They take turns, so that heat or another program's work falls on all of them alike.
        """
        runners = (_idle, *variants.values())
        turns: list[list[float]] = []
        while self._wants_another(turns):
            turns.append([self._time_chain(trial, variant, rows) for variant in runners])
        idle, *best = map(min, zip(*turns, strict=True))
        overhead = idle if self.less_overhead else 0.0
        return {
            name: max(seconds - overhead, 0.0) / self.chain
            for name, seconds in zip(variants, best, strict=True)
        }

    def _wants_another(self, turns: list[list[float]]) -> bool:
        if len(turns) < self.repeats:
            return True
        return len(turns) < _MOST_TURNS and sum(map(sum, turns)) < self.patience

    def _time_chain(self, trial: Trial, variant: Variant, rows: int) -> float:
        """Independent calls would overlap, and a repeated matrix would stay in the GPU's cache."""
        operands = trial.operation.operands
        first, *others = (x[:rows] for x in trial.inputs)
        states = [copy_of(trial.state) for _ in range(self.chain)]
        mx.eval(first, others, [arrays_of([], state) for state in states])

        results, x, always = [], first, mx.array(True)
        for index in range(self.chain):
            outputs, state = variant(operands[index % len(operands)], [x, *others], states.pop())
            results += arrays_of(outputs, state)
            # The same input again, which the GPU cannot have until this output is there.
            x = mx.where(always, first, outputs[0].flatten()[:1].astype(first.dtype))
        started = self.clock()
        mx.eval(results, x)
        return self.clock() - started


def _idle(operand: Any, inputs: Arrays, state: State) -> tuple[Arrays, State]:
    return inputs, state
