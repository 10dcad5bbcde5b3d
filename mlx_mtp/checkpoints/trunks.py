"""From a model folder to a trunk. mlx-lm supplies the config classes and tensor renaming."""

import importlib
import json
from collections import Counter
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_mtp.checkpoints.adapters import apply_adapter
from mlx_mtp.checkpoints.assistant import is_assistant
from mlx_mtp.checkpoints.experts import stack_experts
from mlx_mtp.checkpoints.formats import format_of, to_mlx
from mlx_mtp.checkpoints.head_files import trunk_names
from mlx_mtp.checkpoints.stock import check_stock, is_stock
from mlx_mtp.checkpoints.tensors import read_json, read_tensors, weight_files
from mlx_mtp.errors import MTPError, first_line
from mlx_mtp.kernels.interface import Kernels
from mlx_mtp.models.families import FAMILIES
from mlx_mtp.models.trunk import Trunk
from mlx_mtp.models.weights import Weights, WeightsError

# Where NVIDIA's exports say how they are quantized.
MODELOPT_FILE = "hf_quant_config.json"


def read_config(folder: Path, name: str) -> dict[str, Any]:
    """The folder's config, if it describes a model that we can run."""
    if not (folder / "config.json").exists():
        raise MTPError(f"{name} has no config.json. Use an MLX or safetensors checkpoint.")
    config = read_json(folder / "config.json")
    if "quantization_config" not in config and (folder / MODELOPT_FILE).exists():
        exported = read_json(folder / MODELOPT_FILE)
        config["quantization_config"] = {"quant_method": "modelopt", **exported}
    kind = str(config.get("model_type"))
    if kind == "qwen3_5_mtp":
        # Whole models carry this type too, so the tensors decide.
        if not any("embed_tokens" in key for key in read_tensors(weight_files(folder))):
            raise MTPError(f"{name} is an MTP head, not a model. Pass it as --head instead.")
        is_sparse = config.get("text_config", config).get("num_experts")
        kind = config["model_type"] = "qwen3_5_moe" if is_sparse else "qwen3_5"
    check_supported(config, name)
    return config


def check_supported(config: dict[str, Any], name: str) -> None:
    kind = str(config.get("model_type"))
    if is_assistant(config):
        raise MTPError(f"{name} is Gemma 4's assistant, not a model. Pass it as --head instead.")
    if is_stock(config) and kind != "qwen3_5_mtp":
        check_stock(config, name)
    else:
        format_of(config, name)


def stock_model(config: dict[str, Any], name: str) -> tuple[type[Trunk], Any]:
    """The model's family, and mlx-lm's model for it, whose arrays are never evaluated."""
    module_name, family = FAMILIES[config["model_type"]]
    module = importlib.import_module(f"mlx_lm.models.{module_name}")
    try:
        return family, module.Model(module.ModelArgs.from_dict(as_mlx_lm_reads(config)))
    except (TypeError, ValueError, LookupError, ArithmeticError, AssertionError) as error:
        raise MTPError(
            f"The config.json of {name} is not usable ({first_line(error)}). Download it again."
        ) from None


def trunk_tensors(
    stock: Any, config: dict[str, Any], tensors: dict[str, mx.array]
) -> dict[str, mx.array]:
    """The checkpoint without its head, as mlx-lm's own conversion would hold it."""
    own = stack_experts(to_mlx({key: tensors[key] for key in trunk_names(config, tensors)}))
    try:
        return FAMILIES[config["model_type"]][1].sanitize(stock, own)
    except (ValueError, LookupError) as error:
        raise WeightsError(f"its tensors do not fit its config ({first_line(error)})") from None


def build_trunk(
    config: dict[str, Any],
    tensors: dict[str, mx.array],
    kernels: Kernels,
    name: str,
    adapter: Path | None = None,
) -> Trunk:
    """A trunk whose arrays are still lazy. `tensors` is emptied, so that they can be freed."""
    family, stock = stock_model(config, name)
    try:
        own = trunk_tensors(stock, config, tensors)
        tensors.clear()
        if adapter is not None:
            own = apply_adapter(stock, own, adapter)
        if getattr(getattr(stock, "language_model", stock).args, "tie_word_embeddings", False):
            own = {key: value for key, value in own.items() if "lm_head" not in key.split(".")}
        weights = Weights(own, kernels, _float_type(own))
        trunk = family.from_stock(stock, weights)
        weights.check_all_taken()
    except WeightsError as error:
        raise MTPError(
            f"Cannot load {name}: {error}. Download it again, or use another conversion."
        ) from None
    return trunk


def as_mlx_lm_reads(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 tags infinities, and nests RoPE settings that mlx-lm mostly reads flat."""
    config = json.loads(json.dumps(config), object_hook=_untagged)
    nested = config.get("rope_parameters")
    if not nested or "rope_theta" not in nested:
        return config
    flat = {key: nested[key] for key in ("rope_theta", "partial_rotary_factor") if key in nested}
    flat["rope_scaling"] = nested
    return {**config, **{key: value for key, value in flat.items() if not config.get(key)}}


def _untagged(value: dict[str, Any]) -> object:
    return float(value["__float__"]) if "__float__" in value else value


def _float_type(tensors: dict[str, mx.array]) -> mx.Dtype:
    sizes: Counter[mx.Dtype] = Counter()
    for tensor in tensors.values():
        if mx.issubdtype(tensor.dtype, mx.floating):
            sizes[tensor.dtype] += tensor.size
    if not sizes:
        raise WeightsError("its files hold no model weights")
    return sizes.most_common(1)[0][0]
