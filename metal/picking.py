"""Launches the kernel that adds a pick's noise, which takes stock MLX some thirty dispatches."""

import mlx.core as mx

from mlx_mtp.metal.library import Library, Source, ceil_div, floats

_THREADS = 256
_SCORES = Source("pick_scores", "logits ids peaks floors halves temp", "scores")


def noisy_scores(
    library: Library,
    logits: mx.array,
    ids: mx.array,
    peaks: mx.array,
    floors: mx.array,
    halves: mx.array,
    temp: float,
) -> mx.array:
    rows, count = logits.shape
    (scores,) = library[_SCORES](
        inputs=[logits, ids, peaks, floors, halves, floats(temp)],
        output_shapes=[logits.shape],
        output_dtypes=[mx.float32],
        grid=(ceil_div(count, _THREADS) * _THREADS, rows, 1),
        threadgroup=(_THREADS, 1, 1),
    )
    return scores
