"""From an answer's tokens to its events. Logprobs need MLX, so this runs on the model's thread."""

from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlx_mtp.chat.thinking import ThinkingSplitter
from mlx_mtp.chat.tools import ToolCall, ToolSplitter, split_at
from mlx_mtp.engine.stream import Response
from mlx_mtp.server.grammar import Vocabulary
from mlx_mtp.server.preparing import Prepared
from mlx_mtp.server.request import Event, Finish, Logprob, Reasoning, Refusal, Text

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Reply:
    """Stop sequences apply to the prose alone, so that they cut neither thinking nor a call."""

    def __init__(self, prepared: Prepared, vocabulary: Vocabulary) -> None:
        self._prepared, self._request, self._vocabulary = prepared, prepared.request, vocabulary
        tokenizer = vocabulary.tokenizer
        thinks = tokenizer.has_thinking and self._request.messages
        tags = (tokenizer.think_start, tokenizer.think_end) if thinks else None
        self._thinking = ThinkingSplitter(tags, prepared.opens_thinking)
        self._tools = ToolSplitter(tokenizer, prepared.tools) if prepared.tools else None
        self.tokens: list[int] = []
        self.finish: Finish | None = None
        self._events: list[Event] = []
        self._logprobs: list[Logprob] = []
        self._reasoning = self._maybe_stop = ""
        self._reasoning_tokens = self._calls = 0
        self._has_content = False
        self._stop: str | None = None

    def push(self, response: Response) -> None:
        self.tokens.append(response.token)
        if self._prepared.constraint and (cause := self._prepared.constraint.failure):
            raise Refusal(f"The schema is too complex to enforce ({cause}). Simplify it.")
        reason = response.finish_reason
        text = self._with_first_space(response.text)
        reasoning, content = self._thinking.push(text, is_last=reason is not None)
        if reasoning:
            self._reasoning += reasoning
            self._add(Reasoning(reasoning))
        self._has_content = self._has_content or bool(content)
        if self._reasoning and not self._has_content:
            self._reasoning_tokens = len(self.tokens)
            self._logprobs.clear()
        elif self._request.top_logprobs is not None:
            self._logprobs += self._logprob_of(response, self._request.top_logprobs)

        parts = self._tools.push(content, reason) if self._tools else [content]
        if reason == "stop" and self._tools and not self._has_content:
            parts += self._calls_left_in_reasoning()
        for part in parts:
            if not self._is_cut_short:
                self._add_call(part) if isinstance(part, ToolCall) else self._add_prose(part)
        if reason or self._is_cut_short:
            self._end(response)

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    @property
    def _is_cut_short(self) -> bool:
        return self._stop is not None or (self._calls > 0 and not self._request.parallel_calls)

    def _with_first_space(self, text: str) -> str:
        """mlx-lm drops an answer's first space, which text that continues other text needs."""
        is_continuation = self._request.answer_start or not self._request.messages
        if self._has_content or not text or not is_continuation:
            return text
        decode, anchor = self._vocabulary.tokenizer.decode, self._prepared.prompt[-1:]
        written = decode(anchor + self.tokens).removeprefix(decode(anchor))
        return f" {text}" if written.startswith(f" {text}") else text

    def _add_prose(self, text: str, is_last: bool = False) -> None:
        text, stops = self._maybe_stop + text, self._request.stops
        text, self._stop, rest = split_at(text, stops, is_last)
        self._maybe_stop = "" if self._stop else rest
        if text:
            self._add(Text(text, self._logprobs))
            self._logprobs = []

    def _add_call(self, call: ToolCall) -> None:
        self._add_prose("", is_last=True)
        self._calls += 1
        self._logprobs.clear()
        self._add(call)

    def _add(self, event: Event) -> None:
        last = self._events[-1] if self._events else None
        if isinstance(event, Reasoning) and isinstance(last, Reasoning):
            last.text += event.text
        elif isinstance(event, Text) and isinstance(last, Text):
            last.text += event.text
            last.logprobs += event.logprobs
        else:
            self._events.append(event)

    def _calls_left_in_reasoning(self) -> list[ToolCall]:
        """Qwen at times ends on a call without closing its thinking, which would stall an agent."""
        splitter = ToolSplitter(self._vocabulary.tokenizer, self._prepared.tools)
        calls: list[ToolCall] = []
        for part in splitter.push(self._reasoning, "stop"):
            calls = [*calls, part] if isinstance(part, ToolCall) else []
        return calls

    def _end(self, response: Response) -> None:
        if self._maybe_stop:
            self._add_prose("", is_last=True)
        # The rest of the round was never delivered.
        stats = replace(response.stats, generated_tokens=len(self.tokens))
        self.finish = Finish("stop", stats, self._reasoning_tokens, self._stop)
        if response.finish_reason == "length" and not self._is_cut_short:
            self.finish.reason = "length"
        elif self._calls or self._stop:
            self.finish.reason = "tool_calls" if self._calls else "stop_sequence"
        self._add(self.finish)

    def _logprob_of(self, response: Response, rivals: int) -> list[Logprob]:
        if response.token in self._vocabulary.end_ids:
            return []
        values = np.maximum(np.array(response.logprobs.astype(mx.float32)), _LEAST_LOGPROB)

        def entry(token: int) -> Logprob:
            return Logprob(self._vocabulary.table.decode_bytes([token]), float(values[token]))

        best = np.argpartition(-values, rivals)[:rivals].tolist() if rivals else []
        best.sort(key=lambda token: (-values[token], token))
        return [entry(response.token)._replace(rivals=tuple(map(entry, best)))]
