"""Rendering messages with a model's chat template, and text as token ids."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from mlx_mtp.errors import MTPError, first_line, notify

# Arguments of `apply_chat_template` itself, which would change what it returns.
_RESERVED = {"tokenize", "add_generation_prompt", "conversation", "messages", "chat_template"}


def encode(tokenizer: Any, text: str) -> list[int]:
    """As mlx-lm does it: special tokens are added unless the text starts with the first."""
    has_bos = tokenizer.bos_token is not None and text.startswith(tokenizer.bos_token)
    return _encode(tokenizer, text, add_special_tokens=not has_bos)


def encode_rendered(tokenizer: Any, text: str) -> list[int]:
    """For text from a template, which has written any special tokens itself."""
    return _encode(tokenizer, text, add_special_tokens=False)


def render(
    tokenizer: Any,
    messages: Sequence[Mapping[str, Any]],
    options: Mapping[str, Any] | None = None,
    open_answer: bool = True,
) -> str:
    options = options or {}
    if reserved := _RESERVED & set(options):
        raise MTPError(f"{min(reserved)} is not a template option. Leave it out.")
    # Templates test for false itself, so "false" or 0 would leave thinking on.
    if not isinstance(options.get("enable_thinking", False), bool):
        raise MTPError("enable_thinking must be true or false, with no quotes.")
    source = tokenizer.chat_template
    for key in options:
        if isinstance(source, str) and not re.search(rf"\b{re.escape(key)}\b", source):
            notify(f"This model's chat template never reads {key!r}, so it has no effect.")
    try:
        return tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=open_answer, **options
        )
    except Exception as error:  # a template can raise anything
        raise MTPError(
            f"The chat template refused the messages ({first_line(error)}). "
            "Change the messages or the template's options."
        ) from None


def opens_thinking(tokenizer: Any, rendered: str) -> bool:
    """Whether the answer to this prompt starts inside a thinking block."""
    return bool(tokenizer.has_thinking and rendered.rstrip().endswith(tokenizer.think_start))


def _encode(tokenizer: Any, text: str, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise MTPError(
            "The prompt holds bytes that are not valid text. Send it as UTF-8."
        ) from None
    return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
