"""What `--hf-path` names: a folder, a hub id, or a GGUF file here or on the hub."""

from functools import partial
from pathlib import Path

from mlx_mtp.checkpoints import hub
from mlx_mtp.checkpoints.conversion import check_convertible
from mlx_mtp.checkpoints.gguf_file import Gguf, is_gguf, read_gguf
from mlx_mtp.checkpoints.head_download import fetch_gguf
from mlx_mtp.checkpoints.loader import find_model
from mlx_mtp.errors import MTPError, notify


def open_source(
    source: str, revision: str | None, confirm: hub.ConfirmDownload | None, changes_weights: bool
) -> Path | Gguf:
    """A model that cannot be converted is refused before its weights are downloaded."""
    fetched = fetch_gguf(source, revision, confirm)
    path = fetched or hub.local_path(source, revision)
    if path is not None and is_gguf(path):
        return read_gguf(path)
    if path is not None:
        _refuse_gguf_folder(source, [file.name for file in path.glob("*")])
    elif not hub.cached_snapshot(source, revision):
        _refuse_gguf_folder(source, list(hub.remote_files(source, revision)))
    check = partial(check_convertible, name=source, changes_weights=changes_weights)
    return find_model(source, revision, confirm, check)


def _refuse_gguf_folder(source: str, files: list[str]) -> None:
    ggufs = sorted(file for file in files if file.lower().endswith(".gguf"))
    if ggufs and not any(file.endswith(".safetensors") for file in files):
        example = f"{source.rstrip('/')}/{ggufs[0]}"
        raise MTPError(f"{source} holds GGUF files. Name one, as in --hf-path {example}")


def report_rounding(gguf: Gguf, quantizes: bool) -> None:
    """GGUF's blocks are not MLX's, so they are always unpacked."""
    kinds = {tensor.type for tensor in gguf.tensors.values()} - {"F32", "F16", "BF16"}
    start = f"{gguf.path.name} is quantized ({', '.join(sorted(kinds))})"
    if kinds and not quantizes:
        notify(f"{start}, and without -q its weights are widened to floats, which are larger.")
    elif kinds - {"Q8_0"}:
        notify(
            f"{start}, and -q rounds it again. A Q8_0 file or the original gives a better model."
        )
