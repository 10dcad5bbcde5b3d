"""Rendering messages with a model's chat template, and text as token ids."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import jinja2
import jinja2.meta

from mlx_mtp.errors import MTPError, first_line, notify

# Arguments of `apply_chat_template` itself, which would change what it returns.
_RESERVED = {"tokenize", "add_generation_prompt", "conversation", "messages", "chat_template"}
_SWITCHES = ("enable_thinking", "preserve_thinking")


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
    for key in _SWITCHES:
        if not isinstance(options.get(key, False), bool):
            raise MTPError(f"{key} must be true or false, with no quotes.")
    for key in options:
        if not reads(tokenizer, key):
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


def reads(tokenizer: Any, option: str) -> bool:
    """Whether the template has a use for an option. One that is not Jinja is trusted to."""
    source = tokenizer.chat_template
    return not isinstance(source, str) or option in _variables(source)


def opens_thinking(tokenizer: Any, rendered: str) -> bool:
    """Whether the answer to this prompt starts inside a thinking block."""
    return bool(tokenizer.has_thinking and rendered.rstrip().endswith(tokenizer.think_start))


@lru_cache(maxsize=8)
def _variables(source: str) -> set[str]:
    # The `generation` tag is an extension of transformers' that renders only its contents.
    plain = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", source)
    try:
        tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
        return jinja2.meta.find_undeclared_variables(tree)
    except jinja2.TemplateError:
        return set(re.findall(r"\w+", source))


def _encode(tokenizer: Any, text: str, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise MTPError(
            "The prompt holds bytes that are not valid text. Send it as UTF-8."
        ) from None
    return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
