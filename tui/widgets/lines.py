"""A widget of ready-made lines. Showing new ones repaints those that differ, with no layout."""

from itertools import zip_longest

from rich.segment import Segment
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from mlx_mtp.tui.palette import PALETTES
from mlx_mtp.tui.text.canvas import Canvas


class Lines(Widget):
    ALLOW_SELECT = False
    BASE_STYLE = "page"

    def __init__(self) -> None:
        super().__init__()
        self._lines: list[Strip] = []
        self._rows: list[Strip] = []  # the lines, with the padding around them

    @property
    def canvas(self) -> Canvas:
        return Canvas(PALETTES[self.app.theme], self.size.width, self.BASE_STYLE)

    @property
    def text(self) -> str:
        """What is on the screen."""
        return "\n".join(line.text.rstrip() for line in self._lines)

    def draw(self, canvas: Canvas) -> list[Strip]:
        raise NotImplementedError

    def redraw(self) -> None:
        if not (self.display and self.size.area):
            return
        canvas, outer, padding = self.canvas, self.outer_size, self.styles.padding
        blank = canvas.style("none")
        left, right = Segment(" " * padding.left, blank), Segment(" " * padding.right, blank)
        rows = [Strip.blank(outer.width, blank)] * outer.height
        self._lines = self.draw(canvas)[: self.size.height]
        for y, line in enumerate(self._lines, padding.top):
            rows[y] = Strip([left, *line, right], outer.width)
        changed = [y for y, (old, new) in enumerate(zip_longest(self._rows, rows)) if old != new]
        self._rows = rows
        if changed:
            # Regions are counted from inside the padding.
            first, count = changed[0] - padding.top, changed[-1] - changed[0] + 1
            self.refresh(Region(-padding.left, first, outer.width, count))

    def render_lines(self, crop: Region) -> list[Strip]:
        """Textual's own would style every line again, which is a third of a frame's time."""
        rows = self._rows[crop.y : crop.bottom]
        if not rows or len(rows) < crop.height or rows[0].cell_length != self.outer_size.width:
            return [Strip.blank(crop.width, self.canvas.style("none"))] * crop.height
        if self.app.no_color:
            for line_filter in self.get_line_filters():
                rows = [row.apply_filter(line_filter, self.background_colors[1]) for row in rows]
        return [row.crop(crop.x, crop.right) for row in rows]

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self.redraw())

    def on_show(self) -> None:
        self.redraw()

    def on_resize(self) -> None:
        self.redraw()
