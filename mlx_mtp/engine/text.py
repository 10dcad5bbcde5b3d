"""From tokens to text, and the decision that an answer is over."""

import threading
from collections.abc import Sequence
from typing import Any


class TextStream:
    """Text that may be the start of a stop string is held back until it turns out not to be."""

    def __init__(
        self,
        tokenizer: Any,
        max_tokens: int,
        stops: Sequence[str] = (),
        cancel: threading.Event | None = None,
    ) -> None:
        self.remaining = max_tokens
        self.finish_reason: str | None = None
        self._detokenizer = tokenizer.detokenizer
        self._eos_ids = frozenset(tokenizer.eos_token_ids)
        self._stops = stops
        self._cancel = cancel
        self._held = ""

    @property
    def cancelled(self) -> bool:
        return self._cancel is not None and self._cancel.is_set()

    def push(self, token: int) -> str:
        """Take the next token and return the text that is now certain."""
        self.remaining -= 1
        if token in self._eos_ids:
            self.finish_reason = "stop"
        else:
            self._detokenizer.add_token(token)
            if self.remaining == 0:
                self.finish_reason = "length"
            elif self.cancelled:
                self.finish_reason = "cancelled"
        if self.finish_reason:
            self._detokenizer.finalize()

        text = self._held + self._detokenizer.last_segment
        matches = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            self.finish_reason = "stop"
            return text[: min(matches)]
        certain = len(text) if self.finish_reason else self._first_possible_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def _first_possible_stop(self, text: str) -> int:
        for at in range(len(text) if self._stops else 0):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                return at
        return len(text)
