"""What the command line decides for the server. Nothing here is heavy to import."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    api_key: str | None = None
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    ignored_fields: tuple[str, ...] = ()

    slots: int = 4
    max_queue: int = 32
    prompt_cache_bytes: int | None = None

    # For a request that does not say.
    max_tokens: int | None = None
    thinking_budget: int | None = None
    template_options: dict[str, Any] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)
    engine: dict[str, Any] = field(default_factory=dict)
