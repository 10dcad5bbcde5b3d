"""Small questions: choose one, or type a line."""

from collections.abc import Sequence
from typing import ClassVar, TypeVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Input, Label, OptionList

from mlx_mtp.tui.text.safety import visible
from mlx_mtp.tui.widgets.editors import SafeInput

Answer = TypeVar("Answer")


class Dialog(ModalScreen[Answer | None]):
    """Esc closes it with None."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "Close", priority=True)]


def heading(text: str) -> Label:
    return Label(Content(visible(text)), classes="heading")


def hints(**keys: str) -> Label:
    """`Open="Enter"` gives "Enter Open"."""
    parts = [Content.assemble((key, "$primary"), f" {job}") for job, key in keys.items()]
    return Label(Content("   ").join(parts), classes="hints")


class ChoiceDialog(Dialog[int]):
    def __init__(self, question: str, choices: Sequence[str]) -> None:
        super().__init__()
        self._question, self._choices = question, choices

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog small"):
            yield heading(self._question)
            yield OptionList(*(Content(visible(choice)) for choice in self._choices))
            yield hints(Choose="Enter", Close="Esc")

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(event.option_index)


class LineDialog(Dialog[str]):
    def __init__(self, question: str, value: str) -> None:
        super().__init__()
        self._question, self._value = question, value

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog small"):
            yield heading(self._question)
            yield SafeInput(visible(self._value), compact=True)
            yield hints(Save="Enter", Close="Esc")

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value.strip() or None)
