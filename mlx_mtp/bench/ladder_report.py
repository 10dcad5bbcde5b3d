"""The ladder's findings as a report."""

from collections.abc import Callable, Iterator
from dataclasses import asdict

from mlx_mtp.bench.document import (
    INTERRUPTED,
    NOTHING,
    Bar,
    Chart,
    Document,
    Table,
    counted,
    header,
    header_facts,
    percent,
    three_digits,
)
from mlx_mtp.bench.figures import ArmFigures, Group, trial_data
from mlx_mtp.bench.findings import AtTemperature, Findings
from mlx_mtp.bench.ladder import Measurements
from mlx_mtp.bench.prompts import APART, LONG
from mlx_mtp.bench.runs import OFF, STOCK

_MOST_NAMED = 8


def ladder_report(measured: Measurements, findings: Findings) -> Document:
    notes = [*measured.notes, *_warnings(measured, findings)]
    data = header("ladder", measured.model, measured.settings) | {
        "seconds": measured.seconds,
        "interrupted": measured.interrupted,
        "failed": findings.failed,
        "notes": notes,
        **asdict(findings),
        "trials": [trial_data(trial) for trial in measured.trials],
        "stock_trials": [trial_data(trial) for trial in measured.stock_trials],
    }
    tables = [table for each in findings.temperatures for table in _tables(each)]
    title = f"{measured.model['name']}: decoding speed by depth"
    return Document(title, header_facts(data), tables, notes, findings.verdict, data)


def _decimal(value: float | None) -> str:
    return NOTHING if value is None else f"{value:.2f}"


def _break_even(arm: ArmFigures) -> str:
    if not arm.drafted:
        return NOTHING
    return "never" if arm.break_even_tokens is None else f"{arm.break_even_tokens:,}"


def _by_position(arm: ArmFigures) -> str:
    return " ".join(f"{100 * share:.0f}" for share in arm.acceptance_by_position or ()) or NOTHING


_COLUMNS: dict[str, Callable[[ArmFigures], str]] = {
    "decode\ntok/s": lambda arm: three_digits(arm.decode_tps),
    "decode\n÷ off": lambda arm: str(arm.decode_speedup),
    "wall-clock\nspeed-up": lambda arm: str(arm.wall_speedup),
    "wall\nspeed": lambda arm: _decimal(arm.wall_speedup.value),
    "peak\nGB": lambda arm: f"{arm.peak_memory_gb:.3f}",
    "first\ntoken s": lambda arm: three_digits(arm.ttft_s),
    "first token\n÷ off": lambda arm: str(arm.ttft_cost),
    "prefill\ntok/s": lambda arm: three_digits(arm.prefill_tps),
    "prefill time\n÷ off": lambda arm: str(arm.prefill_cost),
    "prefill\n÷ off": lambda arm: _decimal(arm.prefill_cost.value),
    "break\neven": _break_even,
    "drafts\nkept": lambda arm: percent(arm.acceptance_rate),
    "first\nkept": lambda arm: percent(next(iter(arm.acceptance_by_position or ()), None)),
    "kept by\nposition, %": _by_position,
    "mean\ndepth": lambda arm: _decimal(arm.mean_depth),
    "tok/\nround": lambda arm: _decimal(arm.tokens_per_round),
}
_SPEED = ("decode\ntok/s", "wall-clock\nspeed-up", "peak\nGB", "decode\n÷ off")
_DRAFTS = ("first\nkept", "drafts\nkept", "mean\ndepth", "tok/\nround", "kept by\nposition, %")
_START = ("first\ntoken s", "first token\n÷ off", "prefill\ntok/s", "prefill time\n÷ off")
_BRIEF = (
    *("decode\ntok/s", "decode\n÷ off", "wall\nspeed", "first\ntoken s", "prefill\n÷ off"),
    *("break\neven", "first\nkept", "drafts\nkept", "tok/\nround", "peak\nGB"),
)
_BESIDE_STOCK = ("decode\ntok/s", "prefill\ntok/s", "first\ntoken s", "peak\nGB")


def _tables(found: AtTemperature) -> Iterator[Table]:
    overall, temp = found.overall, f"temperature {found.temp:g}"
    has_long_apart = LONG in found.by_kind and len(found.by_kind) > 1
    apart = [kind for kind in APART if kind in found.by_kind]
    is_whole = len(apart) in (0, len(found.by_kind))
    scope = "All prompts" if is_whole else f"All but {' and '.join(apart)} prompts"
    bars = [
        Bar(name, arm.decode_speedup.value, arm.decode_speedup.margin, not arm.drafted)
        for name, arm in overall.arms.items()
    ]
    chart = Chart(f"Decoding speed ÷ off, {temp}", bars)
    yield _table(f"{scope}, {temp}: {_size(overall)}", overall.arms, _SPEED, _auto(overall), chart)

    ours = {name: arm for name, arm in overall.arms.items() if name != STOCK.name}
    if drafting := {name: arm for name, arm in ours.items() if name != OFF.name}:
        left_out = found.looping and not overall.all_looping
        yield _table(
            "Drafts" + (", without looping answers" if left_out else ""), drafting, _DRAFTS
        )
    yield _table("Reading the prompt", ours, (*_START, "break\neven"))
    if overall.against_stock is not None:
        stock, against = overall.arms[STOCK.name], overall.against_stock
        yield _table(
            f"Stock mlx-lm and off on the same work: {counted(stock.trials, 'trial')}",
            {STOCK.name: stock, OFF.name: against.off},
            _BESIDE_STOCK,
            f"off ÷ stock: decode {against.decode_speedup}, prefill {against.prefill_speedup}",
        )

    if len(found.by_kind) > 1:
        for kind, group in found.by_kind.items():
            yield _table(f"{kind}: {_size(group)}", group.arms, _BRIEF, _auto(group))
    if has_long_apart:
        group = found.by_kind[LONG]
        title = f"Reading a long prompt, of {group.mean_prompt_tokens:,.0f} tokens"
        yield _table(title, group.arms, (*_START, "break\neven"))


def _table(
    title: str,
    arms: dict[str, ArmFigures],
    columns: tuple[str, ...],
    caption: str = "",
    chart: Chart | None = None,
) -> Table:
    def cell(name: str, column: str) -> str:
        text = _COLUMNS[column](arms[name])
        return text.partition(" ±")[0] if name == OFF.name else text  # off ÷ off has no spread

    rows = [[name, *(cell(name, column) for column in columns)] for name in arms]
    return Table(title, ["arm", *columns], rows, caption, chart)


def _size(group: Group) -> str:
    return (
        f"{counted(group.prompts, 'prompt')}, {counted(group.arms[OFF.name].trials, 'trial')}, "
        f"{group.mean_prompt_tokens:,.0f} tokens in, {group.mean_answer_tokens:,.0f} out"
        + (" (all looping)" if group.all_looping else "")
    )


def _auto(group: Group) -> str:
    if group.auto_over_best_fixed is None:
        return ""
    ratios = {f"best fixed ({group.best_fixed})": group.auto_over_best_fixed}
    ratios |= group.auto_over_compared
    return "; ".join(f"auto ÷ {name}: {ratio}" for name, ratio in ratios.items())


def _warnings(measured: Measurements, findings: Findings) -> Iterator[str]:
    if measured.interrupted:
        yield INTERRUPTED
    for found in findings.temperatures:
        where = f"At temperature {found.temp:g}, "
        if found.looping:
            names = "; ".join(found.looping[:_MOST_NAMED])
            more = " and more" if len(found.looping) > _MOST_NAMED else ""
            yield (
                f"{where}{counted(len(found.looping), 'answer')} looped ({names}{more}). Loops "
                "inflate acceptance, so they count for speed and acceptance only in a table "
                "marked 'all looping'."
            )
        if found.never_drafted:
            yield f"{where}the drafter never fired in {', '.join(found.never_drafted)}."

    yield from map(str, findings.differences)
    differing = {difference.arm for difference in findings.differences}
    arms = findings.temperatures[0].overall.arms
    if same := [name for name in arms if name not in differing and name != OFF.name]:
        yield f"Same tokens as off in every answer: {', '.join(same)}."
