"""The chat's messages. Only what is in view is drawn, however long the chat."""

from bisect import bisect_right
from dataclasses import dataclass, replace

from rich.segment import Segment
from textual import events
from textual.message import Message
from textual.strip import Strip

from mlx_mtp.tui.palette import PALETTES
from mlx_mtp.tui.records import Note, Turn
from mlx_mtp.tui.text.blocks import CodeHeader, ThinkingHeader
from mlx_mtp.tui.text.canvas import Canvas
from mlx_mtp.tui.text.layout import Layout
from mlx_mtp.tui.text.splitting import code_blocks
from mlx_mtp.tui.text.views import WELCOME, NoteView, TurnView
from mlx_mtp.tui.widgets.lines import Lines

_BAR_WIDTH = 2
_ROWS_A_NOTCH = 3


class Transcript(Lines):
    """It follows the end until the user scrolls up, and again once they scroll back down."""

    @dataclass
    class CodeClicked(Message):
        code: str

    def __init__(self) -> None:
        super().__init__()
        self.top = 0
        self.is_following = True
        self._xray = False
        self._layout = Layout(Canvas(PALETTES["dark"], 80))
        self._views: list[TurnView | NoteView] = []
        self._starts: list[int] = []  # each view's first block

    def show(self, entries: list[Turn | Note], xray: bool) -> None:
        known = {view.entry: view for view in self._views}
        self._views = [known.get(entry) or _view_of(entry) for entry in entries]
        self._xray = xray
        self._rebuild()

    def show_growth(self, turn: Turn) -> None:
        """The cheap way to show a change to one of the last entries."""
        for index in reversed(range(len(self._views))):
            if self._views[index].entry is turn:
                self._lay_out_from(index)
                self.redraw()
                return

    def toggle_thinking(self) -> bool:
        """Fold or unfold the last thinking. False if there is none."""
        for view in reversed(self._views):
            if isinstance(view, TurnView) and view.entry.thinking.text:
                self._toggle(view)
                return True
        return False

    def scroll_by(self, rows: int) -> None:
        self.top = max(self.top + rows, 0)
        self.is_following = self.top >= self.hidden_rows
        self.redraw()

    @property
    def hidden_rows(self) -> int:
        """How many rows of the chat do not fit in the view."""
        return max(self._layout.height - self.size.height, 0)

    def follow(self) -> None:
        self.is_following = True
        self.redraw()

    def draw(self, canvas: Canvas) -> list[Strip]:
        page, layout = self.size.height, self._layout
        text_canvas = replace(canvas, width=max(canvas.width - _BAR_WIDTH, 8))
        if self.is_following:
            if layout.canvas != text_canvas:
                layout.use_canvas(text_canvas)
            # A page more than is seen, so that scrolling up lands on known heights.
            layout.draw_before(len(layout.blocks), 2 * page)
            self.top = self.hidden_rows
        else:
            self._hold_still(text_canvas)
        lines = layout.lines(self.top, page)
        if len(lines) < page:
            lines += [text_canvas.line()] * (page - len(lines))
        bar = self._scroll_bar(canvas)
        return [Strip([*line, cell], canvas.width) for line, cell in zip(lines, bar, strict=True)]

    def on_mouse_scroll_up(self) -> None:
        self.scroll_by(-_ROWS_A_NOTCH)

    def on_mouse_scroll_down(self) -> None:
        self.scroll_by(_ROWS_A_NOTCH)

    def on_mouse_down(self, event: events.MouseDown) -> None:
        if event.x >= self.gutter.left + self.size.width - _BAR_WIDTH:
            self.capture_mouse()
            self._drag_to(event.y)

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if self.app.mouse_captured is self:
            self._drag_to(event.y)

    def on_mouse_up(self) -> None:
        self.release_mouse()

    def on_click(self, event: events.Click) -> None:
        at = event.get_content_offset(self)
        if (
            at is None
            or at.x >= self._layout.canvas.width
            or self.top + at.y >= self._layout.height
        ):
            return
        index = self._layout.index_at(self.top + at.y)
        block = self._layout.blocks[index]
        view = self._views[bisect_right(self._starts, index) - 1] if self._views else None
        if isinstance(view, TurnView) and isinstance(block, ThinkingHeader):
            self._toggle(view)
        elif isinstance(view, TurnView) and isinstance(block, CodeHeader):
            code = code_blocks(view.entry.answer.text)[block.index]
            self.post_message(self.CodeClicked(code.source))

    def _toggle(self, view: TurnView) -> None:
        view.shows_thinking = not view.shows_thinking
        self._rebuild()

    def _drag_to(self, y: int) -> None:
        self.scroll_by(round(y / max(self.size.height - 1, 1) * self.hidden_rows) - self.top)

    def _rebuild(self) -> None:
        """Lay everything out again, keeping the block at the top of the view if it remains."""
        layout = self._layout
        index = layout.index_at(self.top)
        offset, old = self.top - layout.top_of(index), layout.blocks.copy()
        self._lay_out_from(0)
        if not self.is_following and old[:index] != layout.blocks[:index]:
            unchanged_tail = len(old) - index
            if old[index : index + 2] == layout.blocks[-unchanged_tail:][:2]:
                self.top = layout.top_of(len(layout.blocks) - unchanged_tail) + offset
        self.redraw()

    def _lay_out_from(self, first: int) -> None:
        start = self._starts[first] if first else 0
        has_turns = first or any(isinstance(view, TurnView) for view in self._views)
        blocks = [] if has_turns else WELCOME.copy()
        del self._starts[first:]
        for view in self._views[first:]:
            if isinstance(view, TurnView) and view.entry.answer.text and not view.has_answer:
                # Thinking folds when the answer begins, but not under someone reading it.
                view.has_answer = True
                view.shows_thinking = view.shows_thinking and not self.is_following
            self._starts.append(start + len(blocks))
            blocks += view.blocks(self._xray)
        self._layout.replace_from(start, blocks)

    def _hold_still(self, canvas: Canvas) -> None:
        """Draw around the view. Guessed heights change as that happens, so hold on to a block."""
        layout, page = self._layout, self.size.height
        index = layout.index_at(self.top)
        offset = self.top - layout.top_of(index)
        if layout.canvas != canvas:
            layout.use_canvas(canvas)
        layout.draw_before(index, page)
        layout.draw_after(index, offset + 2 * page)
        self.top = min(layout.top_of(index) + offset, self.hidden_rows)

    def _scroll_bar(self, canvas: Canvas) -> list[Segment]:
        page = self.size.height
        cells = [Segment(" " * _BAR_WIDTH, canvas.style("none"))] * page
        if self.hidden_rows:
            length = max(page * page // self._layout.height, 1)
            start = round((page - length) * self.top / self.hidden_rows)
            thumb = Segment(" ▐", canvas.style("faint" if self.is_following else "accent"))
            cells[start : start + length] = [thumb] * length
        return cells


def _view_of(entry: Turn | Note) -> TurnView | NoteView:
    return TurnView(entry) if isinstance(entry, Turn) else NoteView(entry)
