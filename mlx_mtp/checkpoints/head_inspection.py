"""What `inspect` learns of a head: whether it is there, in what form, and where else it is."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_mtp.checkpoints import catalog
from mlx_mtp.checkpoints.assistant import assistant_repo
from mlx_mtp.checkpoints.head_files import HeadFiles, find_in, fingerprint, head_names, read_head
from mlx_mtp.checkpoints.head_places import (
    SHIPPED,
    HeadPlace,
    files_in,
    other_places,
    own_places,
    read_card,
)
from mlx_mtp.checkpoints.tensors import read_header, read_index, read_tensors
from mlx_mtp.drafters.mtp import MTPDrafter
from mlx_mtp.errors import MTPError
from mlx_mtp.models.gemma4 import Gemma4
from mlx_mtp.models.trunk import Trunk

# How the names start of what every family's head has.
_PARTS = ("pre_fc_norm_hidden.", "fc.", "layers.", "norm.")


@dataclass
class HeadReport:
    """`status` is one of those in docs/inspect.md."""

    announced: bool = False
    status: str = "unknown"
    packaging: str | None = None
    files: list[str] = field(default_factory=list)
    tensors: int | None = None
    stored_bytes: int | None = None
    stored_as: str | None = None
    problems: list[str] = field(default_factory=list)  # why loading would pass a head over
    source: str | None = None  # another place that certainly holds this model's head
    candidates: list[str] = field(default_factory=list)  # loading tries these in a probe

    def describe(self, packaging: str, files: Collection[str], tensors: dict[str, Any]) -> None:
        """`tensors` are anything with a `dtype` and `nbytes`."""
        self.status, self.packaging, self.files = "present", packaging, list(files)
        self.tensors = len(tensors)
        self.stored_bytes = sum(tensor.nbytes for tensor in tensors.values())
        largest = max(tensors.values(), key=lambda tensor: tensor.nbytes)
        kind = str(getattr(largest, "dtype", None) or largest.type).removeprefix("mlx.core.")
        self.stored_as = "quantized" if "int" in kind else kind


class _WithoutVocabulary(HeadFiles):
    """Building a trained head's short vocabulary would read the trunk's output matrix."""

    def tensors(self) -> dict[str, mx.array]:
        return {name: tensor for name, tensor in super().tensors().items() if name != "draft_ids"}


def note_index(report: HeadReport, folder: Path, config: dict[str, Any]) -> None:
    """For a folder whose weights are not there. A side file need not be in the index."""
    if file_of := read_index(folder):
        names = head_names(config, file_of)
        report.status = "listed" if names else "unlisted"
        report.files, report.tensors = sorted({file_of[n] for n in names}), len(names) or None


def note_own_head(
    report: HeadReport, folder: Path, config: dict[str, Any], trunk: Trunk | None, norms: str
) -> MTPDrafter | None:
    """The first head in the folder that suits `trunk`. With no trunk, any whole head will do."""

    def names_in(file: str) -> list[str]:
        try:
            return read_header(folder / file)[0]
        except MTPError as error:
            report.problems.append(str(error))
            return []

    for place in own_places(config, files_in(folder), names_in):
        paths = [folder / file for file in place.files]
        try:
            tensors = read_tensors(paths)
            own = {name: tensors[name] for name in head_names(config, tensors)}
            report.describe(place.kind, place.files, own)
            if trunk is not None:
                return _drafter(trunk, paths, norms)
            if part := missing_part(config, tensors):
                raise MTPError(f"it has no {part} tensors")
            return None
        except MTPError as error:
            report.problems.append(f"The head in {place.where} cannot be used: {error}.")
    report.status = "unusable" if report.problems else "dropped" if report.announced else "none"
    return None


def missing_part(config: dict[str, Any], names: Collection[str]) -> str | None:
    """With no trunk to fit a head to, only its names can be checked."""
    own = head_names(config, names).values()
    lacking = (part for part in _PARTS if not any(name.startswith(part) for name in own))
    return next((part.removesuffix(".") for part in lacking), None)


def note_other_heads(
    report: HeadReport, source: str, folder: Path, config: dict[str, Any], trunk: Trunk | None
) -> None:
    """Where loading looks next. None of these places is opened."""
    if isinstance(trunk, Gemma4):
        report.source = assistant_repo(trunk, source)
        return
    places = other_places(source, config, read_card(folder))
    if repo := catalog.companion_head(str(folder.resolve())):
        places = [HeadPlace("companion", repo)]
    report.source = next((place.where for place in places if not place.is_guess), None)
    report.candidates = [place.where for place in places if place.is_guess]


def shipped_head(report: HeadReport, trunk: Trunk, has_data: bool) -> MTPDrafter | None:
    """With the weights at hand, the trunk's last norm tells whether the head was made for it."""
    if has_data and SHIPPED in (report.source, *report.candidates):
        is_its_own = read_header(catalog.SHIPPED_HEAD)[1]["trunk"] == fingerprint(trunk.norm)
        report.source, report.candidates = (SHIPPED, []) if is_its_own else (None, [SHIPPED])
    return _drafter(trunk, [catalog.SHIPPED_HEAD], "auto") if report.source == SHIPPED else None


def _drafter(trunk: Trunk, paths: list[Path], norms: str) -> MTPDrafter:
    files = find_in(paths)
    if files is None:
        raise MTPError("its tensors are not named as any head's are")
    return MTPDrafter(trunk, read_head(trunk, _WithoutVocabulary(**vars(files)), norms))
