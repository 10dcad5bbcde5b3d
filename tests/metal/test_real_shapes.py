"""The layers of published models: whole heads, and each matrix's whole input to a few outputs."""

import json
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from mlx_mtp.kernels.gpu.attention_operation import Attention
from mlx_mtp.kernels.gpu.operation import arrays_of, copy_of, in_passes
from mlx_mtp.kernels.gpu.own_operations import GatedDelta, Matmul, MixExperts, Route
from mlx_mtp.kernels.operands import DeltaState
from mlx_mtp.metal import matmul
from mlx_mtp.metal.library import Library
from tests.kernels import definitions
from tests.kernels.test_conformance import (
    ROUNDING,
    assert_close,
    attention_spec,
    normal,
    random_matrix,
    random_norm,
    random_past,
    random_qkv,
    span_after,
)
from tests.metal.device import QUICK
from tests.metal.qwen_sizes import SIZES, operations_of
from tests.scripted import bits as bits_of

LIBRARY = Library(QUICK)
DTYPE = mx.bfloat16


def of_kind(name, kind):
    return [operation for operation in operations_of(name) if isinstance(operation, kind)]


def run_at_every_row_count(operation, operand, inputs, state=()):
    """The results for 8 rows, which every shorter pass, and one row at a time, must agree with."""
    (variant,) = operation.own_variants(LIBRARY).values()
    whole = arrays_of(*in_passes(variant, operand, inputs, copy_of(state), [8]))
    for sizes in ([1, 7], [2, 6], [3, 5], [4, 4], [1] * 8):
        parts = arrays_of(*in_passes(variant, operand, inputs, copy_of(state), sizes))
        assert all(map(np.array_equal, map(bits_of, parts), map(bits_of, whole)))
    return whole


@pytest.mark.parametrize("name", SIZES)
def test_the_sizes_are_the_published_ones(real_checkpoints, name):
    config = json.loads((real_checkpoints / f"Qwen--{name}" / "config.json").read_text())
    assert SIZES[name].items() <= config["text_config"].items()


@pytest.mark.parametrize("name", SIZES)
def test_matmuls(name):
    operations = of_kind(name, Matmul)
    assert len(operations) >= 5
    for operation in operations:
        real, swiglu, _ = operation.operand
        assert operation.uncovered() is None
        # The slice ends in the same part of a tile as the whole matrix.
        outputs = 32 + real.outputs % 32
        matrix = random_matrix((outputs, real.inputs), real.bits, real.group_size, DTYPE)
        x = normal(8, real.inputs, dtype=DTYPE)
        expected = definitions.matmul(x, matrix)

        alone = matmul.matmul(LIBRARY, "scalar", x, matrix, swiglu, dtype=mx.float32)
        assert_close(alone, definitions.swiglu(expected) if swiglu else expected, 1e-4)
        for rows in range(1, 9):
            variant = ("matrix 16", "matrix 32")[rows % 2]
            y = matmul.matmul(LIBRARY, variant, x[-rows:], matrix, swiglu, dtype=mx.float32)
            assert np.array_equal(bits_of(y), bits_of(alone[-rows:])), operation.label


# The 4B has the 9B's heads.
@pytest.mark.parametrize("name", ["Qwen3.5-9B", "Qwen3.6-27B", "Qwen3.6-35B-A3B"])
def test_attention(name):
    (operation,) = of_kind(name, Attention)
    real = operation.operand.spec
    spec = attention_spec(real.head_dim, real.heads, real.kv_heads, DTYPE, qwen=True)
    assert (spec.rope.dims, spec.gated) == (real.rope.dims, real.gated)
    qkv, past = random_qkv(8, spec, DTYPE), random_past(spec, 252, DTYPE)
    operand = operation.unrounded()._replace(spec=spec)
    y, _, _ = run_at_every_row_count(operation, operand, [qkv], span_after(past, 8)[:3])
    assert y.dtype == mx.float32
    assert_close(y, definitions.attention(qkv, spec, *past)[0], ROUNDING[DTYPE])


# The 4B and the 35B-A3B have the 9B's heads.
@pytest.mark.parametrize("name", ["Qwen3.5-9B", "Qwen3.6-27B"])
def test_gated_delta(name):
    (operation,) = of_kind(name, GatedDelta)
    real, random = operation.operand, np.random.default_rng(0)
    spec = replace(
        real,
        conv=normal(*real.conv.shape, dtype=DTYPE, scale=0.5),
        a_log=normal(real.value_heads) - 1,
        dt_bias=normal(real.value_heads, dtype=DTYPE),
        norm=random_norm(real.value_dim, DTYPE),
    )
    (x,), state = operation.sample_inputs(8, random), operation.sample_state(8, random)
    expected = definitions.gated_delta(x, spec, DeltaState(*state))
    results = run_at_every_row_count(operation, spec, [x], state)
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, wanted, ROUNDING[actual.dtype])


@pytest.mark.parametrize("kind", [Route, MixExperts])
def test_either_side_of_the_experts(kind):
    (operation,) = of_kind("Qwen3.6-35B-A3B", kind)
    inputs = operation.sample_inputs(8, np.random.default_rng(0))
    expected, _ = operation.stock(operation.operand, operation.widen(inputs), ())
    results = run_at_every_row_count(operation, operation.unrounded(), inputs)
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, definitions.wide(wanted), ROUNDING.get(actual.dtype, 0))
