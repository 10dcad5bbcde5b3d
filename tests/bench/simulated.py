"""Engines that take no time, and move a clock by what their runs would have cost."""

import math
import random

from mlx_mtp.bench.findings import find
from mlx_mtp.bench.ladder import Ladder
from mlx_mtp.bench.ladder_report import ladder_report
from mlx_mtp.bench.prompts import built_in_prompts
from mlx_mtp.bench.runs import STOCK, Run
from mlx_mtp.bench.setup import Settings
from mlx_mtp.engine.stats import Stats

SPEEDUPS = {"off": 1, "depth 1": 1.3, "depth 2": 1.5, "depth 3": 1.2, "auto": 1.44}


class RoughTokenizer:
    """About as many tokens as a real one gives: one for every four characters."""

    has_chat_template, chat_template = True, ""

    def apply_chat_template(self, messages, **_):
        return " " * 100 + "".join(message["content"] for message in messages)

    def encode(self, text, **_):
        return [ord(char) for char in text[::4]]

    def decode(self, tokens):
        return " ".join(map(str, tokens))


class SimulatedEngines:
    """`change(arm, job, run)` may replace a run. Speeds are (prefill, decode) tokens a second."""

    def __init__(
        self, model, ours=(600, 200), stock=(600, 200), speedups=SPEEDUPS, noise=0.0, change=None
    ):
        self.model, self.tokenizer = model, RoughTokenizer()
        self.ours, self.stock, self.speedups, self.noise = ours, stock, speedups, noise
        self.change = change or (lambda arm, job, run: run)
        self.filters, self.both_fit, self.prompts = {}, True, {}
        self.now, self.log, self.random = 0.0, [], random.Random(0)

    def load_stock(self, seconds, clock):
        pass

    def run(self, arm, job):
        prefill_tps, decode_tps = self.stock if arm == STOCK else self.ours
        decode_tps *= self.speedups.get(arm.name, 1) * math.exp(self.random.gauss(0, self.noise))
        known = self.prompts.get(arm, ()) if arm.cached else ()
        cached, self.prompts[arm] = shared_length(known, job.prompt[:-2]), job.prompt
        prefill_s = (len(job.prompt) - 1 - cached) / prefill_tps * (1.1 if arm.drafts else 1)
        length = job.max_tokens
        stats = Stats(
            len(job.prompt), None, "cpu", exact=arm != STOCK, seed=0, cached_tokens=cached
        )
        stats.generated_tokens = stats.rounds = length
        if arm.drafts:
            stats.drafted_by_position, stats.accepted_by_position = (10,), (5,)
        stats.prefill_s, stats.ttft_s = prefill_s, prefill_s + 1 / decode_tps
        stats.wall_s = prefill_s + length / decode_tps
        tokens = tuple(range(length))
        run = self.change(arm, job, Run(tokens, self.tokenizer.decode(tokens), stats, 10**9))
        self.now += run.stats.wall_s
        self.log.append((arm.name, job))
        return run

    def measure(self, prompts=None, **settings):
        prompts = prompts or built_in_prompts()
        return Ladder(self, prompts, Settings(**settings), clock=lambda: self.now).measure()

    def report(self, prompts=None, **settings):
        measured = self.measure(prompts, **{"depths": (1, 2, 3)} | settings)
        return ladder_report(measured, find(measured, self.tokenizer.decode))


def shared_length(a, b):
    return next(
        (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )
