"""The chat's settings, and what each may be."""

import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mlx_mtp.engine.depth import parse_depth
from mlx_mtp.errors import MTPError
from mlx_mtp.tui.palette import PALETTES


class NumberSetting(NamedTuple):
    label: str
    least: int
    most: int
    whole: bool = False

    def check(self, value: object) -> None:
        kinds = (int,) if self.whole else (int, float)
        if type(value) not in kinds or not self.least <= value <= self.most:  # type: ignore[operator]
            kind = "a whole number" if self.whole else "a number"
            upper = "up" if self.most > 10**6 else f"to {self.most}"
            raise MTPError(f"{self.label} must be {kind} from {self.least} {upper}, not {value!r}.")


# The engine checks these too, but cannot be imported before the screen is up.
NUMBERS = {
    "temp": NumberSetting("Temperature", 0, 100),
    "top_p": NumberSetting("Top-p", 0, 1),
    "top_k": NumberSetting("Top-k", 0, 2**31 - 1, whole=True),
    "min_p": NumberSetting("Min-p", 0, 1),
    "seed": NumberSetting("Seed", 0, 2**64 - 1, whole=True),
    "repetition_penalty": NumberSetting("Repetition penalty", 0, 100),
    "presence_penalty": NumberSetting("Presence penalty", -100, 100),
    "frequency_penalty": NumberSetting("Frequency penalty", -100, 100),
    "penalty_window": NumberSetting("Penalty window", 1, 2**31 - 1, whole=True),
    "max_tokens": NumberSetting("Max tokens", 1, sys.maxsize, whole=True),
}
_TYPES: dict[str, Any] = {
    "model": str | None,
    "system": str | None,
    "template_options": dict,
    "thinking": bool,
    "xray": bool,
    "theme": str,
}


@dataclass(frozen=True)
class Settings:
    """A number that is None is left to the model."""

    model: str | None = None
    system: str | None = None
    template_options: dict[str, Any] = field(default_factory=dict)
    thinking: bool = True
    depth: int | str = "auto"
    xray: bool = False
    theme: str = "dark"
    temp: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    penalty_window: int | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        parse_depth(self.depth)
        for name, kind in _TYPES.items():
            if not isinstance(getattr(self, name), kind):
                raise MTPError(f"{name} cannot be {getattr(self, name)!r}.")
        if self.theme not in PALETTES:
            raise MTPError(f"theme must be dark or light, not {self.theme!r}.")
        for name, value in self.numbers().items():
            NUMBERS[name].check(value)

    def numbers(self) -> dict[str, Any]:
        """Those that are set."""
        return {name: value for name in NUMBERS if (value := getattr(self, name)) is not None}


def template_changes(options: dict[str, Any]) -> dict[str, Any]:
    """The settings for a user's template options. Thinking has a switch of its own."""
    others = {name: value for name, value in options.items() if name != "enable_thinking"}
    if "enable_thinking" not in options:
        return {"template_options": others}
    if not isinstance(options["enable_thinking"], bool):
        raise MTPError("enable_thinking must be true or false.")
    return {"template_options": others, "thinking": options["enable_thinking"]}


def idle_settings(numbers: dict[str, Any], defaults: dict[str, float]) -> list[str]:
    """A notice for each setting that another one makes useless."""
    used = defaults | numbers
    notices = [
        f"{NUMBERS[name].label} has no effect at temperature 0. Set a temperature (Ctrl+S)."
        for name in ("top_p", "top_k", "min_p")
        if numbers.get(name) and not used.get("temp")
    ]
    has_penalty = any(value for name, value in used.items() if name.endswith("_penalty"))
    if "penalty_window" in numbers and not has_penalty:
        notices.append("The penalty window has no effect without a penalty. Set one (Ctrl+S).")
    return notices
