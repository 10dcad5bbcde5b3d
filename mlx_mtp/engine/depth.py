"""The options that say who drafts, and how much."""

from collections.abc import Callable
from numbers import Integral

from mlx_mtp.errors import MTPError

MAX_DEPTH = 15
# Eight rows, the most that the kernels serve with one read of the weights.
DEFAULT_MAX_DEPTH = 7
DRAFTERS = ("auto", "mtp", "model", "ngram", "none")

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


def check_drafter(kind: object, has_draft_model: bool, fixed_depth: int | None) -> None:
    if kind not in DRAFTERS:
        raise MTPError(f"drafter must be one of {', '.join(DRAFTERS)}, not {kind!r}.")
    if kind == "model" and not has_draft_model:
        raise MTPError("The drafter `model` needs a draft model. Give one (--draft-model).")
    if has_draft_model and kind not in ("auto", "model"):
        raise MTPError(f"The drafter `{kind}` would not use the draft model. Leave one out.")
    if kind == "none" and fixed_depth:
        raise MTPError(f"The drafter `none` cannot draft at depth {fixed_depth}. Leave one out.")


def uses_head(kind: str, has_draft_model: bool) -> bool:
    return kind in ("auto", "mtp") and not has_draft_model


def _is_depth(value: object) -> bool:
    return (
        isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) <= MAX_DEPTH
    )
