"""Measure the `cpu` back end: its matmul against memory bandwidth, and its accuracy on SmolLM2.

    .venv/bin/python -m scripts.measure_cpu [speed] [accuracy]

Run it on an idle machine. `accuracy` takes minutes, since stock MLX is slow on a Linux CPU.
"""

import statistics
import sys
import time
from collections.abc import Callable

import mlx.core as mx
import mlx_lm
import numpy as np

from mlx_mtp import load, stream_generate
from mlx_mtp.checkpoints.catalog import SMALL_MODEL
from mlx_mtp.checkpoints.hub import cached_snapshot
from mlx_mtp.kernels.cpu.backend import CpuKernels
from mlx_mtp.kernels.operands import Matrix
from mlx_mtp.models.batch import Batch

OUTPUTS, INPUTS, MATRICES, REPEATS = 8192, 4096, 32, 41
PROMPTS = (
    "Write a Python function that parses a date.",
    "Why is the sky blue?",
    "Give me three tips for a job interview.",
    "Write a short story about a lighthouse.",
)


def speed() -> None:
    kernels = CpuKernels()
    codes = mx.random.randint(0, 2**31 - 1, (OUTPUTS, INPUTS // 8)).astype(mx.uint32)
    affine = mx.ones((OUTPUTS, INPUTS // 64), mx.bfloat16)
    packed = [kernels.pack(Matrix(codes, affine, affine, 4, 64)) for _ in range(MATRICES)]
    size = sum(tiles.data.nbytes for tiles in packed)

    def multiply(rows: int) -> Callable[[], list[mx.array]]:
        x = mx.random.normal((rows, INPUTS))
        return lambda: [kernels.matmul(x, tiles) for tiles in packed]

    arms = {"read": lambda: [kernels.extension.read_through(tiles.data) for tiles in packed]}
    arms |= {rows: multiply(rows) for rows in (1, 2, 3, 4, 5, 8)}
    seconds = {name: [] for name in arms}
    for _ in range(REPEATS + 1):
        for name, arm in arms.items():
            started = time.perf_counter()
            mx.eval(arm())
            seconds[name].append(time.perf_counter() - started)

    def ratio(one: object, other: object) -> float:
        return statistics.median(np.divide(seconds[one], seconds[other])[1:])

    print(f"{kernels.form}, {size / 1e6:.0f} MB of random 4-bit weights, medians of {REPEATS}")
    print(f"plain read: {size / statistics.median(seconds['read'][1:]) / 1e9:.1f} GB/s")
    print(f"one row: {ratio('read', 1):.0%} of that")
    for rows in (2, 3, 4, 5, 8):
        print(f"{rows} rows / one row: {ratio(rows, 1):.2f}")


def accuracy() -> None:
    model, tokenizer = load(kernels="cpu", head=False)
    stock_4bit, _ = mlx_lm.load(str(model.folder))
    exact_4bit, _ = mlx_lm.load(str(model.folder))
    original, _ = mlx_lm.load(str(cached_snapshot(SMALL_MODEL)))
    for in_float32 in (exact_4bit, original):
        in_float32.set_dtype(mx.float32)

    logits = {name: [] for name in ("cpu", "stock", "exact", "original")}
    for text in PROMPTS:
        message = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(message, add_generation_prompt=True)
        tokens = mx.array(
            prompt + [r.token for r in stream_generate(model, tokenizer, prompt, 100)]
        )
        batch = Batch(model.trunk.kernels, [model.trunk.make_cache()], [len(tokens)])
        logits["cpu"].append(model.trunk.logits(model.trunk(tokens, batch))[len(prompt) - 1 :])
        for name, stock in (("stock", stock_4bit), ("exact", exact_4bit), ("original", original)):
            logits[name].append(stock(tokens[None])[0, len(prompt) - 1 :].astype(mx.float32))
        mx.eval(logits)

    logprobs = {name: mx.concatenate(parts) for name, parts in logits.items()}
    logprobs = {name: x - mx.logsumexp(x, axis=-1, keepdims=True) for name, x in logprobs.items()}
    print(f"{len(logprobs['cpu'])} positions: mean KL divergence, top-1 agreement")
    for label, truth, other in (
        ("cpu back end against stock MLX, 4-bit, float32", "exact", "cpu"),
        ("cpu back end against stock MLX, 4-bit, bfloat16", "stock", "cpu"),
        ("stock MLX's bfloat16 against its float32, 4-bit", "exact", "stock"),
        ("4-bit against the original weights, stock MLX, float32", "original", "exact"),
    ):
        p, q = logprobs[truth], logprobs[other]
        divergence = (mx.exp(p) * (p - q)).sum(axis=-1).mean().item()
        agreement = (p.argmax(axis=-1) == q.argmax(axis=-1)).mean().item()
        print(f"{label}: {divergence:.4f}, {agreement:.1%}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["speed", "accuracy"]:
        {"speed": speed, "accuracy": accuracy}[part]()
