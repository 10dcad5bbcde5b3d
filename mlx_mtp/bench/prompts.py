"""The prompts to run: the built-in suite, or a user's file."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from mlx_mtp.errors import MTPError
from mlx_mtp.files import read_text
from mlx_mtp.records import holds_records, parse_message, parse_records, with_plain_keys

LONG = "long"
# Reading a long prompt would swamp the overall figures, and copying a file would flatter them.
APART = (LONG, "edit")
_UNNAMED_KIND = "custom"
_MOST_MEGABYTES = 16
_SEPARATOR = re.compile(r"-{3,}")


@dataclass(frozen=True)
class Prompt:
    """`document` is a part of the last message that may be cut short to save time."""

    name: str
    kind: str
    messages: Sequence[dict[str, Any]]
    document: str = ""


@cache
def suite() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("suite.toml").read_text("utf-8"))


def built_in_prompts() -> list[Prompt]:
    prompts = [
        Prompt(f"{kind} {number}", kind, _from_user(text))
        for kind, texts in suite()["short"].items()
        for number, text in enumerate(texts, 1)
    ]
    introduction, document, question = (
        suite()["long"][part].strip() for part in ("introduction", "document", "question")
    )
    message = f"{introduction}\n\n{document}\n\n{question}"
    return [*prompts, Prompt(LONG, LONG, _from_user(message), document)]


def read_prompts(path: Path) -> list[Prompt]:
    """Each prompt is named by its file and line."""
    text = read_text(path, _MOST_MEGABYTES)
    if holds_records(path, text):
        prompts = [_from_record(record, place) for place, record in parse_records(path, text)]
    else:
        prompts = [
            Prompt(f"{path}, line {line}", _UNNAMED_KIND, _from_user(passage))
            for line, passage in _passages(text)
        ]
    if not prompts:
        raise MTPError(f"{path} is empty. Write one prompt a line, or leave --prompts out.")
    return prompts


def of_kinds(prompts: Sequence[Prompt], kinds: Sequence[str]) -> list[Prompt]:
    known = list(dict.fromkeys(prompt.kind for prompt in prompts))
    for kind in kinds:
        if kind not in known:
            raise MTPError(f"No prompt is of kind {kind!r}. Give --kinds from: {', '.join(known)}.")
    return [prompt for prompt in prompts if prompt.kind in kinds]


def _passages(text: str) -> Iterator[tuple[int, str]]:
    """Each line, or what lies between lines of dashes if there are any, and where it starts."""
    lines = text.replace("\ufeff", "").split("\n")
    breaks = [at for at, line in enumerate(lines) if _SEPARATOR.fullmatch(line.strip())]
    spans = [(at, at + 1) for at in range(len(lines))]
    if breaks:
        spans = list(zip([0, *(at + 1 for at in breaks)], [*breaks, len(lines)], strict=True))
    for start, end in spans:
        if filled := [at for at in range(start, end) if lines[at].strip()]:
            yield filled[0] + 1, "\n".join(lines[start:end]).strip()


def _from_record(record: Any, place: str) -> Prompt:
    fields = {"prompt": record} if isinstance(record, str) else with_plain_keys(record)
    kind = fields.get("kind")
    if kind is not None and not isinstance(kind, str):
        raise MTPError(f'{place} has a "kind" that is not text. Use a word, such as "code".')
    return Prompt(place, (kind or "").strip().lower() or _UNNAMED_KIND, _messages(fields, place))


def _messages(fields: dict[str, Any], place: str) -> list[dict[str, Any]]:
    text = fields.get("prompt") or fields.get("text")
    if isinstance(fields.get("messages"), list) and fields["messages"]:
        messages = [parse_message(message, place) for message in fields["messages"]]
    elif isinstance(text, str):
        messages = _from_user(text)
    else:
        raise MTPError(f'{place} has no prompt. Use {{"prompt": "..."}} or {{"messages": [...]}}.')
    # A training file holds the answer too, which is the model's to write here.
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages or not messages[-1]["content"].strip():
        raise MTPError(f"{place} has an empty prompt. Give it some text, or remove it.")
    return messages


def _from_user(text: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": text}]
