"""Finding a model's head: the one asked for, or else the first usable one."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_mtp.checkpoints import hub
from mlx_mtp.checkpoints.catalog import PINNED_REVISIONS, SHIPPED_HEAD, base_model, companion_head
from mlx_mtp.checkpoints.head_files import SIDE_FILES, HeadFiles, find_in, fingerprint, read_head
from mlx_mtp.checkpoints.tensors import weight_files
from mlx_mtp.errors import MTPError, notify
from mlx_mtp.models.head import MTPHead
from mlx_mtp.models.trunk import Trunk
from mlx_mtp.models.weights import WeightsError


def side_file_patterns(config: dict[str, Any]) -> list[str]:
    """Where heads are kept beside a trunk. mlx-lm's download fetches none of these."""
    extra = config.get("mlx_lm_extra_tensors")
    named = extra.get("mtp_file") if isinstance(extra, dict) else None
    stays_inside = isinstance(named, str) and named[:1] not in ("/", "") and ".." not in named
    return [*([str(named)] if stays_inside else []), *SIDE_FILES]


@dataclass
class HeadSearch:
    trunk: Trunk
    source: str  # the model's hub id or path
    folder: Path
    config: dict[str, Any]
    norms: str = "auto"
    confirm: hub.ConfirmDownload | None = None

    def load_named(self, head: str) -> MTPHead:
        """The head at a path or hub id, or an error."""
        path = hub.local_path(head) or self._fetch(head)
        files = find_in([path]) if path.is_file() else next(_heads_in(path, {}), None)
        if files is None:
            raise MTPError(f"{head} holds no MTP head. {self._where_to_get_one()}")
        theirs, ours = base_model(head), base_model(self.source)
        if theirs and ours and theirs != ours:
            raise MTPError(
                f"{head} is the head of another model than {self.source}. "
                f"{self._where_to_get_one()}"
            )
        loaded = self._read(files, head)
        if files.is_ours and files.metadata.get("trunk") != fingerprint(self.trunk.norm):
            notify(
                f"{head} was trained for another model ({files.metadata.get('model')}), so few of "
                "its drafts may be accepted. Train one for this model with `mlx-mtp train-head`."
            )
        return loaded

    def load_any(self) -> MTPHead | None:
        """The model's own head, else its companion or the shipped one, else a notice."""
        for find in (self._beside_trunk, self._companion, self._left_on_hub, self._shipped):
            try:
                if head := find():
                    return head
            except MTPError as error:
                notify(f"Skipping an MTP head. {error}")
        stripped = "its config announces one, but this conversion dropped it"
        why = stripped if self._announces_head() else "its files hold none"
        notify(
            f"No usable MTP head for {self.source} ({why}), so generation runs at depth 0. "
            f"{self._where_to_get_one()}"
        )
        return None

    def _beside_trunk(self) -> MTPHead | None:
        files = next(_heads_in(self.folder, self.config), None)
        return self._read(files, str(files.main)) if files else None

    def _companion(self) -> MTPHead | None:
        repo = companion_head(self.source) or companion_head(str(self.folder.resolve()))
        return self.load_named(repo) if repo else None

    def _left_on_hub(self) -> MTPHead | None:
        if hub.local_path(self.source) or not self._announces_head():
            return None
        if next(_heads_in(self.folder, self.config), None):
            return None
        hub.complete_snapshot(self.source, self.folder, side_file_patterns(self.config))
        return self._beside_trunk()

    def _shipped(self) -> MTPHead | None:
        files = find_in([SHIPPED_HEAD])
        if files is None or files.metadata["trunk"] != fingerprint(self.trunk.norm):
            return None
        return self._read(files, "the shipped head")

    def _fetch(self, repo: str) -> Path:
        return hub.cached_snapshot(repo) or hub.download(
            repo, PINNED_REVISIONS.get(repo), [*hub.MODEL_FILES, *SIDE_FILES], self.confirm
        )

    def _read(self, files: HeadFiles, label: str) -> MTPHead:
        try:
            return read_head(self.trunk, files, self.norms)
        except WeightsError as error:
            raise MTPError(
                f"The head in {label} does not fit {self.source}: {error}. "
                f"{self._where_to_get_one()}"
            ) from None

    def _announces_head(self) -> bool:
        return bool(self.config.get("text_config", self.config).get("mtp_num_hidden_layers"))

    def _where_to_get_one(self) -> str:
        if repo := companion_head(self.source):
            return f"This model's head is {repo}: pass it, or a copy of it, with --head."
        if self._announces_head():
            return (
                "Pass --head with the matching mlx-community/...-MTP-4bit repo or the original "
                "Qwen checkpoint, or make one with `mlx-mtp train-head`."
            )
        return "Make one for it with `mlx-mtp train-head`, and pass that with --head."


def _heads_in(folder: Path, config: dict[str, Any]) -> Iterator[HeadFiles]:
    patterns = [*side_file_patterns(config), "*mtp*.safetensors"]
    groups = [[path] for pattern in patterns for path in sorted(folder.glob(pattern))]
    if any("mtp" not in path.name for path in folder.glob("model*.safetensors")):
        groups.append(weight_files(folder))
    else:
        groups += [[path] for path in sorted(folder.glob("*.safetensors"))]
    return filter(None, map(find_in, groups))
