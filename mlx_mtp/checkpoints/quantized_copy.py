"""The 4-bit copy of the small default model, made once and cached."""

import shutil
from pathlib import Path

import mlx.core as mx

from mlx_mtp.checkpoints.conversion import plan_conversion
from mlx_mtp.checkpoints.head_writer import head_outputs
from mlx_mtp.checkpoints.tensor_writer import Quantization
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
    conversion = plan_conversion(source, name, Quantization(_GROUP_SIZE, _BITS))
    try:
        shutil.rmtree(target, ignore_errors=True)
        with atomic_path(target) as partial:
            conversion.write_settings(partial)
            conversion.write_weights(partial, lambda _: None)
    except OSError as error:
        raise MTPError(
            f"Cannot write {target}: {error.strerror}. Free some space, or set XDG_CACHE_HOME."
        ) from None
    return target


def quantize_tensors(tensors: dict[str, mx.array]) -> dict[str, mx.array]:
    """A head's tensors, with its matrices at 4 bits."""
    outputs = head_outputs(tensors, _BITS)
    return {key: part for output in outputs for key, part in output.compute().items()}
