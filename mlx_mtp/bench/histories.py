"""Chats that grow to given lengths, as a coding agent's does by reading files."""

import inspect
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from importlib import import_module
from itertools import count, islice

from mlx_mtp.bench.encoding import PromptEncoder
from mlx_mtp.bench.prompts import Prompt, built_in_prompts, of_kinds, suite
from mlx_mtp.bench.runs import Job
from mlx_mtp.errors import MTPError

_QUESTIONS_A_KIND = 2


class History:
    """The files are Python's own library: long, never repeating, and on every machine."""

    def __init__(self, encoder: PromptEncoder, max_tokens: int, temp: float) -> None:
        self.encoder = encoder
        self.max_tokens = max_tokens
        self.temp = temp
        self.script = suite()["agent"]
        self.messages: list[dict[str, str]] = []
        self._files_read = 0

    def next_turn(self, length: int) -> list[Job]:
        """A file and a question about it. `answer` must follow."""
        turn, questions = self._files_read, self.script["questions"]
        opening = "" if turn else f"{self.script['opening']}\n\n"
        self._read_file(opening, questions[turn % len(questions)], length, ending=[])
        return [self._job(f"turn {turn + 1}", [])]

    def answer(self, text: str) -> None:
        self.messages.append({"role": "assistant", "content": text})

    def next_length(self, length: int) -> list[Job]:
        """The same few questions each time, so that only the context differs."""
        kinds = (of_kinds(built_in_prompts(), [kind]) for kind in ("code", "prose"))
        asked = [prompt for kind in kinds for prompt in kind[:_QUESTIONS_A_KIND]]
        reply = {"role": "assistant", "content": self.script["reply"]}
        longest = max(asked, key=lambda prompt: len(self.encoder.encode(prompt)))
        self._read_file("", self.script["request"], length, [reply, *longest.messages])
        self.messages.append(reply)
        return [self._job(f"{each.name} at {length:,} tokens", each.messages) for each in asked]

    def _read_file(
        self, before: str, after: str, length: int, ending: list[dict[str, str]]
    ) -> None:
        """Add as many lines as keep the chat, with `ending`, within `length` tokens."""
        lines = list(islice(self._lines(), length // 2))

        def message(line_count: int) -> dict[str, str]:
            code = "\n".join(lines[:line_count])
            return {"role": "user", "content": f"{before}```python\n{code}\n```\n\n{after}"}

        def size(line_count: int) -> int:
            return len(self._tokens([message(line_count), *ending]))

        self.messages.append(message(bisect_right(range(1, len(lines)), length, key=size)))
        self._files_read += 1

    def _lines(self) -> Iterator[str]:
        names = self.script["files"]
        for name in (names[at % len(names)] for at in count(self._files_read)):
            try:
                source = inspect.getsource(import_module(name))
            except OSError:
                raise MTPError(
                    f"This Python has no source for {name}, which the scenario reads. Use another."
                ) from None
            yield f"# {name}.py"
            yield from source[source.find("\ndef ") + 1 :].splitlines()

    def _job(self, name: str, ending: Sequence[dict[str, str]]) -> Job:
        return Job(name, "", self._tokens(ending), self.max_tokens, self.temp)

    def _tokens(self, ending: Sequence[dict[str, str]]) -> tuple[int, ...]:
        return self.encoder.tokens(Prompt("", "", [*self.messages, *ending]))
