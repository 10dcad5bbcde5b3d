"""Checks a variant on the device: against stock MLX, and for the same bits at every row count."""

import hashlib
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mtp.kernels.gpu.operation import (
    Arrays,
    Operation,
    State,
    Variant,
    arrays_of,
    copy_of,
    in_passes,
)

# The rows run once in these passes and once all together, which is past every size at which
# stock changes kernel, and makes ours tile.
PASSES = (1, 2, 3, 4, 5, 6, 7, 8)
ROWS = sum(PASSES)
# Several roundings to bfloat16 stay well within this. A miscompiled kernel is far outside it.
TOLERANCE = 0.02

WRONG = "gives wrong results"
VARIES = "changes its bits with the row count"


class CheckFailed(Exception):
    """The message completes a sentence that starts with the variant's name."""


class Trial:
    """Seeded inputs for one operation, which all of its variants are run on."""

    def __init__(self, operation: Operation, tolerance: float = TOLERANCE) -> None:
        random = np.random.default_rng(0)
        self.operation = operation
        self.tolerance = tolerance
        self.inputs = operation.sample_inputs(ROWS, random)
        self.state = operation.sample_state(ROWS, random)
        mx.eval(arrays_of(self.inputs, self.state))
        self._expected: list[mx.array] = []

    def check_own(self, variant: Variant) -> str:
        """Raise `CheckFailed`, or return a digest of the variant's float32 results."""
        operation = self.operation
        self.check_close(self.results(variant, operation.operand, self.inputs, PASSES))
        results = self.check_invariant(variant, operation.unrounded(), self.inputs)
        self.check_close(results)
        digest = hashlib.sha256()
        for array in results:
            digest.update(np.array(_bits(array)).tobytes())
        return digest.hexdigest()[:16]

    def check_stock(self) -> None:
        """Stock has other kernels for float32, so both types are tried."""
        operation = self.operation

        def with_evidence(operand: Any, inputs: Arrays, state: State) -> tuple[Arrays, State]:
            outputs, state = operation.stock(operand, inputs, state)
            return [*outputs, *operation.evidence(inputs)], state

        self.check_invariant(with_evidence, operation.operand, self.inputs)
        wide = operation.widen(self.inputs)
        if wide[0].dtype != self.inputs[0].dtype:
            self.check_invariant(with_evidence, operation.operand, wide)

    def check_invariant(self, variant: Variant, operand: Any, inputs: Arrays) -> list[mx.array]:
        apart = self.results(variant, operand, inputs, PASSES)
        together = self.results(variant, operand, inputs, [ROWS])
        for one, other in zip(apart, together, strict=True):
            if not mx.array_equal(_bits(one), _bits(other)):
                raise CheckFailed(VARIES)
        return together

    def check_close(self, results: Arrays) -> None:
        if not self._expected:
            operation = self.operation
            wide = operation.widen(self.inputs)
            self._expected = self.results(operation.stock, operation.unrounded(), wide, [ROWS])
        sides = self.operation.comparable(self.inputs, results, self._expected)
        for actual, expected in zip(*sides, strict=True):
            if not _is_close(actual, expected, self.tolerance):
                raise CheckFailed(WRONG)

    def results(
        self, variant: Variant, operand: Any, inputs: Arrays, sizes: Sequence[int]
    ) -> list[mx.array]:
        def on_copies(operand: Any, rows: Arrays, state: State) -> tuple[Arrays, State]:
            # A tiny input is bound as `constant`, which must start at a multiple of 4 bytes.
            # A slice of 16-bit values may not, while a model's own tiny inputs do.
            return variant(operand, copy_of(tuple(rows)), state)

        arrays = arrays_of(*in_passes(on_copies, operand, inputs, copy_of(self.state), sizes))
        mx.eval(arrays)
        return arrays


def _bits(array: mx.array) -> mx.array:
    return array.view(mx.uint16 if array.dtype.size == 2 else mx.uint32)


def _is_close(actual: mx.array, expected: mx.array, tolerance: float) -> bool:
    if actual.shape != expected.shape:
        return False
    if not mx.issubdtype(expected.dtype, mx.floating):
        return bool(mx.array_equal(actual, expected))
    actual, expected = actual.astype(mx.float32), expected.astype(mx.float32)
    # Real weights have outputs far louder than the rest, whose errors are as much larger.
    squares = expected.square()
    scale = expected.abs() + squares.mean(axis=0).sqrt() + squares.mean().sqrt()
    return bool(mx.all((actual - expected).abs() <= tolerance * scale))
