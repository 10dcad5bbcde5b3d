"""Gets the findings for a model's operations: from disk, or else from the GPU."""

from collections.abc import Sequence

from mlx_mtp.errors import logger
from mlx_mtp.kernels.gpu.findings import Examiner, Findings
from mlx_mtp.kernels.gpu.operation import Operation
from mlx_mtp.kernels.gpu.store import Store
from mlx_mtp.metal.library import Library


class Checker:
    def __init__(self, examiner: Examiner | None = None) -> None:
        self.examiner = examiner or Examiner()
        self.store = Store()

    def findings(
        self, operations: Sequence[Operation], library: Library
    ) -> dict[Operation, Findings]:
        stored = self.store.read()
        found = {op: stored.get(op.identity, {}) for op in operations}
        variants = {op: op.variants(library) for op in operations}
        if unknown := {op: own for op, own in variants.items() if own.keys() != found[op].keys()}:
            logger.info("checking the Metal kernels at this model's sizes; the result is kept")
            fresh = self.examiner.examine(unknown)
            self.store.add(fresh)
            found |= fresh
        return found
