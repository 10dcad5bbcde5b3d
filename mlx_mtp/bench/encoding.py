"""Prompts as a model's tokens."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mlx_mtp.bench.prompts import Prompt
from mlx_mtp.chat import templates
from mlx_mtp.errors import MTPError, notify


class PromptEncoder:
    def __init__(
        self, tokenizer: Any, context_length: int, template_options: Mapping[str, Any]
    ) -> None:
        self.tokenizer = tokenizer
        self.context_length = context_length
        self.template_options = dict(template_options)
        if not tokenizer.has_chat_template:
            if template_options:
                raise MTPError("This model has no chat template. Leave out --chat-template-config.")
            notify("This model has no chat template, so it continues the prompts as plain text.")
        elif "enable_thinking" in str(tokenizer.chat_template):
            # A short answer would be all thinking, whatever kind of text the prompt asks for.
            self.template_options.setdefault("enable_thinking", False)

    @property
    def thinking(self) -> bool:
        return bool(self.template_options.get("enable_thinking"))

    def encode(self, prompt: Prompt) -> tuple[int, ...]:
        """Refuses a prompt that leaves no room for an answer, unless it can be cut."""
        try:
            tokens = self.tokens(prompt)
        except MTPError as error:
            raise MTPError(f"{prompt.name}: {error}") from None
        if not prompt.document and len(tokens) >= self.context_length:
            raise MTPError(
                f"The prompt {prompt.name} has {len(tokens):,} tokens, and the model's context "
                f"holds {self.context_length:,}. Shorten it, or choose others with --prompts."
            )
        return tokens

    def encode_cut(self, prompt: Prompt, most_tokens: int) -> tuple[int, ...] | None:
        """With as many words of its document as fit, or None if none does."""
        words = prompt.document.split(" ")
        *earlier, last = prompt.messages
        best, fitting, too_many = None, 0, len(words) + 1
        while too_many - fitting > 1:
            count = (fitting + too_many) // 2
            content = last["content"].replace(prompt.document, " ".join(words[:count]))
            tokens = self.tokens(replace(prompt, messages=[*earlier, last | {"content": content}]))
            if len(tokens) <= most_tokens:
                best, fitting = tokens, count
            else:
                too_many = count
        return best

    def tokens(self, prompt: Prompt) -> tuple[int, ...]:
        if not self.tokenizer.has_chat_template:
            text = "\n\n".join(message["content"] for message in prompt.messages)
            return tuple(templates.encode(self.tokenizer, text))
        text = templates.render(self.tokenizer, prompt.messages, self.template_options)
        return tuple(templates.encode_rendered(self.tokenizer, text))
