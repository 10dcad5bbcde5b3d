"""An arm does a job in a run, and a trial is one job done by every arm."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from mlx_mtp.engine.stats import Stats

Clock = Callable[[], float]


@dataclass(frozen=True)
class Arm:
    """A way to decode. `depth` is what `stream_generate` gets, and None for stock mlx-lm."""

    name: str
    depth: int | str | None
    drafter: str | None = None  # in place of the run's own
    cached: bool = False

    @classmethod
    def fixed(cls, depth: int) -> "Arm":
        return cls(f"depth {depth}", depth)

    @classmethod
    def auto_with(cls, drafter: str) -> "Arm":
        return cls(f"auto ({drafter})", "auto", drafter)

    def with_cache(self) -> "Arm":
        return replace(self, name=f"{self.name}, cached", cached=True)

    @property
    def drafts(self) -> bool:
        return bool(self.depth)


STOCK, OFF, AUTO = Arm("stock", None), Arm("off", 0, "none"), Arm("auto", "auto")


@dataclass(frozen=True)
class Job:
    name: str
    kind: str
    prompt: tuple[int, ...] = field(repr=False)
    max_tokens: int
    temp: float = 0.0


@dataclass(frozen=True)
class Run:
    """`peak_bytes` is the arm's own weights and working memory, whatever else was loaded."""

    tokens: tuple[int, ...]
    text: str
    stats: Stats
    peak_bytes: int

    @property
    def decode_s(self) -> float:
        return self.stats.wall_s - self.stats.prefill_s


@dataclass
class Trial:
    """`runs` is in the order in which the arms ran."""

    job: Job
    runs: dict[Arm, Run] = field(default_factory=dict)


Runner = Callable[[Arm, Job], Run]
