"""Choosing jobs that fit the time. What a plan gives up, it says in its notes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from mlx_mtp.bench.calibration import Pace
from mlx_mtp.bench.encoding import PromptEncoder
from mlx_mtp.bench.prompts import LONG, Prompt
from mlx_mtp.bench.runs import Job

FULL_ANSWER, LONG_PROMPT = 256, 2000
# Below a fair answer, it is better to run fewer prompts than to shorten them all further.
_FAIR_ANSWER, _SHORTEST_ANSWER = 64, 8
_SHORTEST_LONG_PROMPT, _ANSWER_TO_LONG_PROMPT = 256, 48
_LONG_SHARE = 0.35
# Paces are estimates, and a plan that filled all the time would lose its last job.
_PLANNED_SHARE = 0.9
_WANTED_REPEATS = 2
_WANTED_STOCK_TRIALS = 4


@dataclass
class Plan:
    """One repeat's jobs, in an order that covers every kind early."""

    jobs: list[Job]
    notes: list[str] = field(default_factory=list)


def plan_ladder(
    prompts: Sequence[Prompt],
    encoder: PromptEncoder,
    temps: Sequence[float],
    max_tokens: int | None,
    pace: Pace,
    seconds: float,
) -> Plan:
    seconds *= _PLANNED_SHARE / len(temps)
    whole = [Job(p.name, p.kind, encoder.encode(p), 0) for p in prompts if not p.document]
    plan = Plan([])
    for prompt in (prompt for prompt in prompts if prompt.document):
        share = seconds * (_LONG_SHARE if whole else 1)
        cut = _plan_long(prompt, encoder, max_tokens or _ANSWER_TO_LONG_PROMPT, pace, share)
        once = sum(map(pace.seconds, cut.jobs))
        seconds -= max(once, min(share, _WANTED_REPEATS * once))
        plan = Plan(plan.jobs + cut.jobs, plan.notes + cut.notes)

    if whole:
        length = max_tokens or _answer_length(whole, pace, seconds)
        plan.jobs[:0] = [replace(job, max_tokens=length) for job in whole]
    plan = _within_context(plan, encoder.context_length)
    plan.jobs = [replace(job, temp=temp) for job in _kinds_in_turn(plan.jobs) for temp in temps]
    return plan


def plan_stock(jobs: Sequence[Job], pace: Pace, seconds: float) -> Plan:
    """The ladder's jobs, cut down if stock is too slow for a few of them. Off gets the same."""
    short = [job for job in jobs if job.kind != LONG] or list(jobs)
    temps = len({job.temp for job in jobs})
    each = seconds * _PLANNED_SHARE / max(_WANTED_STOCK_TRIALS, temps)
    most_prompt = max(_SHORTEST_ANSWER, int(each / 2 / pace.prefill))

    def fitted(job: Job) -> Job:
        if pace.seconds(job) <= each:
            return job
        prompt = job.prompt[-most_prompt:]
        affordable = int((each - len(prompt) * pace.prefill) / pace.decode)
        length = min(job.max_tokens, max(affordable, _SHORTEST_ANSWER))
        return replace(job, prompt=prompt, max_tokens=length)

    plan = Plan([])
    for job in jobs:
        if job in short:
            plan.jobs.append(fitted(job))
        elif pace.seconds(job) <= seconds / 2 / temps:
            plan.jobs.append(job)
    if len(plan.jobs) < len(jobs):
        plan.notes.append("Stock had no time for the long prompt.")
    if cut := [job for job in plan.jobs if job not in jobs]:
        plan.notes.append(
            f"To fit the time, stock's runs were cut to prompts of at most "
            f"{max(len(job.prompt) for job in cut):,} tokens and answers of at most "
            f"{max(job.max_tokens for job in cut):,}. It is compared with off on that same work."
        )
    return plan


def _answer_length(jobs: Sequence[Job], pace: Pace, seconds: float) -> int:
    def longest(some: Sequence[Job]) -> int:
        prefill = sum(len(job.prompt) for job in some) * pace.prefill
        return int((seconds - prefill) / (len(some) * pace.decode))

    one_of_each_kind = list({job.kind: job for job in reversed(jobs)}.values())
    length = max(longest([*jobs] * _WANTED_REPEATS), min(longest(one_of_each_kind), _FAIR_ANSWER))
    return min(max(length, _SHORTEST_ANSWER), FULL_ANSWER)


def _plan_long(
    prompt: Prompt, encoder: PromptEncoder, max_tokens: int, pace: Pace, seconds: float
) -> Plan:
    # The answers may take half the time, and reading the prompt the rest.
    reading = max(seconds - max_tokens * pace.decode, seconds / 2)
    limits = {"the time (raise --minutes, or use --kinds long)": int(reading / pace.prefill)}
    context = encoder.context_length
    limits["the model's context"] = max(context - max_tokens, context // 2)
    cause, limit = min(limits.items(), key=lambda item: item[1])

    tokens = None
    if limit >= _SHORTEST_LONG_PROMPT:
        tokens = encoder.encode_cut(prompt, min(limit, LONG_PROMPT))
    if tokens is None:
        return Plan([], [f"The long prompt was left out, since it does not fit {cause}."])
    plan = Plan([Job(prompt.name, prompt.kind, tokens, max_tokens)])
    if limit < LONG_PROMPT:
        plan.notes.append(f"The long prompt was cut to {len(tokens):,} tokens to fit {cause}.")
    return plan


def _within_context(plan: Plan, context: int) -> Plan:
    jobs = [
        replace(job, max_tokens=min(job.max_tokens, context - len(job.prompt))) for job in plan.jobs
    ]
    if jobs == plan.jobs:
        return plan
    return Plan(jobs, [*plan.notes, "Some answers were limited by the model's context."])


def _kinds_in_turn(jobs: Sequence[Job]) -> list[Job]:
    by_kind: dict[str, list[Job]] = {}
    for job in jobs:
        by_kind.setdefault(job.kind, []).append(job)
    return [job for turn in zip_longest(*by_kind.values()) for job in turn if job]
