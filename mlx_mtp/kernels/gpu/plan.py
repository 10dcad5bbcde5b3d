"""Chooses a variant for each operation, from what the check found."""

from collections.abc import Mapping
from typing import NamedTuple

from mlx_mtp.kernels.gpu.findings import JUDGED_ROWS, Findings
from mlx_mtp.kernels.gpu.operation import STOCK, STOCK_BY_ROW, Operation

# A round may take this many times as long as stock's.
SLOWEST = 1.2


class Choice(NamedTuple):
    """The variants for one row and for several. If they differ, their bits are equal."""

    for_one: str
    for_several: str
    exact: bool = True

    @property
    def is_own(self) -> bool:
        return self.for_several not in (STOCK, STOCK_BY_ROW)

    def seconds(self, findings: Findings, rows: int) -> float:
        return findings[self.for_one if rows == 1 else self.for_several].seconds.get(rows, 0.0)

    def __str__(self) -> str:
        if self.for_one != self.for_several:
            return f"{self.for_one} for one row, {self.for_several} for several"
        return self.for_one if self.exact else f"{self.for_one}, not exact"


BY_ROW = Choice(STOCK_BY_ROW, STOCK_BY_ROW)
INVARIANT_STOCK = Choice(STOCK, STOCK)
INEXACT = Choice(STOCK, STOCK, exact=False)

Plan = dict[Operation, Choice]


def first_choice(operation: Operation, findings: Findings) -> Choice:
    """The fastest exact choice that the operation is meant to have, or else stock row by row."""
    if operation.stock_is_invariant and findings[STOCK].failure:
        return BY_ROW
    passed = {name: found.digest for name, found in findings.items() if found.digest}
    twins = [
        Choice(one, other) for one in passed for other in passed if passed[one] == passed[other]
    ]
    if operation.stock_is_invariant:
        twins.append(INVARIANT_STOCK)

    def against_stock(choice: Choice) -> float:
        return sum(
            _ratio(choice.seconds(findings, rows), INEXACT.seconds(findings, rows))
            for rows in JUDGED_ROWS
        )

    return min(twins, key=against_stock, default=BY_ROW)


def round_seconds(plan: Plan, found: Mapping[Operation, Findings], rows: int) -> float:
    return sum(len(op.operands) * choice.seconds(found[op], rows) for op, choice in plan.items())


def keep_pace(plan: Plan, found: Mapping[Operation, Findings]) -> Plan:
    """Hand operations to stock, the costliest first, until a round is fast enough.

    Exactness is given up only if stock row by row cannot get there.
    """
    stock = {rows: round_seconds(dict.fromkeys(plan, INEXACT), found, rows) for rows in JUDGED_ROWS}

    def excess(candidate: Plan) -> float:
        ratios = (_ratio(round_seconds(candidate, found, rows), stock[rows]) for rows in stock)
        return sum(max(ratio - SLOWEST, 0) for ratio in ratios)

    movable = [op for op, choice in plan.items() if choice == BY_ROW or not op.stock_is_invariant]
    for fallback in (BY_ROW, INEXACT):
        trial = plan
        while excess(trial) > 0:
            best = min((trial | {operation: fallback} for operation in movable), key=excess)
            if excess(best) >= excess(trial):
                break
            trial = best
        if excess(trial) == 0:
            break
    return trial


def name_of(plan: Plan) -> str:
    """What runs, for the stats: "metal", with any operations that fell back."""
    fallen = {op.name for op, choice in plan.items() if choice in (BY_ROW, INEXACT)}
    return f"metal (stock {', '.join(sorted(fallen))})" if fallen else "metal"


def _ratio(seconds: float, stock_seconds: float) -> float:
    return seconds / stock_seconds if stock_seconds > 0 else 1.0
