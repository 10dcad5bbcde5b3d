"""Make an MLX model that keeps its MTP head and still loads in mlx-lm.

The source is a model's original weights, a Qwen GGUF, or a conversion that lost its head.
"""

import argparse
import shlex
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from mlx_mtp.cli import options
from mlx_mtp.cli.terminal import printable
from mlx_mtp.errors import MTPError
from mlx_mtp.files import user_path


class _Mode(NamedTuple):
    """What MLX allows. The first of each is mlx-lm's default."""

    group_sizes: tuple[int, ...]
    bits: tuple[int, ...]


_MODES = {
    "affine": _Mode((64, 32, 128), (4, 2, 3, 5, 6, 8)),
    "mxfp4": _Mode((32,), (4,)),
    "nvfp4": _Mode((16,), (4,)),
    "mxfp8": _Mode((32,), (8,)),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--hf-path",
        "--model",
        required=True,
        metavar="SOURCE",
        help="a hub id, a folder, a GGUF file, or OWNER/REPO/FILE.gguf",
    )
    add(
        "--mlx-path",
        default="mlx_model",
        metavar="FOLDER",
        help="the new folder to write (default: %(default)s)",
    )
    add("--quantize", "-q", action="store_true", help="quantize the weights")
    add("--q-bits", type=int, metavar="N", help="bits a weight (default: 4, or the mode's)")
    add(
        "--q-group-size", type=int, metavar="N", help="weights a scale (default: 64, or the mode's)"
    )
    add("--q-mode", choices=tuple(_MODES), help="(default: affine)")
    add(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        help="the type of what is not quantized (default: the source's)",
    )
    options.add_source_arguments(add)


def run(args: argparse.Namespace) -> int:
    settings = _quantization(args)

    from mlx_mtp.cache.plan import size_text
    from mlx_mtp.checkpoints.head_probe import DRAFTS
    from mlx_mtp.checkpoints.tensor_writer import Quantization
    from mlx_mtp.convert.job import Job

    target = user_path(args.mlx_path)
    job = Job(
        args.hf_path,
        target,
        Quantization(*settings) if settings else None,
        dtype=args.dtype,
        revision=args.revision,
        head=args.head,
        head_norms=args.head_norms,
        confirm=options.confirmation(args),
    )
    with _stopping_cleanly():
        outcome = job.run()

    size = sum(path.stat().st_size for path in target.iterdir())
    print(printable(f"Wrote {target} ({size_text(size)})."))
    print(printable(f"Head: {outcome.head or 'none'}"))
    if outcome.acceptance is not None:
        print(f"Check: {outcome.acceptance:.0%} of {DRAFTS} greedy drafts were accepted.")
    flags = "--model" if outcome.is_model else "--model MODEL --head"
    print(printable(f"Use it with: mlx-mtp chat {flags} {shlex.quote(str(target))}"))
    return 0


def _quantization(args: argparse.Namespace) -> tuple[int, int, str] | None:
    if not args.quantize:
        for name in ("q_bits", "q_group_size", "q_mode"):
            if getattr(args, name) is not None:
                raise MTPError(f"--{name.replace('_', '-')} has no effect without -q. Add -q.")
        return None
    mode = args.q_mode or "affine"

    def chosen(flag: str, value: int | None, allowed: tuple[int, ...]) -> int:
        if value is not None and value not in allowed:
            choices = " or ".join(map(str, sorted(allowed)))
            raise MTPError(f"{flag} must be {choices} in {mode} mode, not {value}.")
        return value or allowed[0]

    group_size = chosen("--q-group-size", args.q_group_size, _MODES[mode].group_sizes)
    return group_size, chosen("--q-bits", args.q_bits, _MODES[mode].bits), mode


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """A closed terminal or `kill` acts as Ctrl-C, so that gigabytes of scratch are removed."""
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
