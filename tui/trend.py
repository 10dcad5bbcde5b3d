"""Acceptance and depth over the last rounds of an answer."""

from collections import deque
from dataclasses import dataclass

_ROUNDS_A_POINT = 4
_POINTS_KEPT = 64
_POINTS_IN_NOW = 4


@dataclass
class _Point:
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0


class Trend:
    def __init__(self) -> None:
        self.depth_now: int | None = None
        self._points: deque[_Point] = deque(maxlen=_POINTS_KEPT)
        self._seen = _Point()

    def observe(self, rounds: int, drafted: int, accepted: int, depth: int) -> None:
        """Take an answer's running totals after a round, and that round's depth."""
        if rounds == self._seen.rounds:
            return
        if not self._points or self._points[-1].rounds >= _ROUNDS_A_POINT:
            self._points.append(_Point())
        point = self._points[-1]
        point.rounds += rounds - self._seen.rounds
        point.drafted += drafted - self._seen.drafted
        point.accepted += accepted - self._seen.accepted
        self._seen = _Point(rounds, drafted, accepted)
        self.depth_now = depth

    @property
    def acceptance(self) -> list[float | None]:
        return [point.accepted / point.drafted if point.drafted else None for point in self._points]

    @property
    def depths(self) -> list[float]:
        return [point.drafted / point.rounds for point in self._points]

    @property
    def acceptance_now(self) -> float | None:
        recent = list(self._points)[-_POINTS_IN_NOW:]
        drafted = sum(point.drafted for point in recent)
        return sum(point.accepted for point in recent) / drafted if drafted else None
