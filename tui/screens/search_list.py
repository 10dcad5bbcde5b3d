"""A dialog with a list that is narrowed by typing."""

from typing import ClassVar

from rich.cells import set_cell_size
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widgets import Input, OptionList

from mlx_mtp.tui.screens.dialogs import Answer, Dialog
from mlx_mtp.tui.text.safety import one_line


class SearchList(Dialog[Answer]):
    """The cursor stays in the field, while the arrows move in the list."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "move(-1)", priority=True),
        Binding("down", "move(1)", priority=True),
        Binding("pageup", "move(-10)", priority=True),
        Binding("pagedown", "move(10)", priority=True),
    ]

    def refill(self) -> None:
        raise NotImplementedError

    def choose(self, index: int) -> None:
        raise NotImplementedError

    @property
    def words(self) -> str:
        return self.query_one(Input).value.strip()

    @property
    def highlighted(self) -> int | None:
        return self.query_one(OptionList).highlighted

    def show_rows(self, rows: list[tuple[str, str]], when_empty: str) -> None:
        """Each row is a name, and details to put at the right."""
        options = self.query_one(OptionList)
        options.can_focus = False
        at = options.highlighted or 0
        options.set_options(_row(*row, options.size.width - 3) for row in rows)
        if rows:
            options.highlighted = min(at, len(rows) - 1)
        else:
            options.add_option(Content.styled(when_empty, "$text-muted"))
            options.disable_option_at_index(0)

    def action_move(self, rows: int) -> None:
        options = self.query_one(OptionList)
        if options.highlighted is not None:
            options.highlighted = max(options.highlighted + rows, 0)

    def on_resize(self) -> None:
        self.call_after_refresh(self.refill)

    def on_input_changed(self) -> None:
        self.query_one(OptionList).highlighted = None
        self.refill()

    def on_input_submitted(self) -> None:
        if self.highlighted is not None:
            self.choose(self.highlighted)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.choose(event.option_index)


def _row(name: str, details: str, width: int) -> Content:
    room = max(width - len(details) - 2, 10)
    return Content.assemble(
        set_cell_size(one_line(name, room), room), (f"  {details}", "$text-muted")
    )
