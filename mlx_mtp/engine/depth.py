"""The `depth` option."""

from collections.abc import Callable
from numbers import Integral

from mlx_mtp.errors import MTPError

MAX_DEPTH = 15
# Eight rows, the most that the kernels serve with one read of the weights.
DEFAULT_MAX_DEPTH = 7

# A function is asked before each round, so that the depth can change during an answer.
Depth = int | str | Callable[[], int | str]


def parse_depth(depth: object) -> int | None:
    """A fixed depth, or None for "auto"."""
    if depth in ("auto", "off"):
        return None if depth == "auto" else 0
    if _is_depth(depth):
        return int(depth)  # type: ignore[call-overload]
    raise MTPError(f"depth must be auto, off or a number from 0 to {MAX_DEPTH}, not {depth!r}.")


def parse_max_depth(max_depth: int | None, depth: Depth) -> int:
    if max_depth is None:
        return DEFAULT_MAX_DEPTH
    if not _is_depth(max_depth):
        raise MTPError(f"max_depth must be a number from 0 to {MAX_DEPTH}, not {max_depth!r}.")
    if not callable(depth) and (parse_depth(depth) or 0) > max_depth:
        raise MTPError(f"depth {depth} is over max_depth {max_depth}. Leave one of them out.")
    return int(max_depth)


def _is_depth(value: object) -> bool:
    return (
        isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) <= MAX_DEPTH
    )
