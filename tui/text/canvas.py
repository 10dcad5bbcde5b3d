"""Turning Rich's renderables into lines of one width, in one palette."""

import io
from dataclasses import dataclass
from functools import cache

from rich.console import Console, RenderableType
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.strip import Strip

from mlx_mtp.tui.palette import Palette


@dataclass(frozen=True)
class Canvas:
    palette: Palette
    width: int
    base: str = "page"

    def style(self, name: str) -> Style:
        return _style(self.palette, self.base, name)

    def wrap(self, content: RenderableType, margin: Text | None = None) -> list[Strip]:
        """As many lines as it takes, each after `margin`."""
        console = _console(self.palette)
        prefix = list(self._segments(margin)) if margin else []
        width = max(self.width - (margin.cell_len if margin else 0), 1)
        options = console.options.update(width=width, overflow="fold")
        lines = console.render_lines(content, options, style=self.style("none"))
        return [Strip([*prefix, *line], self.width) for line in lines]

    def line(self, left: Text | str = "", right: Text | None = None) -> Strip:
        """One line. If the two sides do not fit, the left is cut short."""
        right = right or Text()
        left = Text(left) if isinstance(left, str) else left.copy()
        left.truncate(max(self.width - right.cell_len, 1), overflow="ellipsis", pad=True)
        segments = [*self._segments(left), *self._segments(right)]
        return Strip(segments).adjust_cell_length(self.width, self.style("none"))

    def _segments(self, text: Text) -> list[Segment]:
        base = self.style(str(text.style or "none"))
        return list(Segment.apply_style(text.render(_console(self.palette)), base))


@cache
def _console(palette: Palette) -> Console:
    return Console(
        file=io.StringIO(),
        theme=palette.text_styles(),
        width=80,
        height=24,
        markup=False,
        emoji=False,
        highlight=False,
        tab_size=4,
    )


@cache
def _style(palette: Palette, base: str, name: str) -> Style:
    console = _console(palette)
    return console.get_style(base) + console.get_style(name)
