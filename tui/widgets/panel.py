"""The live figures: a side panel, or one line in a narrow terminal."""

from dataclasses import dataclass, field

from rich.text import Text
from textual.strip import Strip

from mlx_mtp.tui.figures import NOTHING, bar, shown, sparkline, speedup
from mlx_mtp.tui.jobs import LoadedModel
from mlx_mtp.tui.records import Figures, Turn
from mlx_mtp.tui.text.canvas import Canvas
from mlx_mtp.tui.trend import Trend
from mlx_mtp.tui.widgets.lines import Lines

_LEAST_DEPTH_SCALE = 4


@dataclass(frozen=True)
class Reading:
    turn: Turn | None = None
    trend: Trend = field(default_factory=Trend)
    model: LoadedModel | None = None

    @property
    def figures(self) -> Figures:
        return self.turn.figures if self.turn else {}


class _Gauge(Lines):
    def __init__(self) -> None:
        super().__init__()
        self._reading = Reading()

    def show(self, reading: Reading) -> None:
        self._reading = reading
        self.redraw()


class LiveLine(_Gauge):
    def draw(self, canvas: Canvas) -> list[Strip]:
        reading, figures = self._reading, self._reading.figures
        ratio, source = speedup(reading.turn)
        pairs = [
            ("accept", shown(figures.get("acceptance_rate"), ".1%"), "good"),
            ("depth", shown(reading.trend.depth_now, "d"), "accent"),
            ("tok/round", shown(figures.get("tokens_per_round"), ".2f"), "figure"),
            ("tok/s", shown(figures.get("decode_tps"), ".1f"), "figure"),
            ("est. speed-up" if source == "estimated" else "speed-up", ratio, "figure"),
        ]
        parts = [Text.assemble((f"{name} ", "muted"), (value, s)) for name, value, s in pairs]
        return [canvas.line(Text("  ").join(parts))]


class LivePanel(_Gauge):
    BASE_STYLE = "raised"

    def draw(self, canvas: Canvas) -> list[Strip]:
        gap = canvas.line()
        upper = [*self._acceptance(canvas), gap, *self._depth(canvas), gap]
        lower = [gap, *self._speed(canvas), gap, *self._machine(canvas)]
        room = self.size.height - len(upper) - len(lower)
        return [*upper, *self._positions(canvas, room), *lower]

    @property
    def _chart_rows(self) -> int:
        return 3 if self.size.height >= 30 else 2

    def _acceptance(self, canvas: Canvas) -> list[Strip]:
        trend, overall = self._reading.trend, self._reading.figures.get("acceptance_rate")
        values = _now_and("all", shown(trend.acceptance_now, ".0%"), shown(overall, ".1%"))
        return [
            canvas.line("Acceptance", values),
            *map(canvas.line, sparkline(trend.acceptance, canvas.width, self._chart_rows, "good")),
        ]

    def _depth(self, canvas: Canvas) -> list[Strip]:
        trend, mean = self._reading.trend, self._reading.figures.get("mean_depth")
        values = _now_and("mean", shown(trend.depth_now, "d"), shown(mean, ".1f"))
        scale = max([*trend.depths, _LEAST_DEPTH_SCALE])
        shares = [depth / scale for depth in trend.depths]
        return [
            canvas.line("Draft depth", values),
            *map(canvas.line, sparkline(shares, canvas.width, self._chart_rows, "accent")),
        ]

    def _positions(self, canvas: Canvas, room: int) -> list[Strip]:
        rates = self._reading.figures.get("acceptance_by_position") or [None]
        lines = [canvas.line("Accepted by position")]
        for position, rate in enumerate(rates[: max(room - 1, 1)], 1):
            filled = bar(rate or 0, canvas.width - 8, "good")
            label = Text.assemble((f"{position:<3}", "muted"), filled)
            lines.append(canvas.line(label, Text(shown(rate, ".0%"), "figure")))
        return lines

    def _speed(self, canvas: Canvas) -> list[Strip]:
        figures = self._reading.figures
        ratio, source = speedup(self._reading.turn)
        return [
            _row(canvas, "Tokens a round", shown(figures.get("tokens_per_round"), ".2f")),
            _row(canvas, "Tokens/s", shown(figures.get("decode_tps"), ".1f")),
            _row(canvas, f"Speed-up, {source}" if source else "Speed-up", ratio),
            _row(canvas, "First token", shown(figures.get("ttft_s"), ".2f", " s")),
        ]

    def _machine(self, canvas: Canvas) -> list[Strip]:
        figures, model = self._reading.figures, self._reading.model
        used = figures.get("prompt_tokens", 0) + figures.get("generated_tokens", 0)
        limit = f" / {model.context_length:,}" if model and model.context_length < 10**9 else ""
        loaded = (model.drafter or "none") if model else NOTHING
        exactness = {True: ", exact", False: ", not exact", None: ""}[figures.get("exact")]
        return [
            _row(canvas, "Context", f"{used:,}{limit}"),
            _row(canvas, "Peak memory", shown(figures.get("peak_memory_gb"), ".2f", " GB")),
            _row(canvas, "Drafter", figures.get("drafter") or loaded),
            _row(canvas, "Kernels", model.kernels + exactness if model else NOTHING),
        ]


def _now_and(name: str, now: str, overall: str) -> Text:
    return Text.assemble(
        ("now ", "muted"), (now, "figure"), (f"  {name} ", "muted"), (overall, "figure")
    )


def _row(canvas: Canvas, label: str, value: str) -> Strip:
    return canvas.line(Text(label, "muted"), Text(value, "figure"))
