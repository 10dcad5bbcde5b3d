"""From a model folder to a trunk. mlx-lm supplies the config classes and tensor renaming."""

import importlib
from collections import Counter
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_mtp.checkpoints.adapters import apply_adapter
from mlx_mtp.checkpoints.experts import stack_experts
from mlx_mtp.checkpoints.head_files import trunk_names
from mlx_mtp.checkpoints.tensors import read_json, read_tensors, weight_files
from mlx_mtp.errors import MTPError, first_line
from mlx_mtp.kernels.interface import Kernels
from mlx_mtp.models.families import FAMILIES
from mlx_mtp.models.trunk import Trunk
from mlx_mtp.models.weights import Weights, WeightsError


def read_config(folder: Path, name: str) -> dict[str, Any]:
    """The folder's config, if it describes a model that we can run."""
    if not (folder / "config.json").exists():
        raise MTPError(f"{name} has no config.json. Use an MLX or safetensors checkpoint.")
    config = read_json(folder / "config.json")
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
    if kind not in FAMILIES and kind != "qwen3_5_mtp":
        raise MTPError(
            f"{name} is a {kind!r} model, which mlx-mtp does not run. "
            "Use Qwen3.5, 3.6 or 3.8, or a Llama, Mistral, Qwen2 or Qwen3 model."
        )
    method = (config.get("quantization_config") or {}).get("quant_method")
    if method and "quantization" not in config:
        raise MTPError(
            f"{name} is quantized with {method}, which mlx-mtp does not read. "
            "Use an MLX conversion of it, such as mlx-community's."
        )


def build_trunk(
    config: dict[str, Any],
    tensors: dict[str, mx.array],
    kernels: Kernels,
    name: str,
    adapter: Path | None = None,
) -> Trunk:
    """A trunk whose arrays are still lazy. `tensors` is emptied, so that they can be freed."""
    module_name, family = FAMILIES[config["model_type"]]
    module = importlib.import_module(f"mlx_lm.models.{module_name}")
    try:
        stock = module.Model(module.ModelArgs.from_dict(_with_flat_rope(config)))
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise MTPError(
            f"The config.json of {name} is not usable ({first_line(error)}). Download it again."
        ) from None

    try:
        own = {key: tensors[key] for key in trunk_names(config, tensors)}
        tensors.clear()
        own = family.sanitize(stock, stack_experts(own))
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


def _with_flat_rope(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 nests the RoPE settings, and mlx-lm's Llama and Qwen2 read only flat ones."""
    nested = config.get("rope_parameters")
    if not nested or "rope_theta" not in nested:
        return config
    flat = {"rope_theta": nested["rope_theta"], "rope_scaling": nested}
    return {**config, **{key: value for key, value in flat.items() if not config.get(key)}}


def _float_type(tensors: dict[str, mx.array]) -> mx.Dtype:
    sizes: Counter[mx.Dtype] = Counter()
    for tensor in tensors.values():
        if mx.issubdtype(tensor.dtype, mx.floating):
            sizes[tensor.dtype] += tensor.size
    if not sizes:
        raise WeightsError("its files hold no model weights")
    return sizes.most_common(1)[0][0]
