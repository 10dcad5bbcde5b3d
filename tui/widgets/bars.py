"""The title above the chat, and the line below it that says what the model is doing."""

import time

from rich.text import Text
from textual.strip import Strip

from mlx_mtp.tui.figures import bar, short_name
from mlx_mtp.tui.jobs import Progress
from mlx_mtp.tui.text.canvas import Canvas
from mlx_mtp.tui.text.safety import one_line
from mlx_mtp.tui.widgets.lines import Lines

_SPINNER = "◐◓◑◒"
_SPINS_A_SECOND = 4


class TitleBar(Lines):
    BASE_STYLE = "raised"
    _title = _model = ""

    def show(self, title: str, model: str) -> None:
        self._title, self._model = title, model
        self.redraw()

    def draw(self, canvas: Canvas) -> list[Strip]:
        title = Text.assemble(("mlx-mtp  ", "heading"), one_line(self._title, 200))
        return [canvas.line(title, Text(f"  {one_line(short_name(self._model), 36)}", "muted"))]


class StatusLine(Lines):
    _progress: Progress | None = None

    def show(self, progress: Progress | None) -> None:
        if progress is not None or self._progress is not None:
            self._progress = progress
            self.redraw()

    def draw(self, canvas: Canvas) -> list[Strip]:
        if self._progress is None:
            return []
        label, share, detail = self._progress
        spinner = _SPINNER[int(time.monotonic() * _SPINS_A_SECOND) % len(_SPINNER)]
        doing = Text.assemble((f"{spinner} ", "accent"), one_line(label, 200))
        if share is None:
            return [canvas.line(doing)]
        done = Text.assemble(" ", bar(share, canvas.width // 5, "accent"), (f" {detail}", "muted"))
        return [canvas.line(doing, done)]
