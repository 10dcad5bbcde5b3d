"""The 4-bit copy of the small default model, made once and cached."""

import json
import shutil
from pathlib import Path

import mlx.core as mx

from mlx_mtp.checkpoints.tensors import read_json, read_tensors, weight_files
from mlx_mtp.errors import MTPError, logger
from mlx_mtp.files import atomic_path, cache_dir

_FORMAT_VERSION = 1
_BITS, _GROUP_SIZE = 4, 64


def quantized_copy(source: Path, name: str) -> Path:
    """A folder that plain mlx-lm loads too. A snapshot's folder name is its revision."""
    label = f"{name.rpartition('/')[2]}-{_BITS}bit-{source.name[:8]}-v{_FORMAT_VERSION}"
    target = cache_dir() / "models" / label
    if (target / "model.safetensors").exists():
        return target
    logger.info(f"Quantizing {name} to {_BITS} bits (once)")
    try:
        shutil.rmtree(target, ignore_errors=True)
        with atomic_path(target) as partial:
            _write_copy(source, partial)
    except OSError as error:
        raise MTPError(
            f"Cannot write {target}: {error.strerror}. Free some space, or set XDG_CACHE_HOME."
        ) from None
    return target


def quantize_tensors(tensors: dict[str, mx.array]) -> dict[str, mx.array]:
    """Every matrix whose width allows it, at 4 bits. `tensors` is emptied as it goes."""
    result: dict[str, mx.array] = {}
    while tensors:
        key, tensor = tensors.popitem()
        if tensor.ndim == 2 and tensor.shape[-1] % _GROUP_SIZE == 0:
            stem = key.removesuffix("weight")
            parts = mx.quantize(tensor, _GROUP_SIZE, _BITS)
            mx.eval(parts)
            result.update(zip((key, f"{stem}scales", f"{stem}biases"), parts, strict=True))
        else:
            result[key] = tensor
    return result


def _write_copy(source: Path, target: Path) -> None:
    target.mkdir()
    for path in source.iterdir():
        if path.suffix in (".json", ".txt", ".jinja") and "index" not in path.name:
            shutil.copyfile(path, target / path.name)
    config = read_json(source / "config.json")
    config["quantization"] = {"group_size": _GROUP_SIZE, "bits": _BITS, "mode": "affine"}
    (target / "config.json").write_text(json.dumps(config, indent=2))
    tensors = quantize_tensors(read_tensors(weight_files(source)))
    mx.save_safetensors(str(target / "model.safetensors"), tensors, {"format": "mlx"})
