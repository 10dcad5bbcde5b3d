"""Loading a model: its files, trunk, head and tokenizer."""

import hashlib
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm import tokenizer_utils

from mlx_mtp.cache.plan import MemoryPlan
from mlx_mtp.checkpoints import hub
from mlx_mtp.checkpoints.arrays import materialize
from mlx_mtp.checkpoints.catalog import SMALL_MODEL
from mlx_mtp.checkpoints.defaults import (
    configured_sampling,
    default_model,
    eos_ids,
    read_generation_config,
)
from mlx_mtp.checkpoints.experience_file import experience_path, read_experience, write_experience
from mlx_mtp.checkpoints.head_files import fingerprint
from mlx_mtp.checkpoints.head_norms import CONVENTIONS
from mlx_mtp.checkpoints.head_search import HeadSearch, side_file_patterns
from mlx_mtp.checkpoints.quantized_copy import quantized_copy
from mlx_mtp.checkpoints.tensors import read_json, read_tensors, weight_files
from mlx_mtp.checkpoints.trunks import build_trunk, check_supported, read_config
from mlx_mtp.drafters.interface import Drafter
from mlx_mtp.drafters.mtp import MTPDrafter
from mlx_mtp.engine.device import warn_if_tight, wired_memory
from mlx_mtp.engine.policy import Experience
from mlx_mtp.engine.sampling import check_number
from mlx_mtp.errors import ContextError, MTPError, first_line
from mlx_mtp.files import has_byte_order_mark, user_path
from mlx_mtp.kernels.select import select_kernels
from mlx_mtp.models.batch import Batch
from mlx_mtp.models.trunk import Trunk


@dataclass(frozen=True)
class Model:
    """What `load` returns. Pass it to `generate`; its fields are not part of the public API."""

    name: str
    folder: Path
    trunk: Trunk = field(repr=False)
    drafter: Drafter | None = field(default=None, repr=False)
    configured_sampling: dict[str, float] = field(default_factory=dict, repr=False)
    experience: Experience = field(default_factory=Experience, repr=False)
    experience_path: Path | None = field(default=None, repr=False)
    # Changes with the weights, the config, the adapter, the head or the kernels.
    identity: str = field(default="", repr=False)
    plan: MemoryPlan = field(default_factory=MemoryPlan, repr=False)
    max_context: int | None = field(default=None, repr=False)
    wire_memory: bool = field(default=True, repr=False)

    @property
    def prompt_cache_budget(self) -> int:
        return self.plan.prompt_cache_budget

    def context_limit(self, kv_bits: int | None = None, drafting: bool = True) -> int:
        """The most tokens, prompt and answer together."""
        limits = (self.trunk.context_length, self.max_context, self.plan.ceiling(kv_bits, drafting))
        return min(limit or sys.maxsize for limit in limits)

    def room_after(
        self, prompt_length: int, kv_bits: int | None = None, drafting: bool = True
    ) -> int:
        """The most tokens that an answer to the prompt can have."""
        limit = self.context_limit(kv_bits, drafting)
        if prompt_length >= limit:
            raise ContextError(
                f"The prompt has {prompt_length:,} tokens, and the model's context holds "
                f"{limit:,}, the answer included. Shorten the prompt."
            )
        return limit - prompt_length

    def save_experience(self) -> None:
        if self.experience_path is not None:
            write_experience(self.experience_path, self.experience)

    def default_sampling(self, thinking: bool) -> dict[str, float]:
        """The generation config's settings, over the publisher's if it sets no temperature."""
        if "temp" in self.configured_sampling:
            return dict(self.configured_sampling)
        return {**self.trunk.published_sampling.get(thinking, {}), **self.configured_sampling}


def load_model(
    source: str | None,
    *,
    head: str | bool = True,
    head_norms: str = "auto",
    kernels: str = "auto",
    adapter_path: str | None = None,
    revision: str | None = None,
    tokenizer_config: dict[str, Any] | None = None,
    confirm: hub.ConfirmDownload | None = None,
    max_context: int | None = None,
    ignore_memory_limit: bool = False,
    wire_memory: bool = True,
) -> tuple[Model, Any]:
    """`head` is a path or hub id, True to search for one, or False to load none."""
    if head_norms not in CONVENTIONS:
        raise MTPError(f"head_norms must be one of {', '.join(CONVENTIONS)}, not {head_norms!r}.")
    if max_context is not None:
        check_number("max_context", max_context, 2, sys.maxsize, whole=True)
    tokenizer_config = {"trust_remote_code": False, **(tokenizer_config or {})}
    name = default_model() if source is None else source
    if source is None and revision is None and not hub.cached_snapshot(name):
        revision = hub.pinned_revision(name)
    folder = _find_model(name, revision, confirm)
    if source is None and name == SMALL_MODEL:
        folder = quantized_copy(folder, name)

    config = read_config(folder, name)
    generation_config = read_generation_config(folder)
    tensors = read_tensors(weight_files(folder))
    tokenizer = _load_tokenizer(folder, name, tokenizer_config, eos_ids(config, generation_config))
    adapter = None if adapter_path is None else user_path(adapter_path)
    trunk = build_trunk(config, tensors, select_kernels(kernels), name, adapter)

    search = HeadSearch(trunk, name, folder, config, head_norms, confirm)
    found = search.load_named(head) if isinstance(head, str) else head and search.load_any()
    drafter = MTPDrafter(trunk, found) if found else None
    size = materialize([trunk, drafter])
    warn_if_tight(size)
    with wired_memory.raised(wire_memory):
        trunk.kernels.prepare(lambda: _rehearse(trunk, drafter))
    model = Model(name, folder, trunk, drafter, configured_sampling(generation_config))
    files = [*weight_files(folder), *(sorted(adapter.glob("*")) if adapter else [])]
    stamps = [(path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    parts = (config, stamps, drafter and fingerprint(drafter.head.norm), size, trunk.kernels.name)
    identity = hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
    model = replace(model, identity=identity, max_context=max_context, wire_memory=wire_memory)
    if drafter is not None:
        weights = (fingerprint(trunk.norm), fingerprint(drafter.head.norm), size)
        path = experience_path(weights, trunk.kernels.name)
        model = replace(model, experience=read_experience(path), experience_path=path)
    return model, tokenizer


def _rehearse(trunk: Trunk, drafter: MTPDrafter | None) -> list[mx.array]:
    token = mx.zeros(1, mx.uint32)
    hidden = trunk(token, Batch(trunk.kernels, [trunk.make_cache()], [1]))
    if drafter is None:
        return [trunk.logits(hidden)]
    batch = Batch(trunk.kernels, [drafter.head.make_cache()], [1])
    return [trunk.logits(hidden), drafter.logits(drafter.run(token, hidden, batch))]


def _find_model(source: str, revision: str | None, confirm: hub.ConfirmDownload | None) -> Path:
    if path := hub.local_path(source):
        if revision is not None:
            raise MTPError(f"{source} is a local folder and has no revisions. Leave revision out.")
        if not path.is_dir():
            raise MTPError(f"{source} is a file. Pass the model's folder, which holds config.json.")
        return path
    if folder := hub.cached_snapshot(source, revision):
        return folder
    # The config comes first, so that a model we cannot run is refused before its weights arrive.
    folder = hub.download(source, revision, ["config.json"], quiet=True)
    if not (folder / "config.json").exists():
        raise MTPError(f"{source} has no config.json. Use an MLX or safetensors checkpoint.")
    config = read_json(folder / "config.json")
    check_supported(config, source)
    return hub.download(source, revision, [*hub.MODEL_FILES, *side_file_patterns(config)], confirm)


def _load_tokenizer(folder: Path, name: str, settings: dict[str, Any], eos: list[int]) -> Any:
    # transformers would build an empty tokenizer from the config alone.
    if not any(any(folder.glob(pattern)) for pattern in ("tokenizer.*", "vocab.*", "*.tiktoken")):
        raise MTPError(f"{name} has no tokenizer.json. Copy it from the original model.")
    try:
        return tokenizer_utils.load(folder, settings, eos_token_ids=eos)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        if marked := next(filter(has_byte_order_mark, sorted(folder.glob("*.json"))), None):
            raise MTPError(
                f"{marked} starts with a byte-order mark, which transformers cannot read. "
                "Save it as plain UTF-8."
            ) from None
        raise MTPError(
            f"Cannot read the tokenizer in {folder} ({first_line(error)}). "
            "Download the model again."
        ) from None
