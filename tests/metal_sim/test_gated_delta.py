"""mlx-lm's gated-delta kernels are in wide use, so the simulator must accept and match them."""

import runpy

import mlx.core as mx
import pytest
from mlx_lm.models import gated_delta

from . import metal_kernel, record_launches

TOLERANCES = {mx.float32: 1e-5, mx.float16: 2e-3, mx.bfloat16: 2e-2}


@pytest.fixture
def simulated(monkeypatch):
    """A private copy of the installed module, with its kernels built by the simulator."""
    with monkeypatch.context() as patch:
        patch.setattr(mx.metal, "is_available", lambda: True)
        patch.setattr(mx.fast, "metal_kernel", metal_kernel)
        return runpy.run_path(gated_delta.__file__)


def random_inputs(dtype, vector_gate=False):
    batch, steps, key_heads, value_heads, key_size, value_size = 2, 4, 2, 4, 128, 16
    mx.random.seed(0)
    q, k = mx.random.normal((2, batch, steps, key_heads, key_size)) * key_size**-0.5
    v = mx.random.normal((batch, steps, value_heads, value_size))
    per_head = (batch, steps, value_heads)
    gate = mx.random.uniform(0.5, 1, (*per_head, key_size) if vector_gate else per_head)
    beta = mx.random.uniform(0, 1, per_head)
    state = mx.random.normal((batch, value_heads, value_size, key_size))
    return q.astype(dtype), k.astype(dtype), v.astype(dtype), gate, beta.astype(dtype), state


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("launcher", ["gated_delta_kernel", "gated_delta_kernel_unpacked"])
def test_matches_the_reference(simulated, launcher, dtype):
    inputs = random_inputs(dtype)
    y, state = simulated[launcher](*inputs)
    expected_y, expected_state = gated_delta.gated_delta_ops(*inputs)
    assert y.dtype == dtype
    assert mx.allclose(y, expected_y, atol=TOLERANCES[dtype])
    assert mx.allclose(state, expected_state, atol=1e-5)


def test_matches_the_reference_with_a_mask_and_a_vector_gate(simulated):
    inputs = random_inputs(mx.float32, vector_gate=True)
    mask = mx.array([[False, True, True, True], [True, True, False, True]])
    y, state = simulated["gated_delta_kernel"](*inputs, mask)
    expected_y, expected_state = gated_delta.gated_delta_ops(*inputs, mask)
    assert mx.allclose(y, expected_y * mask[..., None, None], atol=1e-5)
    assert mx.allclose(state, expected_state, atol=1e-5)


def test_three_kernels_give_the_same_bits_as_mlx_lm_says_they_do(simulated):
    inputs = random_inputs(mx.float32)
    launchers = ["gated_delta_kernel", "gated_delta_kernel_unpacked", "gated_delta_kernel_xtree"]
    with record_launches() as launches:
        first, *others = [simulated[launcher](*inputs) for launcher in launchers]
    assert len({launch.name for launch in launches}) == 3
    for other in others:
        assert all(map(mx.array_equal, first, other))
