"""Attention as an operation, over a plain or a quantized cache."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mtp.kernels import kv_format
from mlx_mtp.kernels.gpu.operation import OURS, Arrays, Operation, State, Variant, normal
from mlx_mtp.kernels.interface import Kernels
from mlx_mtp.kernels.operands import AttentionSpec, KVSpan
from mlx_mtp.kernels.reference import ReferenceKernels
from mlx_mtp.metal import attention
from mlx_mtp.metal.library import Library


class Attend(NamedTuple):
    spec: AttentionSpec
    cache_dtype: mx.Dtype
    kv_bits: int = 0
    dtype: mx.Dtype | None = None


class Attention(Operation):
    """One sequence. The state is its keys, its values and how many of them there are."""

    name = "attention"

    @staticmethod
    def signature(operand: Attend) -> tuple[object, ...]:
        spec = operand.spec
        gains = [norm and norm.gain.dtype for norm in (spec.q_norm, spec.k_norm)]
        sizes = (spec.heads, spec.kv_heads, spec.head_dim, spec.rope.dims, spec.window)
        return (*sizes, spec.gated, operand.cache_dtype, operand.kv_bits, *gains)

    def size(self) -> str:
        spec, bits = self.operand.spec, self.operand.kv_bits
        window = f" window {spec.window}" if spec.window else ""
        cache = f" with --kv-bits {bits}" if bits else ""
        return f"{spec.heads}/{spec.kv_heads} heads of {spec.head_dim}{window}{cache}"

    def through(
        self, kernels: Kernels, operand: Attend, inputs: Arrays, state: State
    ) -> tuple[Arrays, State]:
        (qkv,), (keys, values, start) = inputs, state
        y, [buffers] = kernels.attention(qkv, operand.spec, [KVSpan(keys, values, start, len(qkv))])
        return [y], (*buffers, start + len(qkv))

    def own_variants(self, library: Library) -> dict[str, Variant]:
        def run(operand: Attend, inputs: Arrays, state: State) -> tuple[Arrays, State]:
            (qkv,), (keys, values, start), spec = inputs, state, operand.spec
            end = start + len(qkv)
            layer = attention.AttentionLayer(
                heads=spec.heads,
                head_dim=spec.head_dim,
                scale=spec.scale,
                turns=spec.rope.table(end),
                q_norm=spec.q_norm,
                k_norm=spec.k_norm,
                gated=spec.gated,
                window=spec.window,
                appends=spec.appends,
                kv_bits=operand.kv_bits,
            )
            y = attention.attention(library, qkv, layer, keys, values, start, operand.dtype)
            return [y], (keys, values, end)

        return {OURS: run}

    def uncovered(self) -> str | None:
        size = self.operand.spec.head_dim
        return None if attention.handles(size) else f"attention heads of size {size}"

    def alternatives(self) -> list[Operation]:
        if self.operand.kv_bits or self.operand.spec.head_dim % kv_format.GROUP:
            return []
        inputs = [mx.zeros((1, *shape), dtype) for shape, dtype in self.forms]
        others: list[Operation] = []
        for bits in kv_format.BITS:
            operands = [one._replace(cache_dtype=mx.uint32, kv_bits=bits) for one in self.operands]
            others.append(Attention(operands[0], inputs))
            others[-1].operands = operands
        return others

    def unrounded(self) -> Attend:
        return self.operand._replace(dtype=mx.float32)

    def sample_state(self, rows: int, random: np.random.Generator) -> State:
        # The rows cross from one chunk into the next, and a usual window has begun to slide.
        (spec, dtype, bits, _), chunk = self.operand, attention.CHUNK
        start = min(max(spec.window // chunk + 2, 4), 34) * chunk - rows // 2
        # Evaluated now, so that the table that the model keeps is no part of a graph that fails.
        mx.eval(spec.rope.table(start + rows))
        shape = (spec.kv_heads, start + rows, spec.head_dim)
        buffers = (normal(random, shape, mx.float32) for _ in range(2))
        return (*(kv_format.quantize(x, bits) if bits else x.astype(dtype) for x in buffers), start)

    def comparable(self, inputs: Arrays, actual: Arrays, expected: Arrays) -> tuple[Arrays, Arrays]:
        """A last bit of difference can round an entry to the next code, which is no fault.

        So entries may be a step from stock's, and the output is held to those really stored.
        """
        spec, _, bits, _ = self.operand
        if not bits:
            return actual, expected
        (qkv,), (y, keys, values), stock = self.widen(inputs), actual, ReferenceKernels()
        span = KVSpan(keys, values, keys.shape[1] - len(qkv), len(qkv))
        q, _, _, gate = stock.split_heads(qkv, spec, span.start)
        found, wanted = [y], [stock.merge_heads(stock.attend(q, spec, span), gate)]
        for stored, right in zip(actual[1:], expected[1:], strict=True):
            stored, right = kv_format.entries(stored, bits), kv_format.entries(right, bits)
            step = 2 * right.abs().max(axis=-1, keepdims=True) / (2**bits - 1)
            found.append(stored)
            wanted.append(mx.minimum(mx.maximum(stored, right - step), right + step))
        return found, wanted
