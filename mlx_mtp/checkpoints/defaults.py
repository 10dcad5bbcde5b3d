"""What a user gets without asking: the model, and its sampling settings."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_mtp.checkpoints.catalog import KNOWN_MODELS, SMALL_MODEL
from mlx_mtp.checkpoints.hub import cached_snapshot
from mlx_mtp.checkpoints.tensors import read_json
from mlx_mtp.errors import MTPError

_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}


def default_model() -> str:
    if not mx.metal.is_available():
        return SMALL_MODEL
    memory_gb = int(mx.device_info()["memory_size"]) / 2**30
    return best_mac_model(memory_gb, lambda repo: cached_snapshot(repo) is not None)


def best_mac_model(memory_gb: float, is_cached: Callable[[str], bool]) -> str:
    """The best cached model that fits, else the best default that fits."""
    fitting = [known for known in KNOWN_MODELS if known.least_memory_gb <= memory_gb]
    cached = [known for known in fitting if is_cached(known.trunk)]
    return (cached or [known for known in fitting if known.is_default])[0].trunk


def read_generation_config(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    return read_json(path) if path.exists() else {}


def configured_sampling(generation_config: dict[str, Any]) -> dict[str, float]:
    """The config's sampling settings under our names; empty when it says nothing of sampling."""
    settings = {
        ours: generation_config[theirs]
        for theirs, ours in _SAMPLING_KEYS.items()
        if generation_config.get(theirs) is not None
    }
    for name, value in settings.items():
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise MTPError(f"The model's generation_config.json sets {name} to {value!r}. Fix it.")
    if generation_config.get("do_sample") is False:
        penalties = {key: value for key, value in settings.items() if key.endswith("penalty")}
        return {**penalties, "temp": 0.0}
    if generation_config.get("do_sample"):
        settings.setdefault("temp", 1.0)
    if "top_k" in settings:
        settings["top_k"] = max(int(settings["top_k"]), 0)  # vLLM writes -1 for "off"
    return settings


def eos_ids(config: dict[str, Any], generation_config: dict[str, Any]) -> list[int]:
    """Every id that any config calls the end. The tokenizer adds its own."""
    ids: set[object] = set()
    for source in (config, config.get("text_config") or {}, generation_config):
        value = source.get("eos_token_id")
        ids.update(value if isinstance(value, list) else [value])
    return sorted(token for token in ids if isinstance(token, int))
