"""Reading safetensors files and JSON configs, with errors that name the damaged file."""

import json
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_mtp.errors import MTPError, first_line
from mlx_mtp.files import read_text

INDEX = "model.safetensors.index.json"
# Settings that are used before, or without, any check by mlx-lm's config classes.
_SETTING_TYPES: dict[str, Any] = {
    "text_config": dict,
    "rope_parameters": dict,
    "max_position_embeddings": int | float,
    "eos_token_id": int | list | str,
}
CURE = "Delete it and download it again."
MOST_HEADER_BYTES = 100_000_000  # the format's own limit


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path, max_megabytes=100))
    except (json.JSONDecodeError, RecursionError) as error:
        raise MTPError(f"{path} is not valid JSON ({error}). {_cure(path)}") from None
    if not isinstance(content, dict):
        raise MTPError(f"{path} does not hold a JSON object. {_cure(path)}")
    text = content.get("text_config")
    for key, value in [*content.items(), *(text.items() if isinstance(text, dict) else ())]:
        if value is not None and not isinstance(value, _SETTING_TYPES.get(key, object)):
            raise MTPError(f"{path} sets {key} to the wrong kind of value. {_cure(path)}")
    return content


def read_header(path: Path) -> tuple[list[str], dict[str, str]]:
    """The tensor names and the metadata. MLX reads lazily, so a cut-off file is caught here."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(8)
            if start == b"version ":
                raise MTPError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull`.")
            (length,) = struct.unpack("<Q", start)
            if length > MOST_HEADER_BYTES:
                raise MTPError(
                    f"{path} claims an oversized header ({length:,} bytes; the limit is "
                    f"{MOST_HEADER_BYTES // 10**6} MB), so it is damaged or not a safetensors "
                    f"file. {_cure(path)}"
                )
            if length > size:
                raise struct.error
            header = json.loads(file.read(length))
        metadata = header.pop("__metadata__", None) or {}
        ends = [entry["data_offsets"][1] for entry in header.values()]
        needed = 8 + length + max(ends, default=0)
    except MTPError:
        raise
    except OSError as error:
        raise MTPError(f"Cannot read {path}: {error.strerror}. Check the file.") from None
    except (struct.error, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise MTPError(f"{path} is cut off or not a safetensors file. {_cure(path)}") from None
    if size < needed:
        raise MTPError(f"{path} is cut off: it has {size:,} of {needed:,} bytes. {_cure(path)}")
    return list(header), metadata


def read_tensors(paths: Iterable[Path]) -> dict[str, mx.array]:
    """Lazy arrays: a tensor is read from disk when it is first needed."""
    tensors: dict[str, mx.array] = {}
    for path in paths:
        read_header(path)
        try:
            tensors.update(mx.load(str(path), format="safetensors"))  # type: ignore[arg-type]
        except (RuntimeError, ValueError) as error:
            raise MTPError(f"Cannot read {path} ({first_line(error)}). {_cure(path)}") from None
    return tensors


def read_index(folder: Path) -> dict[str, str]:
    """The file that holds each tensor. Empty when the folder has no index."""
    path = folder / INDEX
    files = read_json(path).get("weight_map", {}) if path.exists() else {}
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise MTPError(f"{path} does not map tensors to files. {_cure(path)}")
    return files


def weight_files(folder: Path) -> list[Path]:
    """The model's own shards, without any side file."""
    found = sorted(path for path in folder.glob("model*.safetensors") if "mtp" not in path.name)
    if names := set(read_index(folder).values()):
        listed = [folder / name for name in sorted(names) if "mtp" not in name]
        missing = [path for path in listed if not path.exists()]
        if listed and not missing:
            return listed
        # Some conversions keep the original's index, whose files were never theirs.
        if missing and len(missing) < len(listed):
            raise MTPError(f"The weights file {missing[0]} is missing. Download the model again.")
    if not found and names:
        raise MTPError(
            f"{folder} has an index, but none of the weights files in it, such as {min(names)}. "
            "Download the model again."
        )
    if not found:
        raise MTPError(
            f"{folder} has no model*.safetensors files. Use an MLX or safetensors checkpoint."
        )
    return found


def _cure(path: Path) -> str:
    # In the hub's cache a file is a link, and the download is skipped while its target exists.
    if path.is_symlink():
        return f"Delete it and {path.resolve()} and download it again."
    return CURE
