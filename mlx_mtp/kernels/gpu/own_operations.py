"""The operations that have Metal kernels, because stock's bits or speed change with the rows."""

from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mtp.kernels.gpu.operation import OURS, Arrays, Operation, Pack, State, Variant, normal
from mlx_mtp.kernels.interface import Kernels
from mlx_mtp.kernels.operands import DeltaSpec, DeltaState, Matrix
from mlx_mtp.metal import delta, experts, matmul
from mlx_mtp.metal.library import Library

_MOST_WEIGHTS_TO_COPY = 200_000_000


class Product(NamedTuple):
    matrix: Matrix
    swiglu: bool
    dtype: mx.Dtype


def matrix_signature(matrix: Matrix) -> tuple[object, ...]:
    return (matrix.weight.shape, *matrix.format)


def matrix_size(matrix: Matrix) -> str:
    if matrix.scales is None:
        kind = "unquantized"
    else:
        kind = f"{matrix.bits}-bit/{matrix.group_size}" if matrix.mode == "affine" else matrix.mode
    return f"{matrix.outputs}x{matrix.inputs} {kind}"


def fits_in_float32(matrix: Matrix) -> bool:
    """For float32 inputs, stock makes a float32 copy of an unquantized matrix."""
    return matrix.scales is not None or matrix.weight.size <= _MOST_WEIGHTS_TO_COPY


class Matmul(Operation):
    """The inputs are x and perhaps a residual."""

    name = "matmul"

    @staticmethod
    def signature(operand: Product) -> tuple[object, ...]:
        return matrix_signature(operand.matrix), operand.swiglu, operand.dtype

    def size(self) -> str:
        fused = " +swiglu" * self.operand.swiglu + " +residual" * (len(self.forms) > 1)
        return matrix_size(self.operand.matrix) + fused

    def through(
        self, kernels: Kernels, operand: Product, inputs: Arrays, state: State
    ) -> tuple[Arrays, State]:
        matrix, swiglu, dtype = operand
        residual = inputs[1] if len(inputs) > 1 else None
        return [
            kernels.matmul(inputs[0], matrix, swiglu=swiglu, residual=residual, dtype=dtype)
        ], ()

    def own_variants(self, library: Library) -> dict[str, Variant]:
        def run(name: str, operand: Product, inputs: Arrays, _: State) -> tuple[Arrays, State]:
            matrix, swiglu, dtype = operand
            residual = inputs[1] if len(inputs) > 1 else None
            return [matmul.matmul(library, name, inputs[0], matrix, swiglu, residual, dtype)], ()

        return {name: partial(run, name) for name in matmul.VARIANTS}

    def uncovered(self) -> str | None:
        matrix = self.operand.matrix
        if matrix.scales is not None and matrix.mode != "affine":
            return f"{matrix.mode} weights"
        if not matmul.handles(matrix.inputs, matrix.weight.size):
            return f"a matrix with {matrix.inputs} inputs"
        return None

    def packed(self, operand: Product, pack: Pack) -> Product:
        return operand._replace(matrix=pack(operand.matrix))

    def unrounded(self) -> Product:
        return self.operand._replace(dtype=mx.float32)

    def widen(self, inputs: Arrays) -> Arrays:
        return super().widen(inputs) if fits_in_float32(self.operand.matrix) else inputs


class GatedDelta(Operation):
    name = "gated_delta"

    @staticmethod
    def signature(operand: DeltaSpec) -> tuple[object, ...]:
        sizes = (operand.key_heads, operand.value_heads, operand.key_dim, operand.value_dim)
        weights = (operand.conv, operand.a_log, operand.dt_bias, operand.norm.gain)
        return (*sizes, len(operand.conv), *[array.dtype for array in weights])

    def size(self) -> str:
        spec = self.operand
        return f"{spec.value_heads}/{spec.key_heads} heads of {spec.value_dim}x{spec.key_dim}"

    def through(
        self, kernels: Kernels, operand: DeltaSpec, inputs: Arrays, state: State
    ) -> tuple[Arrays, State]:
        y, state = kernels.gated_delta(inputs[0], operand, DeltaState(*state))
        return [y], state

    def own_variants(self, library: Library) -> dict[str, Variant]:
        def run(spec: DeltaSpec, inputs: Arrays, state: State) -> tuple[Arrays, State]:
            layer = delta.DeltaLayer(spec.conv, spec.a_log, spec.dt_bias, *spec.norm)
            y, window, memory = delta.gated_delta(library, inputs[0], layer, *state)
            return [y], (window, memory)

        return {OURS: run}

    def uncovered(self) -> str | None:
        size, taps = self.operand.key_dim, len(self.operand.conv)
        if delta.handles(size, taps):
            return None
        return f"gated-delta keys of size {size} with {taps} taps"

    def sample_state(self, rows: int, random: np.random.Generator) -> State:
        spec = self.operand
        window = normal(random, (len(spec.conv) - 1, spec.channels), self.forms[0][1])
        memory = normal(random, (spec.value_heads, spec.value_dim, spec.key_dim), mx.float32)
        return window, memory * 0.1


class Routing(NamedTuple):
    active: int
    normalize: bool


class Route(Operation):
    name = "route"

    @staticmethod
    def signature(operand: Routing) -> tuple[object, ...]:
        return operand

    def size(self) -> str:
        return f"{self.operand.active} of {super().size()}"

    def through(
        self, kernels: Kernels, operand: Routing, inputs: Arrays, state: State
    ) -> tuple[Arrays, State]:
        return kernels.route(inputs[0], *operand), ()

    def own_variants(self, library: Library) -> dict[str, Variant]:
        def run(operand: Routing, inputs: Arrays, _: State) -> tuple[Arrays, State]:
            return experts.route(library, inputs[0], *operand), ()

        return {OURS: run}

    def uncovered(self) -> str | None:
        [((count,), _)] = self.forms
        return f"routing among {count} experts" if count > experts.MOST_EXPERTS else None

    def sample_inputs(self, rows: int, random: np.random.Generator) -> Arrays:
        # The best logits differ even in bfloat16, so no verdict rests on how stock breaks a tie.
        [((count,), dtype)] = self.forms
        places = np.stack([random.permutation(count) for _ in range(rows)])
        return [mx.array(2 - places / 16).astype(dtype)]


class MixExperts(Operation):
    """The operand is the type of the result, or None for that of the inputs."""

    name = "mix_experts"

    @staticmethod
    def signature(operand: mx.Dtype | None) -> tuple[object, ...]:
        return ()

    def size(self) -> str:
        return "x".join(map(str, self.forms[0][0]))

    def through(
        self, kernels: Kernels, operand: mx.Dtype | None, inputs: Arrays, state: State
    ) -> tuple[Arrays, State]:
        return [kernels.mix_experts(*inputs)], ()

    def own_variants(self, library: Library) -> dict[str, Variant]:
        def run(dtype: mx.Dtype | None, inputs: Arrays, _: State) -> tuple[Arrays, State]:
            routed, weights, shared, gate, residual = inputs
            return [experts.mix(library, routed, weights, shared, gate, residual, dtype)], ()

        return {OURS: run}

    def unrounded(self) -> mx.Dtype:
        return mx.float32
