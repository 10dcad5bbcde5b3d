"""Copying, by both routes: the terminal's works over SSH, and macOS's Terminal lacks it."""

from contextlib import suppress

import pyperclip
from textual.app import App


def copy(app: App[None], text: str) -> None:
    app.copy_to_clipboard(text)
    if not app.is_headless:
        app.run_worker(lambda: _copy_to_system(text), thread=True)


def _copy_to_system(text: str) -> None:
    with suppress(pyperclip.PyperclipException, OSError):
        pyperclip.copy(text)
