"""Measure what speculation gives on this machine: stock mlx-lm, off, each depth and auto."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from mlx_mtp.bench.shapes import SHAPES
from mlx_mtp.cli import options
from mlx_mtp.cli.terminal import say
from mlx_mtp.engine.depth import MAX_DEPTH, parse_max_depth
from mlx_mtp.errors import MTPError
from mlx_mtp.files import user_path

if TYPE_CHECKING:
    from mlx_mtp.bench.outputs import Outputs

T = TypeVar("T")

_MOST_MINUTES = 24 * 60
_LADDER_FLAGS = (
    *("depths", "max_depth", "max_tokens", "temps", "seed", "prompts", "kinds"),
    *("chat_template_config", "head", "head_norms"),
)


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

    add = parser.add_argument_group("the ladder").add_argument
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
    add("--prompts", type=Path, metavar="FILE", help="text or JSONL (default: a built-in suite)")
    add(
        "--kinds",
        type=_list_of(str.lower),
        metavar="LIST",
        help="only these kinds of prompt; the suite has code, prose, structured, editing and long",
    )
    add(
        "--chat-template-config",
        type=options.json_object,
        metavar="JSON",
        help="options for the template (default: thinking off)",
    )
    options.add_max_depth_argument(parser)

    add = parser.add_argument_group("the cost of a pass").add_argument
    add("--verify-cost", action="store_true", help="time one pass by rows, instead of the ladder")
    add(
        "--rows",
        type=_list_of(_number(int, 1, MAX_DEPTH + 1)),
        metavar="LIST",
        help="row counts to time beside 1 (default: 1-8)",
    )
    add(
        "--synthetic",
        type=_shape_name,
        metavar="NAME",
        help=f"use random weights of this shape, with no download: {', '.join(SHAPES)}",
    )

    add = parser.add_argument_group("output").add_argument
    for flag, name in (("--json", "JSON"), ("--markdown", "Markdown")):
        add(flag, nargs="?", const="-", metavar="FILE", help=f"write {name} to FILE, or to stdout")
    add("--plot", metavar="FILE", help="draw the bar chart in an SVG file")
    options.add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    _refuse_idle_flags(args)
    parse_max_depth(args.max_depth, "auto")
    from mlx_mtp.bench.outputs import Outputs

    prompts = args.prompts and user_path(args.prompts)
    adapter = args.adapter_path and user_path(args.adapter_path)
    targets = {"--json": args.json, "--markdown": args.markdown, "--plot": args.plot}
    outputs = Outputs(targets, prompts)
    if args.verify_cost:
        return _run_verify_cost(args, adapter, outputs)
    return _run_ladder(args, prompts, adapter, outputs)


def _run_ladder(
    args: argparse.Namespace, prompts_file: Path | None, adapter: Path | None, outputs: "Outputs"
) -> int:
    from mlx_mtp.bench.prompts import built_in_prompts, of_kinds, read_prompts

    prompts = built_in_prompts() if prompts_file is None else read_prompts(prompts_file)
    if args.kinds:
        prompts = of_kinds(prompts, args.kinds)

    from mlx_mtp.bench.engines import Engines
    from mlx_mtp.bench.findings import find
    from mlx_mtp.bench.ladder import Ladder, Settings
    from mlx_mtp.bench.ladder_report import ladder_report
    from mlx_mtp.bench.progress import progress

    given = {name: value for name, value in vars(args).items() if value is not None}
    settings = Settings(**{name: given[name] for name in vars(Settings()) if name in given})
    engines = Engines(lambda: options.load_from(args), settings.seed, args.max_depth, adapter)
    with progress(args.minutes) as on_progress:
        measured = Ladder(engines, prompts, settings, on_progress).measure()
    sources = ("prompts", "kinds", "revision", "head", "adapter_path")
    measured.settings |= {name: _as_text(getattr(args, name)) for name in sources}

    findings = find(measured, engines.tokenizer.decode)
    if findings is not None:
        outputs.write(ladder_report(measured, findings))
    if findings is None or measured.interrupted:
        raise KeyboardInterrupt
    return 1 if findings.failed else 0


def _run_verify_cost(args: argparse.Namespace, adapter: Path | None, outputs: "Outputs") -> int:
    from mlx_mtp.bench.progress import progress
    from mlx_mtp.bench.verify_cost import DEFAULT_REPEATS, DEFAULT_ROWS, Subject, measure_passes
    from mlx_mtp.bench.verify_report import verify_report

    if args.synthetic is None:
        subject = Subject.of_checkpoint(lambda: options.load_from(args, find_head=False), adapter)
    else:
        say(f"Making random weights of the {args.synthetic} shape.")
        subject = Subject.of_shape(args.synthetic, args.kernels)
    rows, repeats = args.rows or DEFAULT_ROWS, args.repeats or DEFAULT_REPEATS
    with progress(args.minutes) as on_progress:
        costs = measure_passes(subject, rows, repeats, args.minutes, not args.no_stock, on_progress)
    if costs.ours:
        outputs.write(verify_report(costs))
    if costs.interrupted:
        raise KeyboardInterrupt
    return 0


def _refuse_idle_flags(args: argparse.Namespace) -> None:
    def refuse(names: tuple[str, ...], reason: str) -> None:
        for name in names:
            if getattr(args, name) != args.command_parser.get_default(name):
                raise MTPError(f"--{name.replace('_', '-')} {reason}")

    if not args.verify_cost:
        refuse(("synthetic", "rows"), "is for timing single passes. Add --verify-cost.")
        return
    refuse(_LADDER_FLAGS, "is for the ladder, which --verify-cost replaces. Leave one of them out.")
    if args.synthetic is not None:
        reason = "is for a real checkpoint, which --synthetic replaces. Leave one of them out."
        refuse(("model", "revision", "adapter_path"), reason)


def _as_text(value: object) -> object:
    return str(value) if isinstance(value, Path) else value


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


def _shape_name(text: str) -> str:
    for name in SHAPES:
        if name == text.lower() or name.endswith(f"-{text.lower()}"):
            return name
    raise argparse.ArgumentTypeError(f"needs one of {', '.join(SHAPES)}, not {text!r}")
