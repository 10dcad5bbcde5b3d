"""Puts any back end through the Metal check afresh, for a report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from mlx_mtp.kernels.gpu.backend import MetalKernels
from mlx_mtp.kernels.gpu.findings import Examiner, Findings
from mlx_mtp.kernels.gpu.notices import fallback_notices
from mlx_mtp.kernels.gpu.operation import STOCK, Arrays, Operation, State, Variant
from mlx_mtp.kernels.gpu.plan import (
    INEXACT,
    Choice,
    Plan,
    first_choice,
    keep_pace,
    name_of,
    round_seconds,
)
from mlx_mtp.kernels.gpu.timing import Stopwatch
from mlx_mtp.kernels.interface import Kernels, Packed
from mlx_mtp.kernels.operands import Matrix

_GPU_ROWS = (1, 2, 3, 4, 5, 8)
# Stock MLX is slow on a CPU, and the cpu kernels round a matmul's inputs to 8 bits.
_CPU_EXAMINER = Examiner(
    Stopwatch(chain=1, patience=0, less_overhead=False), row_counts=(1, 2, 5, 8), tolerance=0.08
)


@dataclass(frozen=True)
class Survey:
    """What the check found, and what the back end would make of it.

    A trunk's pass runs `operations`. The findings and the plan also cover their alternatives, and
    the drafter's own.
    """

    row_counts: Sequence[int]
    operations: Sequence[Operation]
    found: dict[Operation, Findings]
    plan: Plan
    name: str
    exact: bool
    notices: list[str] = field(default_factory=list)

    @property
    def failures(self) -> int:
        return sum(bool(f.failure) for findings in self.found.values() for f in findings.values())

    def chosen_seconds(self, rows: int) -> float:
        return round_seconds({op: self.plan[op] for op in self.operations}, self.found, rows)

    def stock_seconds(self, rows: int) -> float:
        return round_seconds(dict.fromkeys(self.operations, INEXACT), self.found, rows)


def survey(
    kernels: Kernels,
    operations: Sequence[Operation],
    keep: bool,
    of_drafter: Sequence[Operation] = (),
) -> Survey:
    """With `keep`, the findings replace those that the `metal` back end has on disk."""
    examined = _with_alternatives([*operations, *of_drafter])
    if isinstance(kernels, MetalKernels):
        return _survey_metal(kernels, operations, examined, keep)
    examiner = Examiner(row_counts=_GPU_ROWS) if mx.default_device() == mx.gpu else _CPU_EXAMINER
    own = [] if kernels.name == "reference" else [kernels.name]
    found = examiner.examine(
        {op: {name: _through(kernels, op) for name in own} | {STOCK: op.stock} for op in examined}
    )
    plan = dict.fromkeys(found, Choice(kernels.name, kernels.name) if own else INEXACT)
    passed = not any(findings[name].failure for findings in found.values() for name in own)
    exact = kernels.exact and passed
    return Survey(examiner.row_counts, operations, found, plan, kernels.name, exact)


def _survey_metal(
    kernels: MetalKernels,
    operations: Sequence[Operation],
    examined: Sequence[Operation],
    keep: bool,
) -> Survey:
    examiner = Examiner(kernels.checker.examiner.stopwatch, _GPU_ROWS)
    found = examiner.examine({op: op.variants(kernels.library) for op in examined})
    if keep:
        kernels.checker.store.add(found)
    plan = {operation: first_choice(operation, findings) for operation, findings in found.items()}
    if not kernels.insist:
        plan |= keep_pace({operation: plan[operation] for operation in operations}, found)
    exact = all(choice.exact for choice in plan.values())
    notices = fallback_notices(plan, found)
    return Survey(_GPU_ROWS, operations, found, plan, name_of(plan), exact, notices)


def _with_alternatives(operations: Sequence[Operation]) -> list[Operation]:
    return [each for operation in operations for each in (operation, *operation.alternatives())]


def _through(kernels: Kernels, operation: Operation) -> Variant:
    packed: dict[int, Packed] = {}

    def pack_once(matrix: Matrix) -> Packed:
        if id(matrix) not in packed:
            packed[id(matrix)] = kernels.pack(matrix)
        return packed[id(matrix)]

    def run(operand: Any, inputs: Arrays, state: State) -> tuple[Arrays, State]:
        return operation.through(kernels, operation.packed(operand, pack_once), inputs, state)

    return run
