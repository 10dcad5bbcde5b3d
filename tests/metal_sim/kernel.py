"""The stand-in for `mx.fast.metal_kernel`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from .buffers import Input, Output
from .export import export_text
from .recording import Launch, record
from .runner import Order, Program

# Bound now, since a test of another library's kernels may put the simulator in its place.
MLX_METAL_KERNEL = mx.fast.metal_kernel

MAX_THREADS = 1024
# MLX passes an input with fewer elements in the constant address space.
MIN_DEVICE_ELEMENTS = 8


class Trial(NamedTuple):
    """One run of a launch. Memory that no thread has written holds the poison bytes."""

    order: Order
    scratch_poison: int
    output_poison: int


class SimulatedKernel:
    """Runs each launch in three thread orders, and requires the same bits from all of them."""

    # 0xFF makes a NaN in every float type, so it shows even in a single trial.
    trials: tuple[Trial, ...] = (
        Trial(Order.FORWARDS, 0xFF, 0xFF),
        Trial(Order.BACKWARDS, 0x5A, 0x47),
        Trial(Order.SCATTERED, 0x00, 0xC3),
    )
    # Loop iterations in one threadgroup, after which the kernel is taken to be stuck.
    loop_limit = 500_000_000

    def __init__(
        self,
        name: str,
        input_names: Sequence[str],
        output_names: Sequence[str],
        source: str,
        header: str = "",
        ensure_row_contiguous: bool = True,
        atomic_outputs: bool = False,
        compile_options: object | None = None,
    ):
        self._mlx_kernel = MLX_METAL_KERNEL(
            name=name,
            input_names=input_names,
            output_names=output_names,
            source=source,
            header=header,
            ensure_row_contiguous=ensure_row_contiguous,
            atomic_outputs=atomic_outputs,
            compile_options=compile_options,
        )
        self._name = name
        self._input_names = list(input_names)
        self._output_names = list(output_names)
        self._ensure_row_contiguous = ensure_row_contiguous
        self._programs: dict[tuple, Program] = {}

    def __call__(
        self,
        *,
        inputs: Sequence[mx.array | bool | int | float],
        output_shapes: Sequence[Sequence[int]],
        output_dtypes: Sequence[mx.Dtype],
        grid: tuple[int, int, int],
        threadgroup: tuple[int, int, int],
        template: Sequence[tuple[str, bool | int | mx.Dtype]] | None = None,
        init_value: float | None = None,
        verbose: bool = False,
        stream: object = None,
    ) -> list[mx.array]:
        arrays = [value if isinstance(value, mx.array) else mx.array(value) for value in inputs]
        program = self._program(
            arrays,
            output_shapes=output_shapes,
            output_dtypes=output_dtypes,
            grid=grid,
            threadgroup=threadgroup,
            template=template,
            verbose=verbose,
        )
        group = clamped_threadgroup(grid, threadgroup)
        bound_inputs = self._bind(arrays, program)
        input_regions = {bound.name: bound.region() for bound in bound_inputs}
        output_specs = list(zip(self._output_names, output_shapes, output_dtypes, strict=True))

        results = []
        for trial in self.trials:
            outputs = [Output(*spec, init_value, trial.output_poison) for spec in output_specs]
            regions = input_regions | {output.name: output.region() for output in outputs}
            loaded = program.run(
                regions, grid, group, trial.order, trial.scratch_poison, self.loop_limit
            )
            results.append(outputs)
        check_outputs(program, results)

        bytes_loaded = {name: loaded[name] for name in self._input_names}
        record(Launch(self._name, tuple(grid), group, dict(template or ()), bytes_loaded))
        output_arrays = [output.to_array() for output in results[0]]
        mx.eval(output_arrays)
        return output_arrays

    def _program(self, arrays: list[mx.array], **call) -> Program:
        """Export and compile only when something that shapes the text has changed."""
        key = (
            tuple((x.dtype, x.ndim == 0, x.size < MIN_DEVICE_ELEMENTS) for x in arrays),
            tuple(call["output_dtypes"]),
            tuple((name, type(value), value) for name, value in call["template"] or ()),
        )
        if key not in self._programs or call["verbose"]:
            self._programs[key] = Program(self._name, export_text(self._mlx_kernel, arrays, **call))
        return self._programs[key]

    def _bind(self, arrays: list[mx.array], program: Program) -> list[Input]:
        bound = [
            Input(name, array, self._ensure_row_contiguous)
            for name, array in zip(self._input_names, arrays, strict=True)
        ]
        if layouts := set(program.buffer_names) - {*self._input_names, *self._output_names}:
            bound += [extra for given in bound for extra in given.layout_inputs(layouts)]
        return bound


class QuickKernel(SimulatedKernel):
    """Runs each launch once. Every check stays on except the one for races."""

    trials = SimulatedKernel.trials[:1]


def clamped_threadgroup(grid: Sequence[int], threadgroup: Sequence[int]) -> tuple[int, ...]:
    size = math.prod(threadgroup)
    if size > MAX_THREADS:
        raise ValueError(
            f"Thread group size ({size}) is greater than the maximum allowed threads per "
            f"threadgroup ({MAX_THREADS})."
        )
    if min(threadgroup) < 1 or min(grid) < 0:
        raise ValueError(f"Cannot launch the grid {grid} in threadgroups of {threadgroup}.")
    return tuple(map(min, zip(grid, threadgroup, strict=True)))


def check_outputs(program: Program, results: list[list[Output]]) -> None:
    for first, *others in zip(*results, strict=True):
        for other in others:
            differs = (first.bytes != other.bytes) & (first.written | other.written)
            if differs.any():
                raise program.fault(
                    "race, missing barrier or read of unset memory: elements change with the "
                    f"order of threads: {first.describe(differs)}"
                )
        if not np.all(first.written):
            raise program.fault(f"unwritten output elements: {first.describe(~first.written)}")
