"""Keeps compiled files on disk, apart for each version of the simulator and its compiler."""

import functools
import hashlib
import importlib.metadata
import os
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

PACKAGE = Path(__file__).parent


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


@functools.cache
def simulator_version() -> str:
    files = sorted(path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".h", ".c"))
    sources = [path.read_bytes() for path in files if not path.name.startswith("test_")]
    compiler = f"{importlib.metadata.version('ziglang')} {platform.machine()}"
    return digest(b"\0".join([compiler.encode(), *sources]))


def cache_folder() -> Path:
    root = os.environ.get("METAL_SIM_CACHE") or platformdirs.user_cache_path("mlx-mtp-metal-sim")
    return Path(root).absolute() / simulator_version()


def cached(name: str, build: Callable[[Path], object]) -> Path:
    """The cached file of this name. If it is missing, `build` writes it to the path it is given.

    That path is in a scratch folder, and the file is then renamed into place, so that another
    process never sees half of it.
    """
    path = cache_folder() / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch) / name
            build(draft)
            draft.replace(path)
    return path
