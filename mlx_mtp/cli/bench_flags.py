"""The flags of `bench`, and which of its benchmarks reads each."""

import argparse
import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from mlx_mtp.bench.shapes import SHAPES
from mlx_mtp.cli import options
from mlx_mtp.engine.depth import MAX_DEPTH
from mlx_mtp.errors import MTPError

T = TypeVar("T")

_MOST_MINUTES = 24 * 60
# An agent opens with long instructions, and then adds a little at a time.
_TURNS, _OPENING_TOKENS, _TURN_TOKENS = 10, 2200, 200
_LENGTHS = (512, 2048, 4096, 8192)
_ANSWER_FLAGS = (
    *("depths", "max_depth", "max_tokens", "temps", "seed", "chat_template_config"),
    *("kv_bits", "drafter", "draft_model", "max_context"),
)
_CHECKPOINT_FLAGS = (
    *("model", "revision", "adapter_path", "head", "head_norms"),
    *("ignore_memory_limit", "no_wire_memory"),
)
# The flags that each benchmark reads, beside those that all do.
_FLAGS = {
    "the ladder": (*_ANSWER_FLAGS, "prompts", "kinds", "compare", "repeats", "no_stock"),
    "--agent": (*_ANSWER_FLAGS, "turns", "opening_tokens", "turn_tokens"),
    "--context-sweep": (*_ANSWER_FLAGS, "lengths"),
    "--verify-cost": ("rows", "synthetic", "repeats", "no_stock"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--minutes",
        type=_number(float, 0.01, _MOST_MINUTES),
        default=5.0,
        help="about how long to measure for, after loading (default: 5)",
    )
    add(
        "--repeats",
        type=options.at_least(1),
        metavar="N",
        help="the most times to run each prompt (default: 5) or each pass (default: 20)",
    )
    add("--no-stock", action="store_true", help="leave out stock mlx-lm")

    add = parser.add_mutually_exclusive_group().add_argument
    for flag, meaning in (
        ("--agent", "time the turns of a growing chat, with a prefix cache and cold"),
        ("--context-sweep", "time decoding and reading at several lengths of context"),
        ("--verify-cost", "time one pass by its rows, and the parts of a round"),
    ):
        add(flag, dest="benchmark", action="store_const", const=flag, help=meaning)
    parser.set_defaults(benchmark="the ladder")

    add = parser.add_argument_group("answers").add_argument
    add(
        "--depths",
        type=_list_of(_number(int, 0, MAX_DEPTH)),
        metavar="LIST",
        help="fixed depths to run beside off and auto; 0 for none (default: 1-5)",
    )
    add(
        "--max-tokens",
        "-m",
        type=options.at_least(2),
        metavar="N",
        help="the length of an answer (default: what fits the time, up to 256)",
    )
    add(
        "--temps",
        type=_list_of(_number(float, 0, 100)),
        metavar="LIST",
        help="temperatures, such as 0,0.7 (default: 0)",
    )
    add("--seed", type=_number(int, 0, 2**64 - 1), help="the seed of every answer (default: 0)")
    add(
        "--chat-template-config",
        type=options.json_object,
        metavar="JSON",
        help="options for the template (default: thinking off)",
    )
    options.add_engine_arguments(parser, with_depth=False)

    add = parser.add_argument_group("the ladder").add_argument
    add("--prompts", type=Path, metavar="FILE", help="text or JSONL (default: a built-in suite)")
    add(
        "--kinds",
        type=_list_of(str.lower),
        metavar="LIST",
        help="only these kinds of prompt: code, prose, structured, rewrite, edit or long",
    )
    add(
        "--compare",
        type=_list_of(_one_of(("mtp", "model", "ngram"))),
        metavar="LIST",
        help="also run auto with each of these in place of --drafter, such as mtp,ngram",
    )

    add = parser.add_argument_group("a growing chat").add_argument
    for flag, least, default, meaning in (
        ("--turns", 1, _TURNS, "how many turns --agent takes"),
        ("--opening-tokens", 128, _OPENING_TOKENS, "the length of its first prompt"),
        ("--turn-tokens", 128, _TURN_TOKENS, "how much each later turn adds, with the last answer"),
    ):
        kind, meaning = _number(int, least, 100_000), f"{meaning} (default: {default})"
        add(flag, type=kind, default=default, metavar="N", help=meaning)
    add(
        "--lengths",
        type=_list_of(_number(int, 128, 1_000_000)),
        default=_LENGTHS,
        metavar="LIST",
        help=f"of --context-sweep's prompts, in tokens (default: {','.join(map(str, _LENGTHS))})",
    )

    add = parser.add_argument_group("the cost of a pass").add_argument
    add(
        "--rows",
        type=_list_of(_number(int, 1, MAX_DEPTH + 1)),
        metavar="LIST",
        help="row counts to time beside 1 (default: 1-8)",
    )
    add(
        "--synthetic",
        type=_one_of(SHAPES),
        metavar="NAME",
        help=f"use random weights of this shape, with no download: {', '.join(SHAPES)}",
    )

    add = parser.add_argument_group("output").add_argument
    for flag, name in (("--json", "JSON"), ("--markdown", "Markdown")):
        add(flag, nargs="?", const="-", metavar="FILE", help=f"write {name} to FILE, or to stdout")
    add("--plot", metavar="FILE", help="draw the bar chart in an SVG file")
    options.add_model_arguments(parser)


def refuse_idle_flags(args: argparse.Namespace) -> None:
    def refuse(name: str, reason: str) -> None:
        if getattr(args, name) != args.command_parser.get_default(name):
            raise MTPError(f"--{name.replace('_', '-')} {reason}")

    for benchmark, names in _FLAGS.items():
        cure = "Leave it out" if benchmark == "the ladder" else f"Add {benchmark}, or leave it out"
        for name in (name for name in names if name not in _FLAGS[args.benchmark]):
            refuse(name, f"is for {benchmark}, not {args.benchmark}. {cure}.")
    if args.synthetic is not None:
        for name in _CHECKPOINT_FLAGS:
            refuse(name, "is for a real checkpoint, which --synthetic replaces. Leave one out.")
    if args.benchmark != "the ladder":
        if max(len(args.depths or ()), len(args.temps or ())) > 1 or args.depths == [0]:
            raise MTPError(f"{args.benchmark} takes one temperature, and one depth above 0.")
        if args.depths:
            refuse("max_depth", "is for auto, which --depths replaces here. Leave one out.")


def _number(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            noun = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"needs {noun} from {least} to {most}, not {text!r}")
        return value

    return parse


def _list_of(parse_item: Callable[[str], T]) -> Callable[[str], list[T]]:
    """Items between commas, each once. Whole numbers may come as a range, such as 1-5."""

    def expand(item: str) -> list[T]:
        first, _, last = item.partition("-")
        if first.isdecimal() and last.isdecimal() and int(first) <= int(last):
            is_range = isinstance(parse_item(first), int) and isinstance(parse_item(last), int)
            if is_range:
                return [parse_item(str(number)) for number in range(int(first), int(last) + 1)]
        return [parse_item(item)]

    def parse(text: str) -> list[T]:
        return list(
            dict.fromkeys(each for item in text.split(",") for each in expand(item.strip()))
        )

    return parse


def _one_of(names: Collection[str]) -> Callable[[str], str]:
    """A name, or what follows a dash in it."""

    def parse(text: str) -> str:
        for name in names:
            if f"-{name}".endswith(f"-{text.lower()}"):
                return name
        raise argparse.ArgumentTypeError(f"needs one of {', '.join(names)}, not {text!r}")

    return parse
