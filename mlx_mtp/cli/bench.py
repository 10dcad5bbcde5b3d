"""Measure what speculation gives on this machine: stock mlx-lm, off, each depth and auto."""

import argparse
import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from mlx_mtp.bench.shapes import SHAPES
from mlx_mtp.cli import options
from mlx_mtp.cli.terminal import say
from mlx_mtp.engine.depth import MAX_DEPTH, check_drafter
from mlx_mtp.errors import MTPError
from mlx_mtp.files import user_path

if TYPE_CHECKING:
    from mlx_mtp.bench.document import Document
    from mlx_mtp.bench.engines import Engines
    from mlx_mtp.bench.setup import Settings

T = TypeVar("T")

_MOST_MINUTES = 24 * 60
_TURNS, _TURN_TOKENS = 10, 400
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
    "--agent": (*_ANSWER_FLAGS, "turns", "turn_tokens"),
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
    add(
        "--turns",
        type=_number(int, 1, 1000),
        default=_TURNS,
        metavar="N",
        help="of --agent (default: %(default)s)",
    )
    add(
        "--turn-tokens",
        type=_number(int, 128, 100_000),
        default=_TURN_TOKENS,
        metavar="N",
        help="how much each turn of --agent adds, its answer included (default: %(default)s)",
    )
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


def run(args: argparse.Namespace) -> int:
    _refuse_idle_flags(args)
    options.check_engine_arguments(_loading(args))
    check_drafter(args.drafter, args.draft_model is not None, None)
    if "model" in (args.compare or ()):
        check_drafter("model", args.draft_model is not None, None)
    from mlx_mtp.bench.outputs import Outputs

    targets = {"--json": args.json, "--markdown": args.markdown, "--plot": args.plot}
    outputs = Outputs(targets, args.prompts and user_path(args.prompts))
    measure = {"the ladder": _run_ladder, "--verify-cost": _run_verify_cost}
    report = measure.get(args.benchmark, _run_growth)(args)
    if report is not None:
        outputs.write(report)
    if report is None or report.data["interrupted"]:
        raise KeyboardInterrupt
    return 1 if report.data.get("failed") else 0


def _run_ladder(args: argparse.Namespace) -> "Document | None":
    from mlx_mtp.bench.prompts import built_in_prompts, of_kinds, read_prompts

    prompts = read_prompts(user_path(args.prompts)) if args.prompts else built_in_prompts()
    if args.kinds:
        prompts = of_kinds(prompts, args.kinds)

    from mlx_mtp.bench.findings import find
    from mlx_mtp.bench.ladder import Ladder
    from mlx_mtp.bench.ladder_report import ladder_report
    from mlx_mtp.bench.progress import progress

    engines, settings = _load(args)
    with progress(args.minutes) as on_progress:
        measured = Ladder(engines, prompts, settings, on_progress).measure()
    measured.settings |= _sources(args)
    findings = find(measured, engines.tokenizer.decode)
    return findings and ladder_report(measured, findings)


def _run_growth(args: argparse.Namespace) -> "Document | None":
    from mlx_mtp.bench.growth import AGENT, CONTEXT, measure_growth
    from mlx_mtp.bench.growth_report import growth_report
    from mlx_mtp.bench.progress import progress

    scenario, lengths = CONTEXT, args.lengths
    if args.benchmark == "--agent":
        scenario, lengths = AGENT, [args.turn_tokens * (turn + 1) for turn in range(args.turns)]
    engines, settings = _load(args)
    with progress(args.minutes) as on_progress:
        growth = measure_growth(engines, scenario, lengths, settings, on_progress)
    growth.settings |= _sources(args)
    return growth_report(growth, engines.tokenizer.decode) if growth.steps else None


def _run_verify_cost(args: argparse.Namespace) -> "Document | None":
    from mlx_mtp.bench.progress import progress
    from mlx_mtp.bench.verify_cost import DEFAULT_REPEATS, DEFAULT_ROWS, Subject, measure_passes
    from mlx_mtp.bench.verify_report import verify_report

    if args.synthetic is None:
        adapter = args.adapter_path and user_path(args.adapter_path)
        subject = Subject.of_checkpoint(lambda: options.load_from(args), adapter)
    else:
        say(f"Making random weights of the {args.synthetic} shape.")
        subject = Subject.of_shape(args.synthetic, args.kernels)
    rows, repeats = args.rows or DEFAULT_ROWS, args.repeats or DEFAULT_REPEATS
    with progress(args.minutes) as on_progress:
        costs = measure_passes(subject, rows, repeats, args.minutes, not args.no_stock, on_progress)
    return verify_report(costs) if costs.ours else None


def _load(args: argparse.Namespace) -> tuple["Engines", "Settings"]:
    from mlx_mtp.bench.engines import Engines
    from mlx_mtp.bench.setup import Settings

    given = {name: value for name, value in vars(args).items() if value is not None}
    settings = Settings(**{name: given[name] for name in vars(Settings()) if name in given})
    adapter, engine = (
        args.adapter_path and user_path(args.adapter_path),
        options.engine_options(args),
    )
    return Engines(
        lambda: options.load_from(_loading(args)), settings.seed, engine, adapter
    ), settings


def _loading(args: argparse.Namespace) -> argparse.Namespace:
    """The head is loaded if any arm needs it."""
    for_head = {"drafter": "mtp", "draft_model": None} if "mtp" in (args.compare or ()) else {}
    return argparse.Namespace(**vars(args) | for_head)


def _sources(args: argparse.Namespace) -> dict[str, object]:
    names = ("kinds", "revision", "head", "adapter_path")
    return {"prompts": args.prompts and str(args.prompts), **{n: getattr(args, n) for n in names}}


def _refuse_idle_flags(args: argparse.Namespace) -> None:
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
