"""The public functions. They keep mlx-lm's names and arguments, and check what they are given."""

import os
import sys
import threading
from collections import abc
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import mlx.core as mx
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_mtp.chat.templates import encode
from mlx_mtp.checkpoints.loader import Model, load_model
from mlx_mtp.drafters.interface import Drafter
from mlx_mtp.engine.depth import Depth, parse_depth, parse_max_depth
from mlx_mtp.engine.policy import DepthPolicy
from mlx_mtp.engine.sampling import (
    Chooser,
    ForeignSampler,
    LogitBias,
    LogitsProcessor,
    Sampler,
    check_number,
    make_logits_processors,
    make_sampler,
)
from mlx_mtp.engine.sequence import Sequence
from mlx_mtp.engine.stats import Stats, summary
from mlx_mtp.engine.stream import Response, stream_answer
from mlx_mtp.engine.text import TextStream
from mlx_mtp.errors import MTPError, notify, refuse_unknown

__all__ = [
    "MTPError",
    "Response",
    "Stats",
    "generate",
    "load",
    "make_logits_processors",
    "make_sampler",
    "stream_generate",
]

Prompt = str | abc.Sequence[int] | mx.array
PathLike = str | os.PathLike[str]


def load(
    path_or_hf_repo: PathLike | None = None,
    tokenizer_config: dict[str, Any] | None = None,
    *,
    adapter_path: PathLike | None = None,
    revision: str | None = None,
    head: PathLike | bool | None = None,
    head_norms: str = "auto",
    kernels: str = "auto",
    **unsupported: object,
) -> tuple[Model, Any]:
    """Load a model and its tokenizer from a hub id or a folder, or this machine's default.

    The MTP head is found by itself. `head` names one by path or hub id, and False loads none.
    """
    refuse_unknown("load", unsupported)
    return load_model(
        None if path_or_hf_repo is None else os.fspath(path_or_hf_repo),
        head=head is not False if head is None or isinstance(head, bool) else os.fspath(head),
        head_norms=head_norms,
        kernels=kernels,
        adapter_path=None if adapter_path is None else os.fspath(adapter_path),
        revision=revision,
        tokenizer_config=tokenizer_config,
    )


def stream_generate(
    model: Model,
    tokenizer: Any,
    prompt: Prompt,
    max_tokens: int = 256,
    *,
    sampler: Sampler | ForeignSampler | None = None,
    logits_processors: abc.Sequence[LogitsProcessor] | None = None,
    depth: Depth = "auto",
    max_depth: int | None = None,
    stop: str | abc.Sequence[str] | None = None,
    cancel: threading.Event | None = None,
    prefill_step_size: int | None = None,
    prompt_progress_callback: Callable[[int, int], None] | None = None,
    **unsupported: object,
) -> Generator[Response, None, None]:
    """Yield one response for each token. `max_tokens=-1` runs until the model stops.

    `depth` is "auto", "off", 0 to 15, or a function that gives one of those before each round. It
    never changes the tokens. `max_depth` caps "auto". Logits processors also see drafts that are
    then rejected, so one that keeps state needs depth 0.
    """
    refuse_unknown("stream_generate", unsupported)
    if not isinstance(model, Model):
        raise MTPError("The model must come from mlx_mtp.load, not from mlx_lm.load.")
    if not isinstance(tokenizer, TokenizerWrapper):
        tokenizer = TokenizerWrapper(tokenizer)
    if max_tokens != -1:
        check_number("max_tokens (or -1 for no limit)", max_tokens, 1, sys.maxsize, whole=True)
    if prefill_step_size is not None:
        check_number("prefill_step_size", prefill_step_size, 1, sys.maxsize, whole=True)
    if not (sampler is None or isinstance(sampler, Sampler) or callable(sampler)):
        raise MTPError("sampler must come from make_sampler, or be a function of logprobs.")
    if cancel is not None and not hasattr(cancel, "is_set"):
        raise MTPError("cancel must be a threading.Event.")

    trunk = model.trunk
    tokens = _prompt_tokens(prompt, tokenizer, trunk.vocab_size)
    room = _room_after(len(tokens), trunk.context_length)
    limit = room if max_tokens == -1 else min(max_tokens, room)
    text = TextStream(tokenizer, limit, _stop_strings(stop), cancel)
    chooser = Chooser(trunk.kernels, sampler, _processors(logits_processors, trunk.vocab_size))
    policy = DepthPolicy(depth, model.experience, parse_max_depth(max_depth, depth))
    drafter = _drafter_for(model, depth)
    sequence = Sequence(tokens, trunk.make_cache(), drafter, policy, chooser, text)

    responses = stream_answer(trunk, drafter, sequence, prefill_step_size, prompt_progress_callback)
    return _finishing(responses, model, is_bound_by_context=limit != max_tokens)


def generate(
    model: Model, tokenizer: Any, prompt: Prompt, verbose: bool = False, **options: Any
) -> str:
    """The whole answer. Takes `stream_generate`'s options; `verbose` prints it, and its stats."""
    pieces, response = [], None
    for response in stream_generate(model, tokenizer, prompt, **options):
        pieces.append(response.text)
        if verbose:
            print(response.text, end="", flush=True)
    if verbose and response is not None:
        print(f"\n{summary(response.stats)}")
    return "".join(pieces)


def _prompt_tokens(prompt: Prompt, tokenizer: Any, vocab_size: int) -> list[int]:
    tokens: Any = encode(tokenizer, prompt) if isinstance(prompt, str) else prompt
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if not isinstance(tokens, list | tuple) or not all(hasattr(t, "__index__") for t in tokens):
        raise MTPError(
            "The prompt must be a string or a flat list of token ids. "
            "For messages, use tokenizer.apply_chat_template."
        )
    if not tokens or (isinstance(prompt, str) and not prompt):
        raise MTPError("The prompt is empty. Give the model some text to answer or continue.")
    for token in (min(tokens), max(tokens)):
        check_number("A token id in the prompt", token, 0, vocab_size - 1, whole=True)
    return [int(token) for token in tokens]


def _room_after(prompt_length: int, context_length: int | None) -> int:
    if context_length is None:
        return sys.maxsize
    if prompt_length >= context_length:
        raise MTPError(
            f"The prompt has {prompt_length:,} tokens, and the model's context holds "
            f"{context_length:,}, the answer included. Shorten the prompt."
        )
    return context_length - prompt_length


def _stop_strings(stop: str | abc.Sequence[str] | None) -> list[str]:
    is_several = isinstance(stop, abc.Iterable) and not isinstance(stop, str)
    stops: list[Any] = [] if stop is None else list(stop) if is_several else [stop]
    if not all(isinstance(text, str) and text for text in stops):
        raise MTPError("Each stop must be a string that is not empty.")
    return stops


def _processors(
    processors: abc.Sequence[LogitsProcessor] | None, vocab_size: int
) -> list[LogitsProcessor]:
    if callable(processors) or not all(map(callable, processors or ())):
        raise MTPError("logits_processors must be a list of functions of (tokens, logits).")
    for processor in processors or ():
        if isinstance(processor, LogitBias):
            check_number("A token id in logit_bias", max(processor.ids), 0, vocab_size - 1, True)
    return list(processors or ())


def _drafter_for(model: Model, depth: Depth) -> Drafter | None:
    """None at a fixed depth of 0, which then costs nothing for having a head."""
    wanted = parse_depth(depth() if callable(depth) else depth)
    if wanted and model.drafter is None:
        notify(f"Depth {wanted} needs an MTP head and none is loaded, so this runs at depth 0.")
    return None if wanted == 0 and not callable(depth) else model.drafter


def _finishing(
    responses: Generator[Response, None, None], model: Model, is_bound_by_context: bool
) -> Generator[Response, None, None]:
    with closing(responses):
        for response in responses:
            if response.finish_reason is not None:
                model.save_experience()
            if response.finish_reason == "length" and is_bound_by_context:
                notify("The answer was cut off: it filled the model's context. Shorten the prompt.")
            yield response
