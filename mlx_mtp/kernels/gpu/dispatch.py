"""Turns calls of the kernel interface into operations, for a subclass to run or to record."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_mtp.kernels.gpu import own_operations as own
from mlx_mtp.kernels.gpu import stock_operations as stock
from mlx_mtp.kernels.gpu.attention_operation import Attend, Attention
from mlx_mtp.kernels.gpu.operation import Arrays, Operation, State
from mlx_mtp.kernels.interface import Buffers, Kernels, Packed
from mlx_mtp.kernels.kv_format import bits_of
from mlx_mtp.kernels.operands import AttentionSpec, DeltaSpec, DeltaState, Filters, KVSpan, Norm
from mlx_mtp.kernels.reference import ReferenceKernels

Key = tuple[object, ...]


def key_of(kind: type[Operation], operand: Any, inputs: Arrays) -> Key:
    """Calls with one key differ only in their rows and values."""
    return kind, kind.signature(operand), *[(x.shape[1:], x.dtype) for x in inputs]


class Dispatcher(ReferenceKernels, ABC):
    @abstractmethod
    def run(
        self, kind: type[Operation], operand: Any, inputs: Arrays, state: State = ()
    ) -> tuple[Arrays, State]: ...

    def embed(self, ids: mx.array, table: Packed) -> mx.array:
        return self._output(stock.Embed, table, ids)

    def rms_norm(self, x: mx.array, norm: Norm) -> mx.array:
        return self._output(stock.RmsNorm, norm, x)

    def matmul(
        self,
        x: mx.array,
        matrix: Packed,
        *,
        norm: Norm | None = None,
        swiglu: bool = False,
        residual: mx.array | None = None,
        dtype: mx.Dtype | None = None,
    ) -> mx.array:
        # Inside the matmul, thousands of threadgroups would each work the norm out again.
        if norm is not None:
            x = self.rms_norm(x, norm)
        product = own.Product(matrix, swiglu, dtype or x.dtype)
        if residual is None:
            return self._output(own.Matmul, product, x)
        return self._output(own.Matmul, product, x, residual)

    def swiglu(self, x: mx.array) -> mx.array:
        return self._output(stock.Swiglu, None, x)

    def route(self, logits: mx.array, count: int, normalize: bool) -> tuple[mx.array, mx.array]:
        (ids, weights), _ = self.run(own.Route, own.Routing(count, normalize), [logits])
        return ids, weights

    def gather_matmul(
        self, x: mx.array, experts: Packed, ids: mx.array, *, swiglu: bool = False
    ) -> mx.array:
        return self._output(stock.GatherMatmul, stock.Gather(experts, swiglu), x, ids)

    def mix_experts(
        self,
        outputs: mx.array,
        weights: mx.array,
        shared: mx.array,
        shared_gate: mx.array,
        residual: mx.array,
    ) -> mx.array:
        return self._output(own.MixExperts, None, outputs, weights, shared, shared_gate, residual)

    def attention(
        self, qkv: mx.array, spec: AttentionSpec, spans: Sequence[KVSpan]
    ) -> tuple[mx.array, Buffers]:
        outputs, buffers, first = [], [], 0
        for keys, values, start, rows in spans:
            own_rows = qkv if len(spans) == 1 else qkv[first : first + rows]
            attend = Attend(spec, keys.dtype, bits_of(keys, spec.head_dim))
            (y,), (keys, values, _) = self.run(Attention, attend, [own_rows], (keys, values, start))
            outputs.append(y)
            buffers.append((keys, values))
            first += rows
        return mx.concatenate(outputs), buffers

    def gated_delta(
        self, x: mx.array, spec: DeltaSpec, state: DeltaState
    ) -> tuple[mx.array, DeltaState]:
        (y,), after = self.run(own.GatedDelta, spec, [x], state)
        return y, DeltaState(*after)

    def pick(self, logits: mx.array, filters: Filters, keys: Sequence[int]) -> mx.array:
        return self.run(stock.Pick, filters, [logits], tuple(keys))[0][0]

    def _output(self, kind: type[Operation], operand: Any, *inputs: mx.array) -> mx.array:
        return self.run(kind, operand, inputs)[0][0]


class Recorder(Dispatcher):
    """Notes each operation of a pass. It builds stock's graph, which nothing need evaluate."""

    layers_per_submit = 0

    def __init__(self) -> None:
        self.operations: dict[Key, Operation] = {}

    @property
    def for_prompts(self) -> Kernels:
        return ReferenceKernels()

    def run(
        self, kind: type[Operation], operand: Any, inputs: Arrays, state: State = ()
    ) -> tuple[Arrays, State]:
        key = key_of(kind, operand, inputs)
        if key in self.operations:
            self.operations[key].operands.append(operand)
        else:
            self.operations[key] = kind(operand, inputs)
        return self.operations[key].stock(operand, inputs, state)

    def note_pick(self) -> None:
        """A round ends by picking from the vocabulary, which is no part of the model's pass."""
        tables = [op.operand for op in self.operations.values() if isinstance(op, stock.Embed)]
        for table in tables:
            self.pick(mx.zeros((1, table.outputs)), stock.USUAL_FILTERS, [0])
