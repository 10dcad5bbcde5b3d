"""The operations that stay with stock MLX, which gives each row its own threads in a fixed way."""

from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mtp.kernels.gpu.operation import OURS, Arrays, Operation, Pack, State, Variant, normal
from mlx_mtp.kernels.gpu.own_operations import fits_in_float32, matrix_signature, matrix_size
from mlx_mtp.kernels.interface import Kernels
from mlx_mtp.kernels.operands import Filters, Matrix, Norm
from mlx_mtp.kernels.picking import gumbel_noise, pick
from mlx_mtp.metal.library import Library
from mlx_mtp.metal.picking import noisy_scores

# Qwen's published settings, which take the path that most answers take.
USUAL_FILTERS = Filters(temp=0.7, top_p=0.8, top_k=20)


class StockOperation(Operation):
    stock_is_invariant = True


class Embed(StockOperation):
    name = "embed"

    @staticmethod
    def signature(operand: Matrix) -> tuple[object, ...]:
        return matrix_signature(operand)

    def size(self) -> str:
        return matrix_size(self.operand)

    def through(
        self, kernels: Kernels, operand: Matrix, inputs: Arrays, state: State
    ) -> tuple[Arrays, State]:
        return [kernels.embed(inputs[0], operand)], ()

    def packed(self, operand: Matrix, pack: Pack) -> Matrix:
        return pack(operand)

    def sample_inputs(self, rows: int, random: np.random.Generator) -> Arrays:
        return [mx.array(random.integers(self.operand.outputs, size=rows, dtype=np.uint32))]


class RmsNorm(StockOperation):
    name = "rms_norm"

    @staticmethod
    def signature(operand: Norm) -> tuple[object, ...]:
        return (operand.gain.dtype,)

    def through(
        self, kernels: Kernels, operand: Norm, inputs: Arrays, state: State
    ) -> tuple[Arrays, State]:
        return [kernels.rms_norm(inputs[0], operand)], ()


class Swiglu(StockOperation):
    name = "swiglu"

    @staticmethod
    def signature(operand: None) -> tuple[object, ...]:
        return ()

    def through(
        self, kernels: Kernels, operand: None, inputs: Arrays, state: State
    ) -> tuple[Arrays, State]:
        return [kernels.swiglu(inputs[0])], ()


class Gather(NamedTuple):
    experts: Matrix
    swiglu: bool


class GatherMatmul(StockOperation):
    """The inputs are x and the experts' ids."""

    name = "gather_matmul"

    @staticmethod
    def signature(operand: Gather) -> tuple[object, ...]:
        return matrix_signature(operand.experts), operand.swiglu

    def size(self) -> str:
        return matrix_size(self.operand.experts) + " +swiglu" * self.operand.swiglu

    def through(
        self, kernels: Kernels, operand: Gather, inputs: Arrays, state: State
    ) -> tuple[Arrays, State]:
        x, ids = inputs
        return [kernels.gather_matmul(x, operand.experts, ids, swiglu=operand.swiglu)], ()

    def packed(self, operand: Gather, pack: Pack) -> Gather:
        return operand._replace(experts=pack(operand.experts))

    def widen(self, inputs: Arrays) -> Arrays:
        return super().widen(inputs) if fits_in_float32(self.operand.experts) else inputs

    def sample_inputs(self, rows: int, random: np.random.Generator) -> Arrays:
        (shape, dtype), ((active,), _) = self.forms
        count = len(self.operand.experts.weight)
        ids = random.integers(count, size=(rows, active), dtype=np.uint32)
        return [normal(random, (rows, *shape), dtype), mx.array(ids)]


class Pick(StockOperation):
    """The operand is the filters, and the state is the noise keys of the rows still to come.

    Our variant is stock's but for the noise, and is there only to save dispatches.
    """

    name = "pick"

    def __init__(self, operand: Filters, inputs: Arrays) -> None:
        # One verdict serves all filters, and a greedy pick would leave the noise unchecked.
        super().__init__(USUAL_FILTERS, inputs)

    @staticmethod
    def signature(operand: Filters) -> tuple[object, ...]:
        return ()

    def through(
        self, kernels: Kernels, operand: Filters, inputs: Arrays, state: State
    ) -> tuple[Arrays, State]:
        rows = len(inputs[0])
        return [kernels.pick(inputs[0], operand, state[:rows])], state[rows:]

    def own_variants(self, library: Library) -> dict[str, Variant]:
        score = partial(noisy_scores, library)

        def run(filters: Filters, inputs: Arrays, state: State) -> tuple[Arrays, State]:
            rows = len(inputs[0])
            return [pick(inputs[0], filters, state[:rows], score)], state[rows:]

        return {OURS: run}

    def evidence(self, inputs: Arrays) -> Arrays:
        # A token seldom shows a changed bit. These are the steps of any filter that round.
        logits = inputs[0].astype(mx.float32)
        probabilities = mx.exp(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
        masses = [
            mx.cumsum(part, axis=-1, inclusive=False)
            for part in (probabilities, probabilities[:, : USUAL_FILTERS.top_k])
        ]
        return [*masses, gumbel_noise(logits.view(mx.uint32), [1] * len(logits))]

    def sample_state(self, rows: int, random: np.random.Generator) -> State:
        return tuple(random.integers(2**63, size=rows).tolist())
