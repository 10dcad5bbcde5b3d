"""Where a report goes: the terminal, and the files that were asked for."""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from rich.console import Console

from mlx_mtp.bench.document import Document
from mlx_mtp.bench.markdown import as_markdown
from mlx_mtp.bench.plot import as_svg
from mlx_mtp.bench.terminal import print_report
from mlx_mtp.errors import MTPError
from mlx_mtp.files import atomic_path, user_path

STDOUT = "-"
_FORMATS: dict[str, Callable[[Document], str]] = {
    "--json": lambda document: json.dumps(document.data, indent=2) + "\n",
    "--markdown": as_markdown,
    "--plot": as_svg,
}


class Outputs:
    """Made before the run, so that a mistyped path does not cost its results."""

    def __init__(self, targets: Mapping[str, str | None], prompts: Path | None) -> None:
        """`targets` gives each flag a file's name, `STDOUT` or None."""
        plot = targets.get("--plot")
        if plot is not None and not plot.lower().endswith(".svg"):
            raise MTPError(f"--plot draws SVG, so give it a name that ends in .svg, not {plot}.")
        piped = [flag for flag, name in targets.items() if name == STDOUT]
        if len(piped) > 1:
            raise MTPError(f"{' and '.join(piped)} cannot share stdout. Give one of them a file.")
        self._piped = piped[0] if piped else None
        self._files: dict[str, Path] = {}
        taken = {} if prompts is None else {Path(os.path.realpath(prompts)): "--prompts"}
        for flag, name in targets.items():
            if name is not None and name != STDOUT:
                path = self._files[flag] = _writable_path(flag, name)
                if taken.setdefault(path, flag) != flag:
                    raise MTPError(f"{flag} and {taken[path]} both name {name}. Choose another.")

    def write(self, document: Document) -> None:
        # A closed pipe must not cost the files, nor a full disk the table.
        try:
            for flag, path in self._files.items():
                with atomic_path(path) as scratch:
                    scratch.write_text(_FORMATS[flag](document), encoding="utf-8")
        finally:
            if self._piped is None:
                print_report(document, Console(highlight=False))
            else:
                sys.stdout.flush()
                sys.stdout.buffer.write(_FORMATS[self._piped](document).encode())


def _writable_path(flag: str, name: str) -> Path:
    given = user_path(name)
    path = Path(os.path.realpath(given))
    try:
        if name.endswith(os.sep) or (given.exists() and not given.is_file()):
            raise MTPError(f"{flag} needs a file's name, and {name!r} is not one. Choose another.")
        folder = next(parent for parent in path.parents if parent.exists())
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise MTPError(
            f"Cannot write {name}: {error.strerror}. Give {flag} another path."
        ) from None
    return path
