"""Lets a test see which kernels were launched, and what they read."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Launch:
    name: str
    grid: tuple[int, ...]
    threadgroup: tuple[int, ...]
    template: dict[str, object]
    # By input name, over all threads. Every load in the source counts, repeats included.
    bytes_loaded: dict[str, int]


_recordings: dict[object, list[Launch]] = {}


@contextlib.contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Collect the launches that finish inside the block, on any thread."""
    key = object()
    _recordings[key] = []
    try:
        yield _recordings[key]
    finally:
        del _recordings[key]


def record(launch: Launch) -> None:
    for launches in list(_recordings.values()):
        launches.append(launch)
