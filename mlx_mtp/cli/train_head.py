"""Train or adapt an MTP head on a frozen model. Run the same command again to resume."""

import argparse
import shlex
from pathlib import Path

from mlx_mtp.cli import options
from mlx_mtp.cli.terminal import say
from mlx_mtp.errors import MTPError, notify
from mlx_mtp.files import user_path

_NEW_RATE, _ADAPTING_RATE = 0.003, 0.0003


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--output",
        type=Path,
        default=Path("mtp-head.safetensors"),
        metavar="FILE",
        help="where to write the head; FILE.work keeps the progress (default: %(default)s)",
    )
    add(
        "--adapt",
        action="store_true",
        help="start from the head that this model loads; --head names another to start from",
    )
    add(
        "--data",
        type=Path,
        metavar="FILE",
        help="plain text, or JSONL of texts or chats (default: the model writes its own)",
    )
    add(
        "--tokens",
        type=options.at_least(1),
        default=500_000,
        metavar="N",
        help="how much data to make or read (default: %(default)s)",
    )
    add(
        "--epochs",
        type=options.at_least(1),
        default=3,
        metavar="N",
        help="passes over the data (default: %(default)s)",
    )
    add(
        "--draft-steps",
        type=int,
        choices=range(1, 9),
        default=4,
        metavar="N",
        help="how many chained drafts to train for, 1 to 8 (default: %(default)s)",
    )
    add(
        "--learning-rate",
        type=float,
        metavar="X",
        help=f"(default: {_NEW_RATE} for a new head, {_ADAPTING_RATE} to adapt one)",
    )
    add(
        "--seed", type=options.at_least(0), default=0, help="of the data and its order (default: 0)"
    )
    options.add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from mlx_mtp.train.job import check_output, train_head, workspace_folder
    from mlx_mtp.train.trainer import Schedule
    from mlx_mtp.train.user_data import read_documents
    from mlx_mtp.train.workspace import LATEST_HEAD

    adapts, rate = args.adapt or args.head is not None, args.learning_rate
    if rate is None:
        rate = _ADAPTING_RATE if adapts else _NEW_RATE
    if not 0 < rate <= 1:
        raise MTPError(f"--learning-rate must be above 0 and at most 1, not {rate}.")
    if args.head_norms != "auto" and not adapts:
        raise MTPError("--head-norms describes a head to adapt. Add --adapt or --head.")
    output = user_path(args.output)
    check_output(output)
    documents = None if args.data is None else read_documents(user_path(args.data))
    schedule = Schedule(args.tokens, args.epochs, args.draft_steps, rate, args.seed, adapts)
    model, tokenizer = options.load_from(args, find_head=adapts)
    try:
        before, after = train_head(model, tokenizer, documents, schedule, output)
    except KeyboardInterrupt:
        say("Run the same command again to resume.", new_line=True)
        if (latest := workspace_folder(output) / LATEST_HEAD).exists():
            say(f"The head so far is {latest}.")
        raise

    given = {
        "--model": args.model,
        "--revision": args.revision,
        "--adapter-path": args.adapter_path,
    }
    flags = [word for flag, value in given.items() if value for word in (flag, value)]
    print(f"Held-out acceptance by draft position, at temperature 0.6: {_rates(after)}")
    if before:
        print(f"Before adapting: {_rates(before)}")
        if sum(after) <= sum(before):
            notify(
                "The adapted head is no better than the one it started from. Keep that one, or "
                "try more --tokens or a lower --learning-rate."
            )
    print(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB). Use it with:")
    print(f"  mlx-mtp generate {shlex.join([*flags, '--head', str(output)])} --prompt ...")
    print(f"Keep {workspace_folder(output)} to train again on the same data, or delete it.")
    return 0


def _rates(acceptance: list[float]) -> str:
    return ", ".join(f"{rate:.2f}" for rate in acceptance) or "not measured"
