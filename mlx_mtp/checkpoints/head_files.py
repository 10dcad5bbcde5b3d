"""Reading a head from any of its packagings, and the format that `train-head` writes."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mtp.checkpoints.experts import stack_experts
from mlx_mtp.checkpoints.formats import to_mlx
from mlx_mtp.checkpoints.head_norms import with_gains
from mlx_mtp.checkpoints.tensors import read_header, read_tensors
from mlx_mtp.errors import MTPError
from mlx_mtp.files import atomic_path
from mlx_mtp.kernels.operands import Norm
from mlx_mtp.models.families import FAMILIES
from mlx_mtp.models.head import MTPHead
from mlx_mtp.models.head_layout import OWN_LAYOUT, HeadLayout
from mlx_mtp.models.trunk import Trunk
from mlx_mtp.models.weights import Weights, WeightsError

SIDE_FILES = ("mtp*.safetensors", "mtp/*.safetensors", "optiq/mtp.safetensors")
FORMAT, FORMAT_VERSION = "mlx-mtp-head", 1
# The first that a config has decides: transformers describes Nemotron's head even if there is none.
_ANNOUNCEMENTS = (
    "mtp_num_hidden_layers",
    "num_nextn_predict_layers",
    "mtp_hybrid_override_pattern",
    "mtp_layers_block_type",
)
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


def announces_head(config: Mapping[str, Any]) -> bool:
    """Whether the model was published with a head. Conversions often drop it and still say so."""
    settings = {**config, **(config.get("text_config") or {})}
    family = _family(config)
    said = (settings[key] for key in _ANNOUNCEMENTS if key in settings)
    return bool(next(said, family and family.always_has_head))


def head_names(config: Mapping[str, Any], names: Collection[str]) -> dict[str, str]:
    """Those of `names` that the head needs, each with the name that `MTPHead` reads it by.

    Without a config that names a family, every family's layout is tried.
    """
    return _renamed(_layouts(_family(config)), names)


def trunk_names(config: Mapping[str, Any], names: Collection[str]) -> list[str]:
    """`names` without any head's, nor the copies of trunk tensors that some heads hold."""
    heads = tuple(prefix for prefix, _ in _heads(_layouts(_family(config)), names))
    return [name for name in names if not name.startswith(heads) and "mtp" not in name.split(".")]


def _family(config: Mapping[str, Any]) -> type[Trunk] | None:
    entry = FAMILIES.get(str(config.get("model_type")))
    return entry[1] if entry else None


def _layouts(family: type[Trunk] | None) -> list[HeadLayout]:
    families = [family] if family else [family for _, family in FAMILIES.values()]
    by_marker = {each.head_layout.marker: each.head_layout for each in families}
    # One marker can end another, and the longer says more.
    return [OWN_LAYOUT, *(by_marker[key] for key in sorted(by_marker, key=len, reverse=True))]


def _heads(layouts: list[HeadLayout], names: Iterable[str]) -> list[tuple[str, HeadLayout]]:
    """Each head's prefix and layout. Of a model's several heads, the first drafts every step."""
    markers = tuple(layout.marker for layout in layouts)
    found = sorted((name for name in names if name.endswith(markers)), key=lambda n: (len(n), n))
    return [
        (name.removesuffix(layout.marker), layout)
        for layout in layouts
        for name in found
        if f".{name}".endswith(f".{layout.marker}")
    ]


def _renamed(layouts: list[HeadLayout], names: Collection[str]) -> dict[str, str]:
    heads = _heads(layouts, names)
    if not heads:
        return {}
    prefix, layout = heads[0]
    own = (name for name in names if name.startswith(prefix))
    return {name: new for name in own if (new := layout.rename(name.removeprefix(prefix)))}


def find_in(paths: list[Path]) -> HeadFiles | None:
    """The head in a set of shards, or in one file. Only headers are read."""
    for path in paths:
        keys, metadata = read_header(path)
        if heads := _heads(_layouts(None), keys):
            others = tuple(other for other in paths if other != path)
            return HeadFiles(path, others, heads[0][0], metadata)
    return None


def head_tensors(trunk: Trunk, tensors: dict[str, mx.array], norms: str) -> dict[str, mx.array]:
    """The head among `tensors`, as `MTPHead` reads it: our names, stacked experts, and gains."""
    names = _renamed(_layouts(type(trunk)), tensors)
    if not names:
        raise WeightsError(f"the tensor {trunk.head_layout.marker} is missing")
    is_unstacked = any(".experts.0." in name for name in names)
    if norms == "auto" and is_unstacked and trunk.head_layout.raw_if_unstacked:
        norms = "raw"
    own = stack_experts(to_mlx({new: tensors[old] for old, new in names.items()}))
    return with_gains(own, norms) if trunk.zero_centred_norms or norms != "auto" else own


def build_head(
    trunk: Trunk, tensors: dict[str, mx.array], norms: str, quantize_to: int = _BITS
) -> MTPHead:
    """A lazy head of any family. Plain matrices are quantized: drafts need no more."""
    weights = Weights(head_tensors(trunk, tensors, norms), trunk.kernels, trunk.dtype, quantize_to)
    head = MTPHead(trunk, weights)
    weights.check_all_taken()
    return head


def read_head(trunk: Trunk, files: HeadFiles, norms: str) -> MTPHead:
    if files.is_ours:
        if files.metadata.get("version") != str(FORMAT_VERSION):
            raise MTPError(f"{files.main} was written by a newer mlx-mtp. Upgrade to read it.")
        norms = "shifted" if norms == "auto" else norms
    head = build_head(trunk, files.tensors(), norms)
    head.stored_tensors = lambda: head_tensors(trunk, files.tensors(), norms)
    return head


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
