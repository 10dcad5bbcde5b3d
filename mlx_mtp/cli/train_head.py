"""Train an MTP head on a frozen model. Run the same command again to resume."""

import argparse
import shlex
from pathlib import Path

from mlx_mtp.cli import options
from mlx_mtp.cli.terminal import say
from mlx_mtp.errors import MTPError
from mlx_mtp.files import user_path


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
        default=3,
        metavar="N",
        help="how many chained drafts to train for, 1 to 8 (default: %(default)s)",
    )
    add("--learning-rate", type=float, default=0.003, metavar="X", help="(default: %(default)s)")
    add(
        "--seed", type=options.at_least(0), default=0, help="of the data and its order (default: 0)"
    )
    options.add_model_arguments(parser, with_head=False)


def run(args: argparse.Namespace) -> int:
    from mlx_mtp.train.job import check_output, train_head, workspace_folder
    from mlx_mtp.train.trainer import Schedule
    from mlx_mtp.train.user_data import read_documents

    if not 0 < args.learning_rate <= 1:
        raise MTPError(f"--learning-rate must be above 0 and at most 1, not {args.learning_rate}.")
    output = user_path(args.output)
    check_output(output)
    documents = None if args.data is None else read_documents(user_path(args.data))
    schedule = Schedule(args.epochs, args.draft_steps, args.learning_rate, args.seed)
    model, tokenizer = options.load_from(args, find_head=False)
    try:
        acceptance = train_head(model, tokenizer, documents, args.tokens, schedule, output)
    except KeyboardInterrupt:
        say("Run the same command again to resume.", new_line=True)
        raise

    rates = ", ".join(f"{rate:.2f}" for rate in acceptance) or "not measured"
    given = {
        "--model": args.model,
        "--revision": args.revision,
        "--adapter-path": args.adapter_path,
    }
    flags = [word for flag, value in given.items() if value for word in (flag, value)]
    print(f"Held-out acceptance by draft position, at temperature 0.6: {rates}")
    print(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB). Use it with:")
    print(f"  mlx-mtp generate {shlex.join([*flags, '--head', str(output)])} --prompt ...")
    print(f"Keep {workspace_folder(output)} to train again on the same data, or delete it.")
    return 0
