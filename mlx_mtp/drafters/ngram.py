"""Drafting by lookup: where the latest tokens have appeared before, copy what followed them."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_mtp.cache.stack import Cache
from mlx_mtp.drafters.interface import DraftRequest, DraftState

SHORTEST_MATCH, LONGEST_MATCH = 2, 24
_WIDTH = array("I").itemsize


class Match(NamedTuple):
    length: int  # how many of the latest tokens agree, up to LONGEST_MATCH; 0 for no match
    source: int  # the position of the token that followed them
    end: int  # how many tokens there were


class Lookup(DraftState):
    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens
        self._bytes = bytearray()  # the tokens again, for a search at C's speed
        self._match = Match(0, 0, 0)

    def match(self) -> Match:
        """The longest match; of equals, the one being followed, or else the latest."""
        old, end = self._match, len(self._tokens)
        if old.end != end:
            self._bytes += array("I", self._tokens[old.end :]).tobytes()
            source = old.source + end - old.end if old.length else 0
            length = self._agreeing_before(source)
            while length < LONGEST_MATCH and (found := self._find(max(length + 1, SHORTEST_MATCH))):
                source, length = found, self._agreeing_before(found)
            self._match = Match(length if length >= SHORTEST_MATCH else 0, source, end)
        return self._match

    def continuation(self, match: Match, count: int) -> list[int]:
        # A source close to the end is a pattern that repeats.
        period = match.end - match.source
        return [self._tokens[match.source + offset % period] for offset in range(count)]

    def _agreeing_before(self, source: int) -> int:
        tokens, length = self._tokens, 0
        while (
            length < min(source, LONGEST_MATCH) and tokens[source - 1 - length] == tokens[~length]
        ):
            length += 1
        return length

    def _find(self, length: int) -> int:
        """The position after the last earlier copy of the latest `length` tokens, or 0."""
        wanted, end = self._bytes[-length * _WIDTH :], len(self._bytes) - _WIDTH
        while (at := self._bytes.rfind(wanted, 0, end)) >= 0:
            if at % _WIDTH == 0:
                return at // _WIDTH + length
            end = at + len(wanted) - 1
        return 0


class NgramDrafter:
    """The engine asks it for drafts only while its state has a match."""

    name = "ngram"

    def start(self, trunk_cache: Cache, tokens: Sequence[int]) -> Lookup:
        return Lookup(tokens)

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[mx.array]]:
        copies = [state.continuation(state.match(), depth) for state, depth, _ in requests]
        return [[mx.array([token], mx.uint32) for token in copy] for copy in copies]


NGRAM = NgramDrafter()
