"""An answer's figures in words and bars. A figure with nothing behind it is a dash."""

from collections.abc import Sequence

from rich.text import Text

from mlx_mtp.tui.records import Figures, Turn

NOTHING = "\N{EN DASH}"
TIMES = "\N{MULTIPLICATION SIGN}"
_LEVELS = " ▁▂▃▄▅▆▇█"
_ENDINGS = {None: "interrupted", "cancelled": "stopped", "length": "cut off"}


def shown(value: float | None, spec: str, unit: str = "") -> str:
    return NOTHING if value is None else f"{value:{spec}}{unit}"


def short_name(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2]


def speedup(turn: Turn | None) -> tuple[str, str]:
    """The speed-up over off, and how it is known."""
    if turn and turn.race and turn.race.speedup:
        return f"{turn.race.speedup:.2f}{TIMES}", "measured"
    estimate = turn.figures.get("estimated_speedup") if turn else None
    return (NOTHING, "") if estimate is None else (f"{estimate:.2f}{TIMES}", "estimated")


def summary(turn: Turn) -> list[str]:
    """What is written under a finished answer."""
    parts = _counts(turn.figures) if turn.figures else []
    if turn.finish_reason in _ENDINGS:
        parts.append(_ENDINGS[turn.finish_reason])
    return parts


def _counts(figures: Figures) -> list[str]:
    parts = [
        shown(figures.get("generated_tokens"), ",", " tokens"),
        shown(figures.get("decode_tps"), ".1f", " tok/s"),
    ]
    if not figures.get("drafted"):
        return [*parts, "no drafts"]
    return [
        *parts,
        shown(figures.get("acceptance_rate"), ".1%", " accepted"),
        f"depth {shown(figures.get('mean_depth'), '.1f')}",
        shown(figures.get("tokens_per_round"), ".2f", " tok/round"),
    ]


def bar(share: float, width: int, style: str) -> Text:
    """The filled part is thicker too, so that it reads without colour."""
    filled = round(min(max(share, 0), 1) * width)
    return Text.assemble(("━" * filled, style), ("─" * (width - filled), "faint"))


def sparkline(shares: Sequence[float | None], width: int, rows: int, style: str) -> list[Text]:
    """The newest value is on the right. None leaves a gap."""
    steps = len(_LEVELS) - 1
    heights = [0 if s is None else max(round(s * rows * steps), 1) for s in shares[-width:]]
    lines = []
    for row in reversed(range(rows)):
        unused = (" " if row else _LEVELS[1]) * (width - len(heights))
        cells = "".join(_LEVELS[min(max(height - row * steps, 0), steps)] for height in heights)
        lines.append(Text.assemble((unused, "faint"), (cells, style)))
    return lines
