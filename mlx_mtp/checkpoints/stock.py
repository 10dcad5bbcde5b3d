"""Loading a model outside our families, with mlx-lm's own loader."""

import contextlib
import copy
import io
import textwrap
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm import utils

from mlx_mtp.errors import MTPError, first_line, notify
from mlx_mtp.models.families import FAMILIES
from mlx_mtp.models.stock import StockTrunk

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "block_size")


def is_stock(config: dict[str, Any]) -> bool:
    return str(config.get("model_type")) not in FAMILIES


def check_stock(config: dict[str, Any], name: str) -> None:
    """Raise unless mlx-lm's own code runs this kind of model."""
    if config.get("model_file") is not None:
        raise MTPError(
            f"{name} needs its own code (model_file in its config.json), which mlx-mtp never runs. "
            "Use a model that mlx-lm runs without trust_remote_code."
        )
    try:
        # One of mlx-lm's modules prints and exits when a package that it needs is missing.
        with contextlib.redirect_stdout(io.StringIO()):
            utils._get_classes(config)
    except (TypeError, ValueError, LookupError, AttributeError, SystemExit):
        raise MTPError(
            f"{name} is a {str(config.get('model_type'))!r} model, which neither mlx-mtp nor the "
            "installed mlx-lm runs. Use another model, or upgrade both."
        ) from None


def load_stock(
    folder: Path, config: dict[str, Any], name: str, adapter: Path | None = None
) -> StockTrunk:
    """A trunk whose arrays are still lazy."""
    try:
        model, _ = utils.load_model(folder, lazy=True, trust_remote_code=False)
        trunk = StockTrunk(model, _context_length(config))
    except Exception as error:  # each model has its own ways to reject a config or a tensor
        # The tensors that it missed or could not place are listed a line each.
        gist = textwrap.shorten(str(error), 160, placeholder=" ...") or first_line(error)
        raise MTPError(
            f"mlx-lm cannot load {name} ({gist}). Use an MLX conversion that mlx-lm runs."
        ) from None
    if adapter is not None:
        try:
            utils.load_adapters(model, str(adapter)).eval()
        except (OSError, ValueError, RuntimeError, LookupError, AttributeError) as error:
            raise MTPError(
                f"Cannot apply the adapter in {adapter} ({first_line(error)}). "
                "Pass the folder that mlx_lm.lora wrote for this model."
            ) from None
    notify(f"{name} is a {config['model_type']!r} model. {what_stock_means(trunk)}")
    return trunk


def empty_stock(config: dict[str, Any], name: str) -> StockTrunk:
    """A trunk from the config alone, for its caches' sizes. Its weights are never computed."""
    model_class, args_class = utils._get_classes(config)
    try:
        model = model_class(args_class.from_dict(copy.deepcopy(config)))
        is_wide = (config.get("dtype") or config.get("torch_dtype")) in ("float32", None)
        model.set_dtype(mx.float32 if is_wide else mx.bfloat16)
        return StockTrunk(model, _context_length(config))
    except Exception as error:
        raise MTPError(
            f"The config.json of {name} is not usable ({first_line(error)}). Download it again."
        ) from None


def what_stock_means(trunk: StockTrunk) -> str:
    if not trunk.can_draft:
        return "Stock MLX runs it, at depth 0, since its recurrent state cannot undo a wrong draft."
    return (
        "Stock MLX runs it, whatever --kernels says, so tokens may vary with depth. It takes no "
        "MTP head: drafts come from --draft-model or --drafter ngram."
    )


def _context_length(config: dict[str, Any]) -> int | None:
    text = config.get("text_config") or config
    length = next((text[key] for key in _LENGTH_KEYS if isinstance(text.get(key), int)), None)
    scaling = text.get("rope_scaling")
    if length and isinstance(scaling, dict) and scaling.get("factor"):
        # A scaled RoPE is often added to a config with the old limit left in.
        original = scaling.get("original_max_position_embeddings") or length
        return max(length, int(original * scaling["factor"]))
    return length
