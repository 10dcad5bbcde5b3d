"""A report, before it is drawn for a terminal, as Markdown or as a picture."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mlx_mtp.bench import machine

FORMAT_VERSION = 1
NOTHING = "-"
INTERRUPTED = "Interrupted. These figures are from the runs that had finished."


class Bar(NamedTuple):
    label: str
    value: float
    margin: float | None
    is_baseline: bool = False


@dataclass(frozen=True)
class Chart:
    """Bars from 0, with a line at 1."""

    title: str
    bars: Sequence[Bar]

    @property
    def extent(self) -> float:
        return max(1, *(bar.value for bar in self.bars))


@dataclass(frozen=True)
class Table:
    """A newline in a heading is where a terminal breaks it. `chart` has a bar for each row."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    chart: Chart | None = None


@dataclass(frozen=True)
class Document:
    """All its strings are plain text, and may hold anything that a file or a model did."""

    title: str
    facts: dict[str, str]
    tables: list[Table]
    notes: list[str]
    verdict: str
    data: dict[str, Any] = field(repr=False)  # what `--json` prints


def header(benchmark: str, model: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """How every JSON report starts."""
    return {
        "format_version": FORMAT_VERSION,
        "benchmark": benchmark,
        "machine": machine.machine_facts(),
        "versions": machine.versions(),
        "model": model,
        "settings": settings,
    }


def header_facts(data: dict[str, Any]) -> dict[str, str]:
    where = "{processor}, {cpu_cores} CPU cores, {memory_gib} GiB, {system}"
    return {
        "model": _listed(data["model"]).removeprefix("name "),
        "machine": where.format(**data["machine"]),
        "versions": _listed(data["versions"]),
        "settings": _listed(data["settings"]),
    }


def visible(text: str) -> str:
    """One line, with control characters spelt out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float | None) -> str:
    return NOTHING if share is None else f"{share:.1%}"


def three_digits(value: float) -> str:
    """About three significant digits, and never an exponent."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 else 3}f}"


def _listed(values: dict[str, Any]) -> str:
    def spelt(value: object) -> str:
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)

    shown = {name: v for name, v in values.items() if v is not False and v not in (None, {}, [])}
    return ", ".join(name if v is True else f"{name} {spelt(v)}" for name, v in shown.items())
