"""Attention on every back end, with quantized caches and at the edges of chunks and teams."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from mlx_mtp.kernels.kv_format import quantize
from mlx_mtp.kernels.operands import KVSpan
from tests.kernels import definitions
from tests.kernels.test_conformance import (
    ROUNDING,
    assert_close,
    attention_spec,
    random_past,
    random_qkv,
    span_after,
)
from tests.scripted import bits as bits_of


def stored_past(spec, length, bits, dtype=mx.float32):
    past = random_past(spec, length, dtype)
    return [quantize(part, bits) for part in past] if bits else past


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("head_dim", "heads", "kv_heads", "qwen", "window", "start", "rows", "dtype"),
    [
        (32, 2, 2, False, 0, 1, 3, mx.float32),
        (64, 9, 3, False, 0, 270, 1, mx.bfloat16),
        (96, 2, 1, False, 8, 253, 5, mx.float32),
        (256, 6, 1, True, 0, 37, 5, mx.float16),
        (512, 2, 1, True, 20, 40, 2, mx.float32),
    ],
    ids=str,
)
def test_quantized(kernels, head_dim, heads, kv_heads, qwen, window, start, rows, dtype, bits):
    spec = attention_spec(head_dim, heads, kv_heads, dtype, qwen, window)
    qkv, past = random_qkv(rows, spec, dtype), stored_past(spec, start, bits)
    y, [buffers] = kernels.attention(qkv, spec, [span_after(past, rows)])

    read = [definitions.stored_entries(buffer[:, : start + rows], bits) for buffer in buffers]
    stored = [definitions.spread(entries) for entries, _ in read]
    expected, *unrounded = definitions.attention(qkv, spec, *(s[:, :start] for s in stored), stored)
    assert_close(y, expected, ROUNDING[dtype])
    for (entries, steps), right, buffer, old in zip(read, unrounded, buffers, past, strict=True):
        assert mx.array_equal(buffer[:, :start], old)
        # Each entry has the nearest code, and the codes are as fine as the group's range allows.
        right, slack = definitions.spread(right), max(ROUNDING[dtype], 4e-3)
        assert np.all(np.abs(entries - right) <= steps / 2 + slack)
        ranges = np.ptp(right.reshape(kv_heads, start + rows, -1, 32), axis=-1)
        assert np.all((steps[..., ::32] * (2**bits - 1) <= ranges * 1.001 + 2 * slack)[:, start:])


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("size", [0, 1e-9, 1e9])
def test_quantized_stays_finite_beyond_the_range_of_its_scales(kernels, bits, size):
    spec = attention_spec(64, 1, 1, mx.float32)
    qkv = random_qkv(2, spec, mx.float32) * size
    y, [buffers] = kernels.attention(qkv, spec, [span_after(stored_past(spec, 3, bits), 2)])
    assert mx.all(mx.isfinite(y))
    for buffer in buffers:
        entries, _ = definitions.stored_entries(buffer[:, 3:5], bits)
        assert np.abs(entries).max() <= min(10 * size, 31000)


@pytest.mark.parametrize(
    ("bits", "head_dim", "window", "start"),
    [(8, 64, 0, 250), (4, 64, 0, 1), (4, 96, 6, 250), (8, 32, 260, 505), (0, 48, 260, 505)],
)
def test_rows_are_independent(exact_kernels, bits, head_dim, window, start):
    spec = attention_spec(head_dim, 3, 1, mx.float32, window=window)
    qkv, past = random_qkv(18, spec, mx.float32), stored_past(spec, start, bits)

    def in_steps(step):
        buffers, outputs = span_after(past, 18)[:2], []
        for first in range(0, 18, step):
            rows = qkv[first : first + step]
            span = KVSpan(*buffers, start + first, len(rows))
            y, [buffers] = exact_kernels.attention(rows, spec, [span])
            outputs.append(np.array(y).view(np.uint32))
        return np.concatenate(outputs), *(np.array(b.view(mx.uint32)) for b in buffers)

    alone = in_steps(1)
    for step in (5, 18):
        assert all(map(np.array_equal, in_steps(step), alone))


def test_sequences_of_one_pass_may_differ_in_their_bits(exact_kernels):
    spec = attention_spec(64, 4, 2, mx.float32)
    qkv = random_qkv(6, spec, mx.float32)
    pasts = [stored_past(spec, length, bits) for length, bits in ((30, 4), (260, 0), (7, 8))]
    together, _ = exact_kernels.attention(qkv, spec, [span_after(past, 2) for past in pasts])
    for rows, expected, past in zip(mx.split(qkv, 3), mx.split(together, 3), pasts, strict=True):
        alone, _ = exact_kernels.attention(rows, spec, [span_after(past, 2)])
        assert np.array_equal(bits_of(alone), bits_of(expected))


@pytest.mark.parametrize(("start", "bits"), [(5, 0), (254, 0), (254, 4)])
@pytest.mark.parametrize("overflow", [mx.inf, mx.nan])
def test_a_draft_that_overflows_leaves_earlier_rows_alone(exact_kernels, start, bits, overflow):
    spec = attention_spec(64, 1, 1, mx.float16)
    qkv, past = random_qkv(4, spec, mx.float16), stored_past(spec, start, bits, mx.float16)
    qkv[3] = overflow
    together, _ = exact_kernels.attention(qkv, spec, [span_after(past, 4)])
    alone, _ = exact_kernels.attention(qkv[:3], spec, [span_after(past, 3)])
    assert np.array_equal(bits_of(together[:3]), bits_of(alone))


@pytest.mark.parametrize("bits", [0, 4])
def test_a_layer_can_attend_to_what_another_appended(kernels, bits):
    spec = attention_spec(64, 2, 1, mx.float32)
    qkv, past = random_qkv(3, spec, mx.float32), stored_past(spec, 9, bits)
    first, [buffers] = kernels.attention(qkv, spec, [span_after(past, 3)])
    again, _ = kernels.attention(qkv, replace(spec, appends=False), [KVSpan(*buffers, 9, 3)])
    assert np.array_equal(bits_of(again), bits_of(first))


@pytest.mark.parametrize("window", [0, 700])
def test_a_prompt_chunk_far_into_a_context(kernels, window):
    """On the cpu back end, this many queries take several teams and several waves of chunks."""
    spec, prompts = attention_spec(256, 16, 2, mx.float32, window=window), kernels.for_prompts
    qkv, past = random_qkv(50, spec, mx.float32), random_past(spec, 1000, mx.float32)
    y, [buffers] = prompts.attention(qkv, spec, [span_after(past, 50)])
    for row in (0, 23, 24, 49):
        before = [buffer[:, : 1000 + row] for buffer in buffers]
        expected, _, _ = definitions.attention(qkv[row : row + 1], spec, *before)
        assert_close(y[row : row + 1], expected, 2e-4)
        if prompts.exact:
            span = span_after(before, 1)
            alone, _ = prompts.attention(qkv[row : row + 1], spec, [span])
            assert np.array_equal(bits_of(alone), bits_of(y[row : row + 1]))
