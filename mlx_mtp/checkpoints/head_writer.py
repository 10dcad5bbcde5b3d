"""Storing a head beside a trunk, in a file that mlx-lm does not read."""

from collections.abc import Callable
from pathlib import Path

import mlx.core as mx

from mlx_mtp.checkpoints.head_files import FORMAT, FORMAT_VERSION
from mlx_mtp.checkpoints.tensor_writer import Output, Quantization, write_tensors

HEAD_FILE = "mtp.safetensors"
# Some families' routers must stay floats, and loading would split and round kv_b_proj again.
_KEPT_PLAIN = ("gate.weight", "kv_b_proj.weight")


def head_outputs(
    tensors: dict[str, mx.array], bits: int | None, dtype: mx.Dtype | None = None, prefix: str = ""
) -> list[Output]:
    """Plain matrices at so many bits, as loading would make them."""
    outputs = []
    for key, tensor in sorted(tensors.items()):
        is_plain = key.endswith(".weight") and mx.issubdtype(tensor.dtype, mx.floating)
        if not is_plain or tensor.ndim < 2 or key.endswith(_KEPT_PLAIN):
            outputs.append(Output(prefix + key, tensor, tensor.dtype))
            continue
        group = next((size for size in (64, 32) if tensor.shape[-1] % size == 0), None)
        quantization = Quantization(group, bits) if group and bits else None
        outputs.append(Output(prefix + key, tensor, dtype or tensor.dtype, quantization))
    return outputs


def write_head(
    folder: Path, outputs: list[Output], made_for: dict[str, str], advance: Callable[[int], object]
) -> None:
    """Our format's mark says that the norms are gains, so no reader of ours shifts them again."""
    metadata = {**made_for, "format": FORMAT, "version": str(FORMAT_VERSION)}
    write_tensors(folder / HEAD_FILE, outputs, metadata, advance)
