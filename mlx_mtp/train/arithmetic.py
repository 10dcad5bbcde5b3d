"""The two differentiable operations that dominate training, from the fastest source at hand."""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlx_mtp.kernels.cpu.backend import CpuKernels
from mlx_mtp.kernels.interface import Kernels


class Arithmetic(NamedTuple):
    matmul: Callable[[mx.array, mx.array], mx.array]  # of two matrices, or two stacks of them
    exp: Callable[[mx.array], mx.array]

    def softmax(self, x: mx.array) -> mx.array:
        weights = self.exp(x - mx.stop_gradient(x.max(axis=-1, keepdims=True)))
        return weights * (1 / weights.sum(axis=-1, keepdims=True))

    def sigmoid(self, x: mx.array) -> mx.array:
        # The clamp keeps the gradient's square of the denominator finite.
        return 1 / (1 + self.exp(-mx.maximum(x, -30)))


def arithmetic_for(kernels: Kernels) -> Arithmetic:
    if not isinstance(kernels, CpuKernels):
        return Arithmetic(mx.matmul, mx.exp)
    exp = mx.custom_function(kernels.extension.exp)
    exp.vjp(lambda _, cotangent, output: cotangent * output)
    return Arithmetic(kernels.extension.gemm, exp)  # type: ignore[arg-type]
