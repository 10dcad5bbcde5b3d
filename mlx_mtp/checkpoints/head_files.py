"""Reading a head from any of its packagings, and the format that `train-head` writes."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_mtp.checkpoints.experts import stack_experts
from mlx_mtp.checkpoints.head_norms import with_gains
from mlx_mtp.checkpoints.tensors import read_header, read_tensors
from mlx_mtp.errors import MTPError
from mlx_mtp.files import atomic_path
from mlx_mtp.kernels.operands import Norm
from mlx_mtp.models.head import MTPHead
from mlx_mtp.models.trunk import Trunk
from mlx_mtp.models.weights import Weights

SIDE_FILES = ("mtp*.safetensors", "mtp/*.safetensors", "optiq/mtp.safetensors")
FORMAT, FORMAT_VERSION = "mlx-mtp-head", 1
# Every head has this tensor, and what precedes it in the key is the head's prefix.
_MARKER = "pre_fc_norm_embedding.weight"
_BITS = 4


@dataclass(frozen=True)
class HeadFiles:
    """`main` holds the marker tensor, and `others` may hold more of the head."""

    main: Path
    others: tuple[Path, ...]
    prefix: str
    metadata: dict[str, str]

    @property
    def is_ours(self) -> bool:
        return self.metadata.get("format") == FORMAT

    def tensors(self) -> dict[str, mx.array]:
        found = read_tensors([*self.others, self.main])
        own = {key: value for key, value in found.items() if key.startswith(self.prefix)}
        return {key.removeprefix(self.prefix): value for key, value in own.items()}


def find_in(paths: list[Path]) -> HeadFiles | None:
    """The head in a set of shards, or in one file. Only headers are read."""
    for path in paths:
        keys, metadata = read_header(path)
        marker = next((key for key in keys if key.endswith(_MARKER)), None)
        if marker is not None:
            others = tuple(other for other in paths if other != path)
            return HeadFiles(path, others, marker.removesuffix(_MARKER), metadata)
    return None


def build_head(
    trunk: Trunk, tensors: dict[str, mx.array], norms: str, quantize_to: int = _BITS
) -> MTPHead:
    """A lazy head from bare-keyed tensors. Plain matrices are quantized: drafts need no more."""
    tensors = stack_experts(tensors)
    if trunk.zero_centred_norms or norms != "auto":
        tensors = with_gains(tensors, norms)
    weights = Weights(tensors, trunk.kernels, trunk.dtype, quantize_to)
    head = MTPHead(trunk, weights)
    weights.check_all_taken()
    return head


def read_head(trunk: Trunk, files: HeadFiles, norms: str) -> MTPHead:
    if files.is_ours:
        if files.metadata.get("version") != str(FORMAT_VERSION):
            raise MTPError(f"{files.main} was written by a newer mlx-mtp. Upgrade to read it.")
        norms = "shifted" if norms == "auto" else norms
    return build_head(trunk, files.tensors(), norms)


def fingerprint(final_norm: Norm) -> str:
    """Names a trunk or a head by a tensor that training changes and quantization does not."""
    gain = np.array(final_norm.gain.astype(mx.float16))
    return hashlib.sha256(gain.tobytes()).hexdigest()[:16]


def save_head(path: Path, tensors: dict[str, mx.array], trunk: Trunk, model_name: str) -> None:
    """One safetensors file: bare keys, norms as gains, and the trunk's identity."""
    metadata = {
        "format": FORMAT,
        "version": str(FORMAT_VERSION),
        "model": model_name,
        "trunk": fingerprint(trunk.norm),
    }
    with atomic_path(path) as partial, partial.open("wb") as file:
        mx.save_safetensors(file, tensors, metadata)
