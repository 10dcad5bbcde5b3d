"""Every key, and what the figures mean."""

from collections.abc import Iterable

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical, VerticalScroll
from textual.content import Content
from textual.widgets import Label

from mlx_mtp.tui.screens.dialogs import Dialog, heading, hints

_TYPING = (
    ("Enter", "Send"),
    ("Ctrl+J", "New line (also Shift+Enter, where the terminal sends it)"),
    ("Up, Down", "Earlier messages"),
    ("PgUp, PgDn", "Scroll; Ctrl+Home and Ctrl+End go to either end"),
    ("Ctrl+P", "Command palette"),
    ("Ctrl+Q", "Quit"),
)
_FIGURES = (
    ("Acceptance", "The share of drafted tokens that the model kept"),
    ("Depth", "Tokens drafted in a round; it never changes the text"),
    ("Position", "How often a round's first, second… draft was kept"),
    ("Speed-up", "Over depth off: estimated, until a race measures it"),
)


class HelpScreen(Dialog[None]):
    def __init__(self, bindings: Iterable[Binding]) -> None:
        super().__init__()
        self._keys = [(key_name(binding), binding.tooltip) for binding in bindings]

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog tall"):
            yield heading("Help")
            with VerticalScroll():
                for rows in (self._keys, _TYPING, _FIGURES):
                    lines = [Content.assemble((f"{k:12}", "$primary"), job) for k, job in rows]
                    yield Label(Content("\n").join(lines), classes="table")
            yield hints(Scroll="↑↓", Close="Esc")


def key_name(binding: Binding) -> str:
    return binding.key.title().replace("Escape", "Esc")
