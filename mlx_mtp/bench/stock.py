"""Stock mlx-lm, run as its own users run it."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.generate import generation_stream, stream_generate
from mlx_lm.sample_utils import make_sampler
from mlx_lm.utils import load_adapters, load_model

from mlx_mtp.bench.runs import Clock, Job
from mlx_mtp.engine.stats import Stats
from mlx_mtp.errors import first_line

_PROBE_BYTES = 4_000_000


class StockLeftOut(Exception):
    """Stock cannot be measured. The report gives the message, and goes on without it."""


def open_stock(folder: Path, adapter: Path | None) -> Any:
    """mlx-lm's model, with its weights still on disk."""
    try:
        model, _ = load_model(folder, lazy=True)
        if adapter is not None:
            model = load_adapters(model, str(adapter))
            model.eval()
    except (ValueError, OSError, LookupError, TypeError, RuntimeError) as error:
        raise StockLeftOut(f"it cannot load this checkpoint ({first_line(error)})") from None
    return model


def weight_bytes(model: Any) -> int:
    return sum(array.nbytes for array in _weights(model))


def check_affordable(model: Any, rows: int, seconds: float, clock: Clock) -> None:
    """A pass cannot be stopped, and on a CPU one may take minutes. So time one matrix first."""
    if mx.default_device() != mx.cpu:
        return
    linears = [m for m in model.modules() if isinstance(m, nn.Linear | nn.QuantizedLinear)]
    linear = min(linears, key=lambda module: abs(weight_bytes(module) - _PROBE_BYTES))
    if isinstance(linear, nn.QuantizedLinear):
        row = mx.ones((1, linear.weight.shape[1] * 32 // linear.bits), linear.scales.dtype)
    else:
        row = mx.ones((1, linear.weight.shape[1]), linear.weight.dtype)
    mx.eval(linear(row))
    started = clock()
    mx.eval(linear(row))
    row_seconds = (clock() - started) * _bytes_read_by_a_row(model) / weight_bytes(linear)
    if rows * row_seconds > seconds:
        raise StockLeftOut(
            f"it would take about {row_seconds:.2g} s a token here, and its share of the time is "
            f"{seconds:.3g} s. Raise --minutes to include it"
        )


def run_stock(
    model: Any,
    tokenizer: Any,
    job: Job,
    filters: Mapping[str, Any],
    seed: int,
    clock: Clock = time.perf_counter,
    kv_bits: int | None = None,
) -> tuple[list[int], Stats]:
    """One answer, with its times defined as our own are."""
    stats = Stats(len(job.prompt), drafter=None, kernels="mlx-lm", exact=False, seed=seed)

    def on_progress(done: int, total: int) -> None:
        if done < total:  # the last token belongs to the first decoding step
            stats.prefill_s = clock() - started

    mx.random.seed(seed)
    sampler = make_sampler(job.temp, **filters)
    tokens, arrivals, started = [], [], clock()
    for response in stream_generate(
        model,
        tokenizer,
        list(job.prompt),
        job.max_tokens,
        sampler=sampler,
        kv_bits=kv_bits,
        quantized_kv_start=0,
        prompt_progress_callback=on_progress,
    ):
        arrivals.append(clock() - started)
        tokens.append(response.token)
    # mlx-lm queues one pass more than it uses. Neither it nor the next arm is charged for that.
    mx.synchronize(generation_stream)
    stats.ttft_s = stats.wall_s = arrivals[0]
    if len(tokens) > 1:
        token_seconds = (arrivals[-1] - arrivals[0]) / (len(tokens) - 1)
        stats.wall_s = stats.prefill_s + len(tokens) * token_seconds
    stats.generated_tokens = stats.rounds = len(tokens)
    return tokens, stats


def _bytes_read_by_a_row(model: Any) -> float:
    args = getattr(model, "language_model", model).args
    experts = getattr(args, "num_experts", 0)
    active_share = args.num_experts_per_tok / experts if experts else 1
    return sum(array.nbytes * (active_share if array.ndim == 3 else 1) for array in _weights(model))


def _weights(model: Any) -> list[mx.array]:
    return list(dict(tree_flatten(model.parameters())).values())
