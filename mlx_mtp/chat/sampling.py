"""From sampling settings by name to the options of `stream_generate`."""

from collections.abc import Mapping
from typing import Any

from mlx_mtp.engine.sampling import PENALTY_WINDOW, make_logits_processors, make_sampler

_SAMPLER_SETTINGS = ("temp", "top_p", "top_k", "min_p", "seed")
_PENALTIES = ("repetition", "presence", "frequency")


def sampling_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` has the names of the command line's flags, such as temp and presence_penalty."""
    filters = {name: settings[name] for name in _SAMPLER_SETTINGS if name in settings}
    penalties: dict[str, Any] = {}
    for kind in _PENALTIES:
        penalties[f"{kind}_penalty"] = settings.get(f"{kind}_penalty")
        penalties[f"{kind}_context_size"] = settings.get("penalty_window", PENALTY_WINDOW)
    return {
        "sampler": make_sampler(**filters),
        "logits_processors": make_logits_processors(settings.get("logit_bias"), **penalties),
    }
