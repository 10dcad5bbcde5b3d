"""Telling an answer that loops. It is easy to draft, so it would inflate any acceptance."""

from collections.abc import Hashable, Sequence
from functools import cache

_PHRASE = 6
_SHORTEST_LOOP = 24
_LOOPING_SHARE = 0.85


@cache
def loops(tokens: tuple[int, ...], text: str) -> bool:
    # Words too, since nesting can loop while its indentation, and so its tokens, keep changing.
    return _ends_repeating(tokens) or _ends_repeating(text.split())


def _ends_repeating(items: Sequence[Hashable]) -> bool:
    """Whether the last third is almost all phrases that came before.

    Phrases rather than a strict period, since a numbered list can loop while its numbers rise.
    """
    seen: set[tuple[Hashable, ...]] = set()
    repeated: set[int] = set()
    for start in range(len(items) - _PHRASE + 1):
        phrase = tuple(items[start : start + _PHRASE])
        if phrase in seen:
            repeated.update(range(start, start + _PHRASE))
        seen.add(phrase)
    tail = max(len(items) // 3, _SHORTEST_LOOP)
    return sum(at >= len(items) - tail for at in repeated) >= _LOOPING_SHARE * tail
