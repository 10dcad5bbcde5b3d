"""A progress bar that never draws while something is being timed."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from mlx_mtp.errors import logger


@contextmanager
def progress(minutes: float) -> Iterator[Callable[[str], None]]:
    """Yields a function to call between runs with what comes next. The bar shows time spent."""
    seconds, started, said = minutes * 60, time.monotonic(), set()
    layout = (
        f"{{percentage:3.0f}}%|{{bar:24}}| {{elapsed}} of {tqdm.format_interval(seconds)} {{desc}}"
    )
    with tqdm(total=seconds, bar_format=layout, leave=False, disable=None) as bar:

        def on_progress(activity: str) -> None:
            bar.n = min(time.monotonic() - started, seconds)
            bar.set_description_str("".join(filter(str.isprintable, activity)))

        def is_new(record: logging.LogRecord) -> bool:
            """Every run would repeat a notice, with other numbers in it."""
            gist = re.sub(r"\d+", "", record.getMessage())
            if gist in said:
                return False
            said.add(gist)
            bar.clear()
            return True

        logger.addFilter(is_new)
        try:
            yield on_progress
        finally:
            logger.removeFilter(is_new)
