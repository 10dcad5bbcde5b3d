"""Write one answer. The text goes to stdout as it is made, and the stats to stderr."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from mlx_mtp.cli import options
from mlx_mtp.cli.terminal import printable
from mlx_mtp.engine.depth import parse_depth
from mlx_mtp.errors import MTPError, notify
from mlx_mtp.files import decode_text

# Far more text than any model's context holds.
_MOST_PROMPT_MEGABYTES = 16
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt", "-p", required=True, help="the message to answer, or - to read it from stdin")
    options.add_answer_arguments(parser)
    add(
        "--stop",
        action="append",
        type=lambda text: re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], text),
        metavar="TEXT",
        help=r"end before this text; \n and \t are understood; may be repeated",
    )
    add("--json", action="store_true", help="print one JSON object at the end instead")
    add("--ignore-chat-template", action="store_true", help="continue the prompt as plain text")
    add(
        "--prompt-cache-file",
        metavar="FILE",
        help="keep the model's cache here, so that a prompt with the same start is read quickly",
    )
    options.add_model_arguments(parser)
    options.add_sampling_arguments(parser)


def run(args: argparse.Namespace) -> int:
    message = _read_prompt(args.prompt)
    _check_before_loading(args)
    from mlx_mtp.api import PromptCache, stream_generate
    from mlx_mtp.engine.stats import summary

    needs_head = parse_depth(args.depth) != 0 or args.prompt_cache_file or args.drafter == "mtp"
    model, tokenizer = options.load_from(args, find_head=bool(needs_head))
    prompt, thinking = _encode_prompt(tokenizer, message, args)
    defaults = model.default_sampling(thinking)
    options.report_idle_sampling_flags(args, defaults)
    prompt_cache = None
    if args.prompt_cache_file is not None:
        prompt_cache = PromptCache(model, sys.maxsize)  # it holds this one prompt
        prompt_cache.load(args.prompt_cache_file)
    engine_options = options.engine_options(args)

    pieces, tokens = [], []
    with _prompt_progress() as on_progress:
        responses = stream_generate(
            model,
            tokenizer,
            prompt,
            args.max_tokens,
            prompt_cache=prompt_cache,
            thinking_budget=args.thinking_budget,
            stop=args.stop,
            prompt_progress_callback=on_progress,
            **engine_options,
            **options.sampling_from(args, defaults),
        )
        with closing(responses):
            for last in responses:
                pieces.append(last.text)
                tokens.append(last.token)
                if not args.json:
                    _write(last.text)

    if args.json:
        answer = {"text": "".join(pieces), "tokens": tokens, "finish_reason": last.finish_reason}
        print(json.dumps({**answer, "stats": last.stats.as_dict()}))
    else:
        _write("\n")
        print(summary(last.stats), file=sys.stderr)
    if prompt_cache is not None:
        prompt_cache.save(args.prompt_cache_file)
    return 0


def _read_prompt(argument: str) -> str:
    if argument == "-":
        data = sys.stdin.buffer.read(_MOST_PROMPT_MEGABYTES * 1_000_000 + 1)
        if len(data) > _MOST_PROMPT_MEGABYTES * 1_000_000:
            raise MTPError(f"The prompt is over {_MOST_PROMPT_MEGABYTES} MB. Shorten it.")
        argument = decode_text(data, "The prompt on stdin").rstrip("\n")
    if not argument.strip():
        raise MTPError("The prompt is empty. Give --prompt some text.")
    return argument


def _check_before_loading(args: argparse.Namespace) -> None:
    """A mistyped value should not cost a download."""
    options.check_engine_arguments(args)
    fixed_depth = parse_depth(args.depth)
    if fixed_depth is not None and args.max_depth is not None:
        notify("--max-depth has no effect at a fixed --depth.")
    if fixed_depth == 0 and (args.head is not None or args.head_norms != "auto"):
        notify("The head makes no drafts at --depth off.")
    if fixed_depth == 0 and (args.draft_model is not None or args.drafter not in ("auto", "none")):
        notify("The drafter makes no drafts at --depth off.")
    given = options.template_options(args)
    if "preserve_thinking" in given:
        notify("--preserve-thinking has no effect on a single turn.")
    shapes_thinking = args.thinking_budget is not None or "reasoning_effort" in given
    if shapes_thinking and given.get("enable_thinking") is False:
        notify("A thinking budget or effort has no effect with --no-thinking.")
    if args.max_tokens < 1 and args.max_tokens != -1:
        raise MTPError(
            f"--max-tokens must be 1 or more, or -1 for no limit, not {args.max_tokens}."
        )
    if _uses_template(args) and args.ignore_chat_template:
        raise MTPError(
            "--system-prompt and template options need the chat template. "
            "Leave out --ignore-chat-template."
        )
    options.sampling_from(args, defaults={})


def _uses_template(args: argparse.Namespace) -> bool:
    return args.system_prompt is not None or bool(options.template_options(args))


def _encode_prompt(
    tokenizer: Any, message: str, args: argparse.Namespace
) -> tuple[list[int], bool]:
    """The prompt's tokens, and whether the answer will start by thinking."""
    from mlx_mtp.chat import templates

    if not tokenizer.has_chat_template and not args.ignore_chat_template:
        if _uses_template(args):
            raise MTPError(
                "This model has no chat template for --system-prompt or template options. "
                "Put everything in --prompt."
            )
        notify("This model has no chat template, so it continues the prompt as plain text.")
    if args.ignore_chat_template or not tokenizer.has_chat_template:
        return templates.encode(tokenizer, message), templates.opens_thinking(tokenizer, message)
    messages = [{"role": "user", "content": message}]
    if args.system_prompt is not None:
        messages.insert(0, {"role": "system", "content": args.system_prompt})
    text = templates.render(tokenizer, messages, options.template_options(args))
    return templates.encode_rendered(tokenizer, text), templates.opens_thinking(tokenizer, text)


@contextmanager
def _prompt_progress() -> Iterator[Callable[[int, int], None]]:
    """A bar that appears on a terminal once the prompt has taken a second."""
    from tqdm import tqdm

    with tqdm(desc="Reading the prompt", unit="token", delay=1, leave=False, disable=None) as bar:

        def on_progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)
            if done == total:
                bar.close()

        yield on_progress


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
