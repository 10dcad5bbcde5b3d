"""The models to offer a user: those in the hub's cache, and those that we recommend."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from huggingface_hub import constants

from mlx_mtp.checkpoints import hub
from mlx_mtp.checkpoints.catalog import KNOWN_MODELS, SMALL_MODEL, SMALL_MODEL_GB, companion_head
from mlx_mtp.checkpoints.defaults import default_model
from mlx_mtp.checkpoints.head_files import find_in
from mlx_mtp.checkpoints.head_search import side_file_patterns
from mlx_mtp.checkpoints.tensors import weight_files
from mlx_mtp.checkpoints.trunks import read_config
from mlx_mtp.errors import MTPError


@dataclass(frozen=True)
class ListedModel:
    name: str
    source: str | None  # what to pass to `load_model`
    size_gb: float | None
    is_cached: bool
    has_head: bool
    fits: bool = True


def list_models() -> list[ListedModel]:
    """Cached models that we can run, then recommended ones. The network is not used."""
    cached = list(_cached_models())
    names = {model.name for model in cached}
    recommended = {SMALL_MODEL: SMALL_MODEL_GB}
    recommended |= {known.trunk: known.download_gb for known in reversed(KNOWN_MODELS)}
    return cached + [
        _listed(name, size_gb, is_cached=False, has_head=True)
        for name, size_gb in recommended.items()
        if name not in names
    ]


def _cached_models() -> Iterator[ListedModel]:
    for entry in sorted(Path(constants.HF_HUB_CACHE).glob("models--*")):
        name = entry.name.removeprefix("models--").replace("--", "/")
        try:
            if folder := hub.cached_snapshot(name):
                has_head = _has_head(name, folder, read_config(folder, name))
                size = sum(path.stat().st_size for path in weight_files(folder))
                yield _listed(name, size / 1e9, is_cached=True, has_head=has_head)
        except (MTPError, OSError, ValueError):
            continue  # a head, another kind of model, or a broken download


def _has_head(name: str, folder: Path, config: dict[str, Any]) -> bool:
    if name == SMALL_MODEL or companion_head(name):
        return True
    beside = [path for pattern in side_file_patterns(config) for path in folder.glob(pattern)]
    return find_in([*beside, *weight_files(folder)]) is not None


def _listed(name: str, size_gb: float | None, is_cached: bool, has_head: bool) -> ListedModel:
    # Only as the default does the small model get its 4-bit copy.
    source = None if name == SMALL_MODEL and default_model() == SMALL_MODEL else name
    needed_gb = next((known.least_memory_gb for known in KNOWN_MODELS if known.trunk == name), 0)
    memory = mx.device_info().get("memory_size")
    fits = memory is None or needed_gb <= int(memory) / 2**30
    return ListedModel(name, source, size_gb, is_cached, has_head, fits)
