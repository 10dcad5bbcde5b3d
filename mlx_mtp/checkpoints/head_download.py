"""From a path or a hub id to a head's files, downloading only those that hold the head."""

from collections.abc import Iterator
from functools import partial
from glob import escape
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import RepositoryNotFoundError

from mlx_mtp.checkpoints import catalog, gguf_qwen, hub
from mlx_mtp.checkpoints.gguf_file import SPLIT_PART, is_gguf, read_gguf
from mlx_mtp.checkpoints.head_files import SIDE_FILES, HeadFiles, find_in, head_names
from mlx_mtp.checkpoints.head_places import files_in, own_places
from mlx_mtp.checkpoints.tensors import INDEX, read_header, read_index, read_json
from mlx_mtp.errors import MTPError


class OutOfReachError(MTPError):
    """A download that failed or was put off, and may work later."""


def head_at(
    source: str, config: dict[str, Any], confirm: hub.ConfirmDownload | None
) -> tuple[HeadFiles | None, dict[str, Any]]:
    """The head for a model with this `config`, and the config that it was published with."""
    path = fetch_gguf(source, None, confirm) or hub.local_path(source)
    if path is not None and is_gguf(path):
        gguf = read_gguf(path)
        theirs = gguf_qwen.gguf_config(gguf)
        return gguf_qwen.GgufHead(path, (), "", {}) if gguf_qwen.head_names(gguf) else None, theirs
    if path is not None and path.is_file():
        return find_in([path]), {}
    folder = path or _cached(source, config) or _download(source, config, confirm)
    has_config = (folder / "config.json").exists()
    return _first_head(folder, config), read_json(folder / "config.json") if has_config else {}


def fetch_gguf(
    source: str, revision: str | None, confirm: hub.ConfirmDownload | None
) -> Path | None:
    """The file that `owner/repo/file.gguf` names on the hub. None for any other source."""
    if (named := hub.named_gguf(source)) is None:
        return None
    repo, file = named
    cached = try_to_load_from_cache(repo, file, revision=revision)
    if isinstance(cached, str) and not SPLIT_PART.search(file):
        return Path(cached)
    path = hub.download(repo, revision, [SPLIT_PART.sub("-*", escape(file))], confirm) / file
    if not path.exists():
        raise MTPError(f"{repo} has no file {file}. Check the name on the repo's page.")
    return path


def names_in(folder: Path, file: str) -> list[str]:
    return read_header(folder / file)[0]


def _first_head(folder: Path, config: dict[str, Any]) -> HeadFiles | None:
    place = next(own_places(config, files_in(folder), partial(names_in, folder)), None)
    if place is None or place.kind == "shards":
        missing = [file for file in _head_shards(folder, config) if not (folder / file).exists()]
        # Some conversions keep the original's index, whose files were never theirs.
        if missing and any((folder / file).exists() for file in set(read_index(folder).values())):
            raise MTPError(f"The weights file {folder / missing[0]} is missing. Download it again.")
    return find_in([folder / file for file in place.files]) if place else None


def _head_shards(folder: Path, config: dict[str, Any]) -> list[str]:
    file_of = read_index(folder)
    files = {file_of[name] for name in head_names(config, file_of)}
    return sorted(file for file in files if file.endswith(".safetensors"))


def _cached(repo: str, config: dict[str, Any]) -> Path | None:
    """The hub's client would not count a snapshot that has only the head's shards."""
    for folder in _snapshots(repo):
        try:
            if _first_head(folder, config):
                return folder
        except MTPError:
            continue
    return None


def _snapshots(repo: str) -> Iterator[Path]:
    for revision in filter(None, ("main", catalog.PINNED_REVISIONS.get(repo))):
        for file in ("config.json", "model.safetensors", "mtp.safetensors"):
            if isinstance(path := try_to_load_from_cache(repo, file, revision=revision), str):
                yield Path(path).parent
                break


def _download(repo: str, config: dict[str, Any], confirm: hub.ConfirmDownload | None) -> Path:
    """The shards that the index names, else side files, else all that a repo with no index has."""
    try:
        revision = hub.pinned_revision(repo)
        folder = hub.download(repo, revision, ["config.json", INDEX], quiet=True)
        shards = [escape(file) for file in _head_shards(folder, config)]
        everything = [] if (folder / INDEX).exists() else ["*.safetensors"]
        for patterns in filter(None, (shards, [*SIDE_FILES, "*mtp*.safetensors"], everything)):
            folder = hub.download(repo, revision, patterns, confirm)
            if _first_head(folder, config):
                break
    except MTPError as error:
        if error.__context__ is None or isinstance(error.__context__, RepositoryNotFoundError):
            raise
        raise OutOfReachError(str(error)) from None
    return folder
