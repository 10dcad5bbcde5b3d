"""A ratio of two totals, and how far it can be trusted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

# Student's t for a 95% interval, from 1 degree of freedom up.
_STUDENT_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)


@dataclass(frozen=True)
class Ratio:
    """`margin` is half of a 95% confidence interval. One trial gives none."""

    value: float
    margin: float | None

    @property
    def surely_above_one(self) -> bool:
        return self.margin is not None and self.value - self.margin > 1

    @property
    def surely_below_one(self) -> bool:
        return self.margin is not None and self.value + self.margin < 1

    def __str__(self) -> str:
        digits = 2 if self.value >= 0.1 else 3
        margin = "" if self.margin is None else f" ±{self.margin:.{digits}f}"
        return f"{self.value:.{digits}f}{margin}"


def ratio_of_totals(pairs: Sequence[tuple[float, float]]) -> Ratio:
    """Each pair comes from one trial, so a slow spell that hits both adds nothing to the margin."""
    above, below = (sum(side) for side in zip(*pairs, strict=True))
    value, freedom = above / below, len(pairs) - 1
    if not freedom:
        return Ratio(value, None)
    residuals = sum((top - value * bottom) ** 2 for top, bottom in pairs)
    error = math.sqrt(residuals * len(pairs) / freedom) / below
    t = _STUDENT_T[freedom - 1] if freedom <= len(_STUDENT_T) else 1.96 + 2.6 / freedom
    return Ratio(value, t * error)
