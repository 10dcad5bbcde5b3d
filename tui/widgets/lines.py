"""A widget of ready-made lines. Showing new ones repaints those that differ, with no layout."""

from itertools import zip_longest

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
        self._shown: list[Strip] = []

    @property
    def canvas(self) -> Canvas:
        return Canvas(PALETTES[self.app.theme], self.size.width, self.BASE_STYLE)

    @property
    def text(self) -> str:
        """What is on the screen."""
        return "\n".join(line.text.rstrip() for line in self._shown)

    def draw(self, canvas: Canvas) -> list[Strip]:
        raise NotImplementedError

    def redraw(self) -> None:
        if not (self.display and self.size.area):
            return
        lines = self.draw(self.canvas)
        changed = [y for y, (a, b) in enumerate(zip_longest(self._shown, lines)) if a != b]
        self._shown = lines
        if changed:
            self.refresh(*(Region(0, y, self.size.width, 1) for y in changed))

    def render_line(self, y: int) -> Strip:
        if y < len(self._shown):
            return self._shown[y]
        return Strip.blank(self.size.width, self.canvas.style("none"))

    def on_mount(self) -> None:
        self.auto_links = False  # there are none, and looking for them costs time in each frame
        self.app.theme_changed_signal.subscribe(self, lambda _: self.redraw())

    def on_resize(self) -> None:
        self.redraw()
