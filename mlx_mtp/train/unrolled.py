"""Kernels that run the real head module at every position at once, with gradients."""

from collections.abc import Sequence

import mlx.core as mx

from mlx_mtp.kernels.operands import AttentionSpec, KVSpan, Matrix
from mlx_mtp.kernels.reference import ReferenceKernels
from mlx_mtp.train.arithmetic import Arithmetic


class UnrolledKernels(ReferenceKernels):
    """Each call of the head is the next draft step, for drafts that start at every position.

    As when drafting, the chain that starts at i sees the true pairs up to i, which are the first
    step's keys, and then only its own earlier steps.
    """

    layers_per_submit = 0

    def __init__(self, arithmetic: Arithmetic) -> None:
        self.arithmetic = arithmetic
        self._steps: dict[int, list[tuple[mx.array, mx.array]]] = {}

    def product(self, x: mx.array, m: Matrix) -> mx.array:
        return self.arithmetic.matmul(x, m.weight.T)

    def swiglu(self, x: mx.array) -> mx.array:
        gate, up = mx.split(x, 2, axis=-1)
        return gate * self.arithmetic.sigmoid(gate) * up

    def attention(
        self, qkv: mx.array, spec: AttentionSpec, spans: Sequence[KVSpan]
    ) -> tuple[mx.array, list[tuple[mx.array, mx.array]]]:
        edges = [sum(span.rows for span in spans[:i]) for i in range(1, len(spans))]
        outputs = []
        for index, rows in enumerate(mx.split(qkv, edges) if edges else [qkv]):
            steps = self._steps.setdefault(index, [])
            q, k, v, gate = self.split_heads(rows, spec, start=len(steps))
            group = spec.heads // spec.kv_heads
            steps.append((mx.repeat(k, group, axis=0), mx.repeat(v, group, axis=0)))
            outputs.append(self.merge_heads(self._attend(q * spec.scale, steps), gate))
        return mx.concatenate(outputs), [(span.keys, span.values) for span in spans]

    def _attend(self, q: mx.array, steps: list[tuple[mx.array, mx.array]]) -> mx.array:
        (keys, values), *chain = steps
        rows = q.shape[1]
        future = mx.triu(mx.full((rows, rows), -1e9), k=1)
        scores = self.arithmetic.matmul(q, keys.swapaxes(-1, -2)) + future
        own_scores = [(q * k).sum(axis=-1, keepdims=True) for k, _ in chain]

        peak = scores.max(axis=-1, keepdims=True)
        for own in own_scores:
            peak = mx.maximum(peak, own)
        peak = mx.stop_gradient(peak)
        weights = self.arithmetic.exp(scores - peak)
        y, total = self.arithmetic.matmul(weights, values), weights.sum(axis=-1, keepdims=True)
        for own, (_, v) in zip(own_scores, chain, strict=True):
            weight = self.arithmetic.exp(own - peak)
            y, total = y + weight * v, total + weight
        return y / total
