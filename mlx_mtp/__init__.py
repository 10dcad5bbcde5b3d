"""Multi-token-prediction decoding on MLX, in the shape of mlx-lm's API."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = [
    "Chat",
    "MTPError",
    "PromptCache",
    "Response",
    "Stats",
    "generate",
    "load",
    "make_logits_processors",
    "make_prompt_cache",
    "make_sampler",
    "stream_generate",
]

if TYPE_CHECKING:
    from mlx_mtp.api import (
        MTPError,
        PromptCache,
        Response,
        Stats,
        generate,
        load,
        make_logits_processors,
        make_prompt_cache,
        make_sampler,
        stream_generate,
    )
    from mlx_mtp.chat.conversation import Chat


def __getattr__(name: str) -> Any:
    # Lazy, since importing mlx-lm takes seconds and `mlx-mtp --help` should not wait for it.
    if name in __all__:
        module = "mlx_mtp.chat.conversation" if name == "Chat" else "mlx_mtp.api"
        return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'mlx_mtp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
