"""Keeping the model in wired memory on a Mac, so that macOS does not page it out mid-answer."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from mlx_mtp.errors import notify


def recommended_working_set() -> int | None:
    size = mx.device_info().get("max_recommended_working_set_size")
    return None if size is None else int(size)


def warn_if_tight(model_bytes: int) -> None:
    limit = recommended_working_set()
    if limit is not None and model_bytes > 0.9 * limit:
        notify(
            f"The model takes {model_bytes / 1e9:.1f} GB of the {limit / 1e9:.1f} GB that this "
            "Mac's GPU can hold, which can be very slow. Use a smaller model or fewer bits."
        )


class WiredMemory:
    """The limit is the process's, so overlapping answers share one raise and one restore."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # the garbage collector may end an answer at any moment
        self._users = 0
        self._previous = 0

    @contextmanager
    def raised(self, wanted: bool = True) -> Iterator[None]:
        limit = recommended_working_set() if wanted else None
        if limit is None:
            yield
            return
        with self._lock:
            if self._users == 0:
                mx.synchronize()  # the limit must not change under work in flight
                self._previous = mx.set_wired_limit(limit)
            self._users += 1
        try:
            yield
        finally:
            try:
                # Streams belong to threads, so the last answer out cannot wait for the others'.
                mx.synchronize()
            finally:
                self._release()

    def _release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                mx.set_wired_limit(self._previous)


wired_memory = WiredMemory()
