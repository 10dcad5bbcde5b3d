"""Finding and reading the assistant of a Gemma 4 model, which is a repo of its own."""

import re
from pathlib import Path
from typing import Any

from mlx_mtp.checkpoints import hub
from mlx_mtp.checkpoints.tensors import read_json, read_tensors, weight_files
from mlx_mtp.errors import MTPError, first_line, notify
from mlx_mtp.models.gemma4 import Gemma4
from mlx_mtp.models.gemma4_assistant import Assistant
from mlx_mtp.models.weights import Weights, WeightsError

# Each release has a hidden size of its own, so conversions, fine-tunes and renamed folders match.
_VOCAB_SIZE = 262144
_BY_HIDDEN_SIZE = {
    1536: "mlx-community/gemma-4-E2B-it-assistant-bf16",
    2560: "mlx-community/gemma-4-E4B-it-assistant-bf16",
    3840: "google/gemma-4-12B-it-assistant",
    2816: "mlx-community/gemma-4-26B-A4B-it-assistant-bf16",
    5376: "mlx-community/gemma-4-31B-it-assistant-bf16",
}
# A release's name with no "-it", and then only words that describe a conversion.
_PRETRAINED = re.compile(
    r"gemma-4-e?\d+b(-a\d+b)?(-(mlx|\dbit|bf16|mxfp\d|nvfp4))*(/snapshots/\w+)?/?$", re.IGNORECASE
)


def is_assistant(config: dict[str, Any]) -> bool:
    return config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant")


def assistant_repo(trunk: Gemma4, source: str) -> str | None:
    """The assistants were trained for the instruction-tuned models, not the pretrained ones."""
    if trunk.vocab_size != _VOCAB_SIZE or _PRETRAINED.search(source):
        return None
    return _BY_HIDDEN_SIZE.get(trunk.hidden_size)


def find_assistant(
    trunk: Gemma4, source: str, head: str | None, confirm: hub.ConfirmDownload | None = None
) -> Assistant | None:
    """The one that `head` names, or an error. Without `head`, the published one, or a notice."""
    repo = assistant_repo(trunk, source)
    cure = f"Pass {repo or 'a Gemma 4 assistant of its size'}, or a copy of it, with --head."

    def load(name: str) -> Assistant:
        try:
            return read_assistant(trunk, _folder(name, confirm))
        except WeightsError as error:
            raise MTPError(f"{name} is no assistant for {source}: {error}. {cure}") from None

    if head is not None:
        return load(head)
    try:
        if repo is not None:
            return load(repo)
    except MTPError as error:
        notify(f"Skipping the assistant. {error}")
    notify(f"No assistant for {source}, so generation runs without one. {cure}")
    return None


def read_assistant(trunk: Gemma4, folder: Path, quantize: bool = True) -> Assistant:
    """An assistant whose arrays are still lazy. Plain matrices are quantized, as a head's are."""
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    if not is_assistant(config):
        raise WeightsError("it has no config.json with the model_type gemma4_assistant")
    # Those with ordered embeddings are so narrow that fewer bits would save next to nothing.
    bits = 8 if config.get("use_ordered_embeddings") else 4
    tensors = read_tensors(weight_files(folder))
    weights = Weights(tensors, trunk.kernels, trunk.dtype, bits if quantize else 0)
    try:
        assistant = Assistant(trunk, config, weights)
    except MTPError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise WeightsError(f"its config.json is not usable ({first_line(error)})") from None
    weights.check_all_taken()
    return assistant


def _folder(name: str, confirm: hub.ConfirmDownload | None) -> Path:
    if path := hub.local_path(name):
        return path if path.is_dir() else path.parent
    if folder := hub.cached_snapshot(name):
        return folder
    # The config comes first, so that a wrong repo is refused before its weights arrive.
    folder = hub.download(name, None, ["config.json"], quiet=True)
    config = folder / "config.json"
    if config.exists() and is_assistant(read_json(config)):
        return hub.download(name, None, hub.MODEL_FILES, confirm)
    return folder
