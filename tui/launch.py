"""What the chat is started with."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlx_mtp.tui.storage.places import data_dir


@dataclass(frozen=True)
class ModelChoice:
    """`options` are `load_model`'s. A `source` of None is this machine's default."""

    source: str | None = None
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Launch:
    model: ModelChoice | None = None  # None takes the one last picked
    kernels: str = "auto"
    asks_before_download: bool = True
    overrides: dict[str, Any] = field(default_factory=dict)  # of `Settings`
    memory: dict[str, Any] = field(default_factory=dict)  # `load_model`'s, for every model
    draft_model: str | None = None
    answer_options: dict[str, Any] = field(default_factory=dict)  # `stream_generate`'s
    logit_bias: dict[int, float] | None = None
    folder: Path = field(default_factory=data_dir)
