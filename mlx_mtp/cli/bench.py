"""Measure what speculation gives on this machine: stock mlx-lm, off, each depth and auto."""

import argparse
from typing import TYPE_CHECKING

from mlx_mtp.cli import options
from mlx_mtp.cli.bench_flags import add_arguments, refuse_idle_flags
from mlx_mtp.cli.terminal import say
from mlx_mtp.engine.depth import check_drafter
from mlx_mtp.files import user_path

if TYPE_CHECKING:
    from mlx_mtp.bench.document import Document
    from mlx_mtp.bench.engines import Engines
    from mlx_mtp.bench.setup import Settings

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> int:
    refuse_idle_flags(args)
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
    return ladder_report(measured, findings) if findings else None


def _run_growth(args: argparse.Namespace) -> "Document | None":
    from mlx_mtp.bench.growth import AGENT, CONTEXT, measure_growth
    from mlx_mtp.bench.growth_report import growth_report
    from mlx_mtp.bench.progress import progress

    scenario, lengths = CONTEXT, args.lengths
    if args.benchmark == "--agent":
        scenario = AGENT
        lengths = [args.opening_tokens + args.turn_tokens * turn for turn in range(args.turns)]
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
