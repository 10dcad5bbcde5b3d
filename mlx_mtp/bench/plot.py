"""A report's bar charts as an SVG picture."""

import textwrap
from xml.etree import ElementTree

from mlx_mtp.bench.document import Chart, Document, visible

_WIDTH, _MARGIN = 760, 24
_AXIS_LEFT, _AXIS_RIGHT = 130, 640
_ROW_HEIGHT, _BAR_HEIGHT = 28, 18
# Wide enough for most sans-serif fonts, as a share of the font's size.
_CHARACTER_WIDTH = 0.58
_INK, _FAINT, _BAR, _BASELINE_BAR = "#1f2328", "#59636e", "#2f81f7", "#afb8c1"
_LABEL: dict[str, float | str] = {"font_size": 13, "fill": _INK}


class _Canvas:
    """Drawn from the top down. `y` is where the next thing goes."""

    def __init__(self) -> None:
        self.root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
        self.root.set("font-family", "Helvetica, Arial, sans-serif")
        self.y: float = _MARGIN / 2
        self.add("rect", width="100%", height="100%", fill="white")

    def add(self, tag: str, text: str = "", **attributes: float | str) -> None:
        element = ElementTree.SubElement(self.root, tag)
        for name, value in attributes.items():
            element.set(name.replace("_", "-"), value if isinstance(value, str) else f"{value:g}")
        element.text = text

    def paragraph(self, text: str, size: int, fill: str = _INK, weight: str = "normal") -> None:
        columns = int((_WIDTH - 2 * _MARGIN) / (size * _CHARACTER_WIDTH))
        for line in textwrap.wrap(visible(text), columns):
            self.y += 1.45 * size
            self.add(
                "text", line, x=_MARGIN, y=self.y, font_size=size, fill=fill, font_weight=weight
            )

    def finish(self) -> str:
        height = round(self.y + _MARGIN)
        self.root.attrib |= {"width": str(_WIDTH), "height": str(height)}
        self.root.set("viewBox", f"0 0 {_WIDTH} {height}")
        ElementTree.indent(self.root)
        return ElementTree.tostring(self.root, encoding="unicode") + "\n"


def as_svg(document: Document) -> str:
    canvas = _Canvas()
    canvas.add("title", visible(document.title))
    canvas.paragraph(document.title, 17, weight="bold")
    canvas.paragraph(f"Verdict: {document.verdict}", 13)
    charts = [table.chart for table in document.tables if table.chart]
    # One scale for all, so that charts can be compared by eye.
    extent = max((chart.extent for chart in charts), default=1) * 1.08
    for chart in charts:
        _draw_chart(canvas, chart, extent)
    canvas.y += 10
    for name, value in document.facts.items():
        canvas.paragraph(f"{name}: {value}", 11, _FAINT)
    return canvas.finish()


def _draw_chart(canvas: _Canvas, chart: Chart, extent: float) -> None:
    def x_of(value: float) -> float:
        return _AXIS_LEFT + min(max(value / extent, 0), 1) * (_AXIS_RIGHT - _AXIS_LEFT)

    canvas.y += 14
    canvas.paragraph(chart.title, 13, weight="bold")
    top = canvas.y + 10
    for row, bar in enumerate(chart.bars):
        middle = top + (row + 0.5) * _ROW_HEIGHT
        canvas.add("text", bar.label, x=_AXIS_LEFT - 10, y=middle + 4, text_anchor="end", **_LABEL)
        canvas.add(
            "rect",
            x=_AXIS_LEFT,
            y=middle - _BAR_HEIGHT / 2,
            width=x_of(bar.value) - _AXIS_LEFT,
            height=_BAR_HEIGHT,
            fill=_BASELINE_BAR if bar.is_baseline else _BAR,
        )
        figure = f"{bar.value:.2f}"
        if bar.margin:
            low, high = x_of(bar.value - bar.margin), x_of(bar.value + bar.margin)
            canvas.add("line", x1=low, x2=high, y1=middle, y2=middle, stroke=_INK, stroke_width=1.5)
            figure += f" ±{bar.margin:.2f}"
        canvas.add("text", figure, x=_AXIS_RIGHT + 12, y=middle + 4, **_LABEL)

    bottom, one = top + len(chart.bars) * _ROW_HEIGHT, x_of(1)
    canvas.add("line", x1=_AXIS_LEFT, x2=_AXIS_LEFT, y1=top, y2=bottom, stroke=_FAINT)
    canvas.add("line", x1=one, x2=one, y1=top, y2=bottom, stroke=_FAINT, stroke_dasharray="4 3")
    canvas.y = bottom + 14
    for tick in (0, 1):
        canvas.add("text", str(tick), x=x_of(tick), y=canvas.y, text_anchor="middle", **_LABEL)
