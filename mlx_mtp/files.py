"""Where the app keeps its files, how it writes them, and how it reads a user's text."""

import codecs
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from mlx_mtp.errors import MTPError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def cache_dir() -> Path:
    """The folder for anything that the app can make again."""
    return platformdirs.user_cache_path("mlx-mtp")


def user_path(path: str | Path) -> Path:
    """With `~` expanded. `Path.expanduser` would raise for a user who does not exist."""
    return Path(os.path.expanduser(path))


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a scratch path, file or folder, that becomes `target` only if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=target.parent))
    try:
        yield scratch / target.name
        try:
            os.replace(scratch / target.name, target)
        except OSError:
            # Another process finished the same folder first.
            if not ((scratch / target.name).is_dir() and target.is_dir()):
                raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def has_byte_order_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4).startswith((codecs.BOM_UTF8, *(mark for mark, _ in _BYTE_ORDER_MARKS)))


def decode_text(data: bytes, source: str) -> str:
    """Decode text as editors save it: UTF-8, or any Unicode with a mark, with any line ends."""
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), None)
    try:
        text = data.decode(encoding or "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise MTPError(f"{source}, line {line} is not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise MTPError(f"{source} is binary, or UTF-16 with no byte-order mark. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, max_megabytes: int) -> str:
    """Read a text file that a user wrote, refusing one past the size limit before reading it."""
    try:
        if path.stat().st_size > max_megabytes * 1_000_000:
            raise MTPError(f"{path} is over the limit of {max_megabytes} MB. Use a smaller file.")
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise MTPError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
