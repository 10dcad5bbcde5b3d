"""How many tokens a round drafts."""

from numbers import Integral

from mlx_mtp.errors import MTPError, notify

MAX_DEPTH = 15
AUTO_DEPTH = 2


def parse_depth(depth: object) -> int | None:
    """A fixed depth, or None for "auto"."""
    if depth in ("auto", "off"):
        return None if depth == "auto" else 0
    if isinstance(depth, Integral) and not isinstance(depth, bool) and 0 <= int(depth) <= MAX_DEPTH:
        return int(depth)
    raise MTPError(f"depth must be auto, off or a number from 0 to {MAX_DEPTH}, not {depth!r}.")


def resolve_depth(depth: object, has_drafter: bool) -> int:
    fixed = parse_depth(depth)
    if has_drafter:
        return AUTO_DEPTH if fixed is None else fixed
    if fixed:
        notify(f"Depth {fixed} needs an MTP head and none is loaded, so this runs at depth 0.")
    return 0
