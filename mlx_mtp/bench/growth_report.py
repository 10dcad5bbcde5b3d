"""A growing chat's figures as a report: by turn, or by the context's length."""

from collections.abc import Callable, Sequence
from typing import Any

from mlx_mtp.bench.checks import Difference, failure, first_difference, is_looping
from mlx_mtp.bench.document import (
    INTERRUPTED,
    NOTHING,
    Bar,
    Chart,
    Document,
    Table,
    header,
    header_facts,
    percent,
    three_digits,
)
from mlx_mtp.bench.figures import decode_speedup, total, trial_data, without_loops
from mlx_mtp.bench.growth import AGENT, Growth, Step
from mlx_mtp.bench.runs import OFF, Arm, Trial

Row = dict[str, Any]
Column = tuple[str, Callable[[Row], str]]


def growth_report(growth: Growth, decode: Callable[[list[int]], str]) -> Document:
    is_agent = growth.scenario == AGENT
    trials = [trial for step in growth.steps for trial in step]
    rows = [_row(growth.arms, step, number) for number, step in enumerate(growth.steps, 1)]
    differences = _differences(growth, trials, decode)
    notes = [*growth.notes, *([INTERRUPTED] if growth.interrupted else [])]
    if looping := [trial.job.name for trial in trials if is_looping(trial)]:
        notes.append(
            f"Answers looped ({'; '.join(looping)}), which inflates acceptance. They count for "
            "decoding only in a row marked *, which has no other."
        )
    notes += map(str, differences) if differences else ["Every arm wrote the same tokens."]

    verdict = failure(differences) or (_agent_verdict if is_agent else _sweep_verdict)(growth, rows)
    data = header(growth.scenario, growth.model, growth.settings) | {
        "interrupted": growth.interrupted,
        "failed": failure(differences) is not None,
        "notes": notes,
        "verdict": verdict,
        "differences": [vars(difference) for difference in differences],
        "rows": rows,
        "trials": [trial_data(trial) for trial in trials],
    }
    title = f"{growth.model['name']}: " + ("an agent's turns" if is_agent else "context length")
    tables = (_agent_tables if is_agent else _sweep_tables)(growth.arms, rows)
    return Document(title, header_facts(data), tables, notes, verdict, data)


def _row(arms: Sequence[Arm], step: Step, number: int) -> Row:
    drafting, first, sound = arms[-1], step[0].runs, without_loops(step)
    figures: dict[str, Row] = {}
    for arm, run in first.items():
        stats = total(arm, sound if arm.cached else step[:1])
        figures[arm.name] = {
            "cached_tokens": run.stats.cached_tokens,
            "ttft_s": run.stats.ttft_s,
            "wall_s": run.stats.wall_s,
            "decode_tps": stats.decode_tps,
            "first_kept": next(iter(stats.acceptance_by_position or ()), None),
            "tokens_per_round": stats.tokens_per_round,
            "peak_memory_gb": run.peak_bytes / 1e9,
        }
    cold, cached = (figures.get(arm.name) for arm in (drafting, drafting.with_cache()))
    return {
        "step": number,
        "prompt_tokens": len(step[0].job.prompt),
        "all_looping": all(map(is_looping, step)),
        "sooner": cold and cached and cold["ttft_s"] / cached["ttft_s"],
        "decode_speedup": decode_speedup(drafting.with_cache(), OFF.with_cache(), sound).value,
        "arms": figures,
    }


def _differences(
    growth: Growth, trials: Sequence[Trial], decode: Callable[[list[int]], str]
) -> list[Difference]:
    drafting, cached_off = growth.arms[-1], OFF.with_cache()
    found = [
        first_difference(drafting, trials, decode),
        first_difference(drafting.with_cache(), trials, decode, cached_off),
        first_difference(cached_off, trials, decode, promised=growth.cuts_are_exact),
    ]
    return [difference for difference in found if difference]


def _column(heading: str, arm: Arm, figure: str, spelt: Callable[[Any], str]) -> Column:
    def cell(row: Row) -> str:
        return spelt(row["arms"][arm.name][figure]) if arm.name in row["arms"] else NOTHING

    return heading, cell


def _table(
    title: str, rows: list[Row], columns: list[Column], ratio: str = "", caption: str = ""
) -> Table:
    """With a bar for each row, if `ratio` names a figure."""
    cells = [[cell(row) for _, cell in columns] for row in rows]
    bars = [Bar(own[0], row.get(ratio) or 0, None) for own, row in zip(cells, rows, strict=True)]
    chart = Chart(columns[-1][0].replace("\n", " "), bars) if ratio else None
    return Table(title, [heading for heading, _ in columns], cells, caption, chart)


def _decoding(arms: Sequence[Arm], rows: list[Row], label: Column, cold_too: bool) -> Table:
    drafting = arms[-1]
    name, cached = drafting.name, drafting.with_cache()
    marked: Column = (label[0], lambda row: label[1](row) + "*" * row["all_looping"])
    columns = [marked]
    columns += [
        _column(f"{a.name}\ntok/s", a.with_cache(), "decode_tps", three_digits) for a in arms
    ]
    if drafting == OFF:
        return _table("Decoding", rows, columns)
    columns.append(_column("first\nkept", cached, "first_kept", percent))
    columns += [_column("first kept\nwhen cold", drafting, "first_kept", percent)] * cold_too
    columns.append(_column("tok/\nround", cached, "tokens_per_round", "{:.2f}".format))
    columns.append((f"{name}\n÷ off", lambda row: f"{row['decode_speedup']:.2f}"))
    return _table("Decoding", rows, columns, "decode_speedup")


def _agent_tables(arms: Sequence[Arm], rows: list[Row]) -> list[Table]:
    def by_arm(figure: str) -> list[Column]:
        return [
            _column(
                f"{arm.name}\n{'cached' if each.cached else 'cold'}", each, figure, three_digits
            )
            for arm in arms
            for each in (arm, arm.with_cache())
        ]

    turn: Column = ("turn", lambda row: str(row["step"]))
    start: list[Column] = [
        turn,
        ("prompt\ntokens", lambda row: f"{row['prompt_tokens']:,}"),
        _column("from\ncache", arms[-1].with_cache(), "cached_tokens", "{:,}".format),
        *by_arm("ttft_s"),
        ("cold ÷\ncached", lambda row: f"{row['sooner']:.1f}" if row["sooner"] else NOTHING),
    ]
    names = [name for name in rows[0]["arms"] if all(name in row["arms"] for row in rows)]
    sums = {name: sum(row["arms"][name]["wall_s"] for row in rows) for name in sorted(names)}
    in_all = "; ".join(f"{name}: {three_digits(seconds)}" for name, seconds in sums.items())
    return [
        _table("Seconds to the first token", rows, start),
        _table(
            "Seconds for the whole turn", rows, [turn, *by_arm("wall_s")], "", f"In all, {in_all}"
        ),
        _decoding(arms, rows, turn, cold_too=True),
    ]


def _sweep_tables(arms: Sequence[Arm], rows: list[Row]) -> list[Table]:
    length: Column = ("prompt\ntokens", lambda row: f"{row['prompt_tokens']:,}")
    cold = [_column(f"{a.name}\nfirst token s", a, "ttft_s", three_digits) for a in arms]
    cold += [_column(f"{a.name}\npeak GB", a, "peak_memory_gb", "{:.3f}".format) for a in arms]
    return [
        _decoding(arms, rows, length, cold_too=False),
        _table("With no prefix cache", rows, [length, *cold]),
    ]


def _agent_verdict(growth: Growth, rows: list[Row]) -> str:
    drafting, last = growth.arms[-1], next((r for r in rows[::-1] if r["sooner"]), None)
    if last is None:
        return "no turn ran cold, so there is nothing to compare."
    new = last["prompt_tokens"] - last["arms"][drafting.with_cache().name]["cached_tokens"]
    verdict = (
        f"turn {last['step']}, with {new:,} new tokens of {last['prompt_tokens']:,}, starts "
        f"{last['sooner']:.1f} times sooner with the cache than cold"
    )
    both = without_loops([step[0] for step in growth.steps if drafting in step[0].runs])
    cached, cold = (
        total(a, both).acceptance_by_position for a in (drafting.with_cache(), drafting)
    )
    if cached and cold:
        verdict += f"; {cached[0]:.1%} of first drafts are kept with it, and {cold[0]:.1%} cold"
    return f"{verdict}."


def _sweep_verdict(growth: Growth, rows: list[Row]) -> str:
    def clause(row: Row) -> str:
        speed = three_digits(row["arms"][drafting.with_cache().name]["decode_tps"])
        gain = "" if drafting == OFF else f" ({row['decode_speedup']:.2f} times off)"
        return f"{speed} tokens/s{gain} after {row['prompt_tokens']:,} tokens"

    drafting = growth.arms[-1]
    return f"{drafting.name} decodes {', and '.join(map(clause, rows[:: len(rows) - 1 or 1]))}."
