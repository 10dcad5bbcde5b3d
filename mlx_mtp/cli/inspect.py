"""Tell whether a checkpoint has a usable head, and whether it fits, from its configs and headers.

No weights are downloaded. The status is 1 if a model would fail to load, or a GGUF or head is
found unusable.
"""

import argparse
import json

from mlx_mtp.cli import options
from mlx_mtp.cli.terminal import printable
from mlx_mtp.errors import MTPError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    model = parser.add_mutually_exclusive_group(required=True).add_argument
    kinds = "a hub id, a folder, a GGUF file, or OWNER/REPO/FILE.gguf"
    model("source", nargs="?", metavar="MODEL", help=kinds)
    model("--model", help="the same, as the other commands spell it")
    options.add_revision(add)
    options.add_kernels(add)
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    from mlx_mtp.checkpoints.inspection import inspect_model
    from mlx_mtp.cli.inspect_report import as_document, as_lines

    report = inspect_model(args.source or args.model or "", args.revision, args.kernels)
    document = as_document(report, args.revision)
    if args.json:
        print(json.dumps(document, indent=2), flush=True)
    elif report.kind is not None:
        print(printable("\n".join(as_lines(document))), flush=True)
    if report.error is not None:
        raise MTPError(report.error)
    return 0
