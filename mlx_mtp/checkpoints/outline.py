"""A hub repo's configs and headers as a local folder, so that the code that loads can judge it.

Each weights file has its real header and size. The rest is a hole, which takes no disk space.
"""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from huggingface_hub.utils import filter_repo_objects

from mlx_mtp.checkpoints import hub
from mlx_mtp.checkpoints.gguf_file import SPLIT_PART
from mlx_mtp.checkpoints.head_places import CARD, side_file_patterns
from mlx_mtp.checkpoints.tensors import CURE, INDEX, MOST_HEADER_BYTES, read_json
from mlx_mtp.checkpoints.trunks import MODELOPT_FILE
from mlx_mtp.errors import MTPError

_CONFIGS = ("config.json", "generation_config.json", MODELOPT_FILE, INDEX, CARD)
_USUAL_HEADER_BYTES = 2**17
# A GGUF does not state its header's length. Qwen's, with the vocabulary, is about 11 MB.
_GGUF_HEADER_BYTES, _LATER_PART_BYTES = 32 * 2**20, 2**20
_READERS = 8


@contextmanager
def hub_outline(repo: str, revision: str | None, gguf: str = "") -> Iterator[tuple[Path, str]]:
    """Yields the folder and any GGUF file's name: the one asked for, or a repo's only one."""
    sizes = hub.remote_files(repo, revision)
    sizes = {n: size for n, size in sizes.items() if n[0] != "/" and ".." not in n.split("/")}
    if not gguf and not any(name.endswith(".safetensors") for name in sizes):
        gguf = _only_gguf(repo, sizes)
    with tempfile.TemporaryDirectory(prefix="mlx-mtp-") as scratch:
        folder = Path(scratch)
        copy = partial(_copy_start, repo, revision, folder, sizes)
        if not gguf:
            patterns = [*hub.MODEL_FILES, *_CONFIGS]
            if "config.json" in sizes:
                copy("config.json")
                patterns += side_file_patterns(_config_or_nothing(folder))
            names = set(filter_repo_objects(sizes, allow_patterns=patterns)) - {"config.json"}
        elif gguf in sizes:
            names = {n for n in sizes if SPLIT_PART.sub("", n) == SPLIT_PART.sub("", gguf)}
        else:
            raise MTPError(f"{repo} has no file {gguf}. Check the name on the repo's page.")
        with ThreadPoolExecutor(_READERS) as readers:
            list(readers.map(copy, names))
        try:
            yield folder, gguf
        except MTPError as error:
            raise type(error)(as_on_the_hub(str(error), folder, repo)) from None


def as_on_the_hub(message: str, folder: Path, repo: str) -> str:
    """A message about an outline's file, turned into one about the repo's."""
    return message.replace(str(folder), repo).replace(CURE, "Use another upload of it.")


def _config_or_nothing(folder: Path) -> dict[str, object]:
    try:
        return read_json(folder / "config.json")
    except MTPError:
        return {}  # whoever reads the folder reports it


def _only_gguf(repo: str, sizes: dict[str, int]) -> str:
    found = sorted(name for name in sizes if name.lower().endswith(".gguf") and _is_first(name))
    if len(found) > 1:
        raise MTPError(
            f"{repo} has {len(found)} GGUF files. Name one, such as "
            f"{repo}/{next((name for name in found if 'Q8_0' in name), found[0])}."
        )
    return found[0] if found else ""


def _is_first(name: str) -> bool:
    part = SPLIT_PART.search(name)
    return part is None or part[0] == "-00001"


def _copy_start(
    repo: str, revision: str | None, folder: Path, sizes: dict[str, int], name: str
) -> None:
    def read(count: int) -> bytes:
        count = min(count, sizes[name])
        return hub.read_start(repo, revision, name, count) if count else b""

    start = b""
    if name in _CONFIGS and sizes[name] <= MOST_HEADER_BYTES:
        start = read(sizes[name])
    elif name.lower().endswith(".gguf"):
        start = read(_GGUF_HEADER_BYTES if _is_first(name) else _LATER_PART_BYTES)
    elif name.endswith(".safetensors"):
        start = read(_USUAL_HEADER_BYTES)
        length = int.from_bytes(start[:8], "little")
        if len(start) < 8 + length <= min(8 + MOST_HEADER_BYTES, sizes[name]):
            start = read(8 + length)
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    with (folder / name).open("wb") as file:
        file.write(start)
        file.truncate(sizes[name])
