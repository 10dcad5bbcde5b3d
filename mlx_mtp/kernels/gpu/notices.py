"""Tells the user of each fallback, in one line for each cause."""

from collections.abc import Mapping

from mlx_mtp.kernels.gpu.findings import Findings
from mlx_mtp.kernels.gpu.operation import STOCK, Operation
from mlx_mtp.kernels.gpu.plan import INVARIANT_STOCK, SLOWEST, Choice, Plan

_REPORT = "Please report this with the output of `mlx-mtp doctor`."


def fallback_notices(plan: Plan, found: Mapping[Operation, Findings]) -> list[str]:
    """Operations that fell back for one cause share a line, which tells the worst outcome."""
    choices_by_cause: dict[tuple[str, str], list[Choice]] = {}
    for operation, choice in plan.items():
        if cause := _cause_and_cure(operation, choice, found[operation]):
            choices_by_cause.setdefault(cause, []).append(choice)
    return [
        f"{cause}. {_outcome(choices)}. {cure}"
        for (cause, cure), choices in choices_by_cause.items()
    ]


def _cause_and_cure(
    operation: Operation, choice: Choice, findings: Findings
) -> tuple[str, str] | None:
    if gap := operation.uncovered():
        cure = (
            "Use a model with affine weights and usual sizes, such as mlx-community's 4-bit ones."
        )
        return f"The metal kernels do not cover {gap}", cure
    if failed := [name for name, finding in findings.items() if finding.failure]:
        owner = "MLX's" if failed[0] == STOCK else "the metal"
        return f"On this Mac {owner} {operation.name} kernel {findings[failed[0]].failure}", _REPORT
    if not (choice.is_own or operation.stock_is_invariant):
        cause = (
            f"On this Mac the metal {operation.name} kernel makes a round over "
            f"{SLOWEST - 1:.0%} slower than stock MLX"
        )
        return (
            cause,
            "Keep it with --kernels metal, or time it again with `mlx-mtp doctor --model`.",
        )
    if len({finding.digest for finding in findings.values() if finding.digest}) > 1:
        return f"On this Mac the metal {operation.name} variants differ in their bits", _REPORT
    return None


def _outcome(choices: list[Choice]) -> str:
    if not all(choice.exact for choice in choices):
        return "Stock MLX runs instead, so tokens may vary with depth"
    if all(choice.is_own for choice in choices):
        return "A variant that passed runs instead, with the same tokens at any depth"
    if all(choice == INVARIANT_STOCK for choice in choices):
        return "Stock MLX runs instead, with the same tokens at any depth"
    return "Stock MLX runs instead, row by row, with the same tokens at any depth"
