"""Where a model's head is or may be, from names and headers alone. Nothing here downloads."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

from mlx_mtp.checkpoints import catalog
from mlx_mtp.checkpoints.head_files import SIDE_FILES, announces_head, head_names
from mlx_mtp.errors import MTPError
from mlx_mtp.files import read_text

CARD = "README.md"
SHIPPED = "the shipped head"
_MOST_BASE_MODELS = 3  # a merge may list dozens

NamesIn = Callable[[str], Iterable[str]]


class HeadPlace(NamedTuple):
    kind: str  # "side file", "shards", "companion", "base model", "same shape" or "shipped"
    where: str  # one of the model's files, a hub id, or SHIPPED
    files: tuple[str, ...] = ()  # those of the model's own that hold the head
    is_guess: bool = False  # only a probe can tell whether it suits the model


def own_places(
    config: dict[str, Any], files: Collection[str], names_in: NamesIn
) -> Iterator[HeadPlace]:
    """Each side file by itself, then the shards together."""
    # macOS leaves "._" companions beside files on other file systems.
    visible = sorted(name for name in files if not PurePosixPath(name).name.startswith("."))

    def matching(pattern: str) -> list[str]:
        return [name for name in visible if PurePosixPath("/", name).match(f"/{pattern}")]

    patterns = [*side_file_patterns(config), "*mtp*.safetensors"]
    beside = dict.fromkeys(name for pattern in patterns for name in matching(pattern))
    for name in beside:
        if head_names(config, list(names_in(name))):
            yield HeadPlace("side file", name, (name,))
    shards = matching("model*.safetensors") or matching("*.safetensors")
    file_of = {key: name for name in shards if name not in beside for key in names_in(name)}
    if holding := sorted({file_of[key] for key in head_names(config, file_of)}):
        yield HeadPlace("shards", holding[0], tuple(holding))


def other_places(source: str, config: dict[str, Any], card: str = "") -> list[HeadPlace]:
    """The companion that the model's name proves, else guesses: by base model, then by shape."""
    if repo := catalog.companion_head(source):
        return [HeadPlace("companion", repo)]
    shape = catalog.shape_of(config)
    if shape == catalog.SMALL_MODEL_SHAPE:
        is_named = catalog.model_name(catalog.SMALL_MODEL) in source
        return [HeadPlace("shipped", SHIPPED, is_guess=not is_named)]
    releases = catalog.RELEASES.get(shape, ())
    if not (releases or announces_head(config)):
        return []
    bases = [catalog.head_repo(base) or base for base in base_models(config, card)]
    kinds: dict[str | None, str] = {}
    for repo in (catalog.head_repo(source), *bases):
        kinds.setdefault(repo, "base model")
    for release in releases:
        kinds.setdefault(catalog.head_repo(release), "same shape")
    return [
        HeadPlace(kind, repo, is_guess=True)
        for repo, kind in kinds.items()
        if repo and repo != source
    ]


def base_models(config: dict[str, Any], card: str) -> list[str]:
    """The hub ids that the model says it was made from."""
    front_matter = re.match(r"\s*---\n(.*?)\n---", card, re.DOTALL)
    try:
        named = yaml.safe_load(front_matter[1])["base_model"] if front_matter else []
    except (yaml.YAMLError, ValueError, LookupError, TypeError, RecursionError):
        named = []
    names = [*(named if isinstance(named, list) else [named]), config.get("_name_or_path")]
    ids = [n for n in names if isinstance(n, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", n)]
    return ids[:_MOST_BASE_MODELS]


def side_file_patterns(config: dict[str, Any]) -> list[str]:
    """Where heads are kept beside a trunk. mlx-lm's download fetches none of these."""
    extra = config.get("mlx_lm_extra_tensors")
    named = extra.get("mtp_file") if isinstance(extra, dict) else None
    stays_inside = isinstance(named, str) and named[:1] not in ("/", "") and ".." not in named
    return [*([str(named)] if stays_inside else []), *SIDE_FILES]


def files_in(folder: Path) -> list[str]:
    """A folder's tensor files, to two folders down, named as in a repo's listing."""
    paths = (path for depth in range(3) for path in folder.glob("*/" * depth + "*.safetensors"))
    return [path.relative_to(folder).as_posix() for path in paths]


def read_card(folder: Path) -> str:
    try:
        return read_text(folder / CARD, max_megabytes=10)
    except MTPError:
        return ""
