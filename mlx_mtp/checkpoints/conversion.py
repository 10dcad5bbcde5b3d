"""An MLX model to be written: what each tensor becomes is settled before any is read."""

import io
import json
import shutil
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.utils import quantize_model

from mlx_mtp.checkpoints import gguf_qwen, trunks
from mlx_mtp.checkpoints.formats import format_of
from mlx_mtp.checkpoints.gguf_file import Gguf
from mlx_mtp.checkpoints.head_files import trunk_names
from mlx_mtp.checkpoints.tensor_writer import Output, Pending, Quantization, write_shards
from mlx_mtp.checkpoints.tensors import INDEX, read_tensors, weight_files
from mlx_mtp.errors import MTPError, first_line, notify
from mlx_mtp.kernels.reference import ReferenceKernels
from mlx_mtp.models.families import FAMILIES
from mlx_mtp.models.trunk import Trunk
from mlx_mtp.models.weights import WeightsError

_FLOATS = {"bfloat16": mx.bfloat16, "float16": mx.float16, "float32": mx.float32}
_COPIED = ("*.json", "*.jinja", "*.txt", "*.tiktoken", "tokenizer.model", "LICENSE*", "NOTICE*")
# They point at code or files that are not copied.
_STALE_SETTINGS = ("auto_map", "mlx_lm_extra_tensors")


@dataclass
class Conversion:
    name: str
    source: Path | Gguf
    config: dict[str, Any]
    outputs: list[Output]
    is_copy: bool = False  # the source was quantized already, and its tensors stay as they are

    @property
    def nbytes(self) -> int:
        return sum(output.nbytes for output in self.outputs)

    def outline(self) -> dict[str, mx.array]:
        return {key: part for output in self.outputs for key, part in output.outline().items()}

    def outline_trunk(self) -> Trunk:
        """The trunk that will load, with zeros for matrices. Heads can be fitted to it."""
        return trunks.build_trunk(self.config, self.outline(), ReferenceKernels(), self.name)

    def write_settings(self, folder: Path) -> None:
        """The config, the tokenizer and the licence."""
        folder.mkdir()
        if isinstance(self.source, Gguf):
            gguf_qwen.write_tokenizer(self.source, folder)
        else:
            left = [INDEX, "config.json", *([] if self.is_copy else [trunks.MODELOPT_FILE])]
            for path in {path for pattern in _COPIED for path in self.source.glob(pattern)}:
                if path.is_file() and path.name not in left and not path.name.startswith("."):
                    shutil.copyfile(path, folder / path.name)
        config = {key: value for key, value in self.config.items() if key not in _STALE_SETTINGS}
        (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True))

    def write_weights(self, folder: Path, advance: Callable[[int], object]) -> None:
        write_shards(folder, self.outputs, advance)


def plan_conversion(
    source: Path | Gguf, name: str, quantization: Quantization | None, dtype: str | None = None
) -> Conversion:
    """As `mlx_lm.convert` would store the trunk. Only headers and vectors are read."""
    if isinstance(source, Gguf):
        config = gguf_qwen.gguf_config(source)
    else:
        config = trunks.read_config(source, name)
        check_convertible(config, name, quantization is not None or dtype is not None)
    config = trunks.as_mlx_lm_reads(config)
    if config["model_type"].endswith("_text"):
        config["model_type"] = FAMILIES[config["model_type"]][0]  # mlx-lm knows only this name
    if isinstance(source, Path) and _is_packed(config):
        stored = read_tensors(weight_files(source))
        kept = [Output(key, stored[key], stored[key].dtype) for key in trunk_names(config, stored)]
        return Conversion(name, source, config, kept, is_copy=True)

    _, stock = trunks.stock_model(config, name)
    try:
        tensors = _sanitized(stock, config, source)
        config = _new_config(config, dtype)
        if quantization is not None:
            with redirect_stdout(io.StringIO()):  # it prints a size
                _, config = quantize_model(stock, config, *quantization)
        conversion = Conversion(name, source, config, _outputs(stock, config, tensors))
        conversion.outline_trunk()
    except ValueError as error:
        if isinstance(error, MTPError) and not isinstance(error, WeightsError):
            raise
        raise MTPError(
            f"Cannot convert {name}: {first_line(error).rstrip('.:')}. "
            "Download it again, or use other settings."
        ) from None
    try:
        stock.load_weights(list(stock.sanitize(conversion.outline()).items()))
    except (ValueError, LookupError) as error:
        notify(f"This version of mlx-lm will not load the result ({first_line(error)}).")
    return conversion


def check_convertible(config: dict[str, Any], name: str, changes_weights: bool) -> None:
    if config.get("model_type") not in (*FAMILIES, "qwen3_5_mtp"):
        raise MTPError(
            f"{name} is a {config.get('model_type')!r} model, for which mlx-mtp knows no head. "
            "Convert it with `mlx_lm.convert`."
        )
    if changes_weights and _is_packed(config):
        raise MTPError(
            f"{name} is already quantized ({format_of(config).name}). Leave out -q and --dtype to "
            "add a head to it, or convert the original weights."
        )


def _is_packed(config: dict[str, Any]) -> bool:
    """FP8 does not count: MLX widens it, so it converts like an original."""
    settings = {**(config.get("text_config") or {}), **config}
    is_quantized = settings.get("quantization") or settings.get("quantization_config")
    return bool(is_quantized) and format_of(config).name != "fp8"


def _sanitized(stock: Any, config: dict[str, Any], source: Path | Gguf) -> dict[str, Pending]:
    if isinstance(source, Gguf):
        return gguf_qwen.trunk_tensors(source)
    return dict(trunks.trunk_tensors(stock, config, read_tensors(weight_files(source))))


def _new_config(config: dict[str, Any], dtype: str | None) -> dict[str, Any]:
    gone = ("quantization_config", "vision_config", "audio_config")
    result = {key: value for key, value in config.items() if key not in gone}
    if isinstance(result.get("text_config"), dict):
        result["text_config"] = _new_config(result["text_config"], dtype)
    if dtype is not None:
        result |= dict.fromkeys({"dtype", *(result.keys() & {"torch_dtype"})}, dtype)
    return result


def _outputs(stock: Any, config: dict[str, Any], tensors: dict[str, Pending]) -> list[Output]:
    """Sorted, so that tensors cut from one source are written together and it is soon freed."""
    settings = {**(config.get("text_config") or {}), **config}
    dtype = _FLOATS.get(settings.get("torch_dtype") or settings.get("dtype") or "")
    may_cast = getattr(stock, "cast_predicate", None) or (lambda _: True)
    quantized = {
        f"{path}.weight": Quantization(module.group_size, module.bits, module.mode)
        for path, module in stock.named_modules()
        if "scales" in module
    }
    outputs = []
    for key, tensor in sorted(tensors.items()):
        is_cast = may_cast(key) and mx.issubdtype(tensor.dtype, mx.floating)
        stored_as = dtype if dtype is not None and is_cast else tensor.dtype
        outputs.append(Output(key, tensor, stored_as, quantized.get(key)))
    return outputs
