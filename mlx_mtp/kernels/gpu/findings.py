"""Checks and times every variant of each operation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import mlx.core as mx
from tqdm import tqdm

from mlx_mtp.kernels.gpu.check import TOLERANCE, CheckFailed, Trial
from mlx_mtp.kernels.gpu.operation import STOCK, STOCK_BY_ROW, Operation, Variant
from mlx_mtp.kernels.gpu.timing import Stopwatch

# A round with speculation off, and a usual one with it on.
JUDGED_ROWS = (1, 5)
# MLX raises the first for a failed build or a GPU fault, and the second for too many threads.
_DEVICE_ERRORS = (RuntimeError, ValueError)
_RAISED = "does not build or run"


@dataclass
class Finding:
    """What became of one variant. `seconds` is for one call, by its rows."""

    failure: str | None = None
    # Only our own variants have one. Those with equal digests gave the same bits.
    digest: str | None = None
    seconds: dict[int, float] = field(default_factory=dict)

    @property
    def is_lasting(self) -> bool:
        """An exception may only mean that memory was short at the time."""
        return not (self.failure or "").startswith(_RAISED)


Findings = dict[str, Finding]


@dataclass(frozen=True)
class Examiner:
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    row_counts: Sequence[int] = JUDGED_ROWS
    tolerance: float = TOLERANCE

    def examine(self, work: Mapping[Operation, dict[str, Variant]]) -> dict[Operation, Findings]:
        """On a terminal, a bar shows the progress."""
        found = {}
        for operation in tqdm(work, "Checking kernels", unit="op", leave=False, disable=None):
            try:
                found[operation] = self._examine_one(operation, work[operation])
            except _DEVICE_ERRORS as error:
                # Nothing is known for sure, so only what is exact by construction is left.
                found[operation] = {
                    name: Finding(None if name == STOCK_BY_ROW else _raised(error))
                    for name in work[operation]
                }
            mx.clear_cache()
        return found

    def _examine_one(self, operation: Operation, variants: dict[str, Variant]) -> Findings:
        trial = Trial(operation, self.tolerance)
        findings = {name: _check(trial, name, variant) for name, variant in variants.items()}
        # Stock is timed even if it fails, being the yardstick and the last resort.
        usable = {n: v for n, v in variants.items() if n == STOCK or not findings[n].failure}
        for rows in self.row_counts:
            for name, seconds in self.stopwatch.seconds(trial, usable, rows).items():
                findings[name].seconds[rows] = seconds
        if STOCK_BY_ROW in findings:
            # At one row they are the same call, and noise should not choose between them.
            findings[STOCK_BY_ROW].seconds[1] = findings[STOCK].seconds[1]
        return findings


def _check(trial: Trial, name: str, variant: Variant) -> Finding:
    try:
        if name not in (STOCK, STOCK_BY_ROW):
            return Finding(digest=trial.check_own(variant))
        if name == STOCK and trial.operation.stock_is_invariant:
            trial.check_stock()
        return Finding()
    except CheckFailed as failure:
        return Finding(str(failure))
    except _DEVICE_ERRORS as error:
        return Finding(_raised(error))


def _raised(error: Exception) -> str:
    # The compiler's own complaint comes some lines into MLX's message.
    lines = str(error).strip().splitlines() or [type(error).__name__]
    gist = next((line for line in lines if "error:" in line), lines[0])
    return f"{_RAISED} ({gist.strip()[:160]})"
