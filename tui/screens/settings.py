"""The settings: sampling, the system prompt and the template's options."""

import json
from typing import Any, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Grid, Vertical, VerticalScroll
from textual.widgets import Input, Label, TextArea

from mlx_mtp.errors import MTPError
from mlx_mtp.tui.screens.dialogs import Dialog, heading, hints
from mlx_mtp.tui.settings import NUMBERS, Settings, template_changes
from mlx_mtp.tui.text.safety import visible
from mlx_mtp.tui.widgets.editors import SafeInput, SafeTextArea

_WHEN_UNSET = {"temp": "0", "seed": "fresh", "penalty_window": "20", "max_tokens": "no limit"}


class SettingsScreen(Dialog[dict[str, Any]]):
    """Closes with the settings that were changed."""

    AUTO_FOCUS = "#temp"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+s", "save", priority=True)]

    def __init__(self, settings: Settings, defaults: dict[str, float]) -> None:
        super().__init__()
        self._settings, self._defaults = settings, defaults

    def compose(self) -> ComposeResult:
        settings = self._settings
        with Vertical(classes="dialog tall"):
            yield heading("Settings")
            with VerticalScroll(can_focus=False):
                yield Label("Sampling. An empty field takes the default shown.", classes="caption")
                with Grid():
                    for name, number in NUMBERS.items():
                        yield Label(number.label)
                        yield self._number_field(name)
                yield Label("System prompt", classes="caption")
                yield SafeTextArea(
                    settings.system or "",
                    placeholder="The template's own",
                    compact=True,
                    highlight_cursor_line=False,
                )
                yield Label("Template options, as JSON", classes="caption")
                yield SafeInput(
                    json.dumps(settings.template_options) if settings.template_options else "",
                    placeholder='None. An example: {"reasoning_effort": "low"}',
                    id="template",
                    compact=True,
                )
            yield Label(id="problem", markup=False)
            yield hints(Save="^s", Next="Tab", Discard="Esc")

    def on_input_submitted(self) -> None:
        self.action_save()

    def action_save(self) -> None:
        try:
            values: dict[str, Any] = {name: self._number(name) for name in NUMBERS}
            values |= template_changes(self._template_options())
        except MTPError as error:
            self.query_one("#problem", Label).update(visible(str(error)))
            return
        values["system"] = self.query_one(TextArea).text or None
        self.dismiss(
            {k: value for k, value in values.items() if value != getattr(self._settings, k)}
        )

    def _number_field(self, name: str) -> Input:
        value = getattr(self._settings, name)
        default = str(self._defaults.get(name, _WHEN_UNSET.get(name, "off")))
        return SafeInput("" if value is None else str(value), default, id=name, compact=True)

    def _number(self, name: str) -> float | None:
        text, setting = self.query_one(f"#{name}", Input).value.strip(), NUMBERS[name]
        if not text:
            return None
        value: Any
        try:
            value = int(text) if setting.whole else float(text)
        except ValueError:
            value = text
        setting.check(value)
        return value

    def _template_options(self) -> dict[str, Any]:
        try:
            options = json.loads(self.query_one("#template", Input).value.strip() or "{}")
        except json.JSONDecodeError as error:
            raise MTPError(f"The template options are not valid JSON ({error.msg}).") from None
        if not isinstance(options, dict):
            raise MTPError("The template options must be a JSON object, in braces.")
        return options
