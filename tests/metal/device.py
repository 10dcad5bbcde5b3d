"""Where the Metal tests run their kernels: on the GPU of a Mac, and in the simulator elsewhere."""

import mlx.core as mx
import pytest

from mlx_mtp.kernels.gpu.backend import MetalKernels
from mlx_mtp.kernels.gpu.checker import Checker
from mlx_mtp.kernels.gpu.findings import Examiner, Finding
from mlx_mtp.kernels.gpu.operation import STOCK, STOCK_BY_ROW
from tests import metal_sim

ON_GPU = mx.metal.is_available()
simulator_only = pytest.mark.skipif(ON_GPU, reason="it counts or traps inside the simulator")


def remembering(factory):
    """Back ends share their kernels, which spares the simulator loading each one again."""
    kernels = {}

    def make(**definition):
        key = repr(definition)
        if key not in kernels:
            kernels[key] = factory(**definition)
        return kernels[key]

    return make


# The first also looks for races, by running each launch in three thread orders.
THOROUGH = remembering(mx.fast.metal_kernel if ON_GPU else metal_sim.metal_kernel)
QUICK = remembering(mx.fast.metal_kernel if ON_GPU else metal_sim.quick_metal_kernel)


class Trusting:
    """A checker that passes everything unseen, so that no fallback can hide a kernel's fault.

    It finds the scalar matmul fastest for one row, and a matrix one for several.
    """

    def findings(self, operations, library):
        return {
            operation: {name: self._finding(name) for name in operation.variants(library)}
            for operation in operations
        }

    def _finding(self, name):
        digest = None if name in (STOCK, STOCK_BY_ROW) else "equal"
        return Finding(None, digest, {1: 1.0, 5: 5.0} if name == "scalar" else {1: 2.0, 5: 2.0})


def unchecked_kernels(factory=THOROUGH):
    return MetalKernels(insist=True, factory=factory, checker=Trusting())


class ScriptedStopwatch:
    """Stands in for timing: `cost(operation's name, variant, rows)` is the time of a call."""

    def __init__(self, cost=lambda operation, variant, rows: 1.0):
        self.cost = cost

    def seconds(self, trial, variants, rows):
        return {name: self.cost(trial.operation.name, name, rows) for name in variants}


def checked_kernels(factory=QUICK, insist=False, **script):
    """The back end as a user gets it, except for the clock."""
    return MetalKernels(insist, factory, Checker(Examiner(ScriptedStopwatch(**script))))


def editing(kernel_name, old, new):
    """A factory that plants a mistake in the kernels whose names contain `kernel_name`."""

    def make(*, name, source, **rest):
        if kernel_name in name:
            assert old in source
            source = source.replace(old, new)
        return QUICK(name=name, source=source, **rest)

    return make
