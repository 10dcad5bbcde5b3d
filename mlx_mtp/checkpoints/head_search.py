"""Finding a model's head: the one asked for, or else the first usable one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mlx_mtp.checkpoints import hub
from mlx_mtp.checkpoints.catalog import SHIPPED_HEAD, base_model, companion_head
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
        files = find_in([path]) if path.is_file() else _first_head(path)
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
        stripped = "its config announces one, but this conversion dropped it"
        why = stripped if self._announces_head() else "its files hold none"
        for attempt in self._attempts():
            try:
                if head := attempt():
                    return head
            except MTPError as error:
                notify(f"Skipping an MTP head. {error}")
                why = "see the notice above"
        notify(
            f"No usable MTP head for {self.source} ({why}), so generation runs at depth 0. "
            f"{self._where_to_get_one()}"
        )
        return None

    def _attempts(self) -> Iterator[Callable[[], MTPHead | None]]:
        at_hand = _file_groups(self.folder, self.config)
        yield from (partial(self._in_files, group) for group in at_hand)
        yield self._companion
        if self._announces_head() and not hub.local_path(self.source):
            patterns = side_file_patterns(self.config)
            yield partial(hub.complete_snapshot, self.source, self.folder, patterns)
            fetched = (g for g in _file_groups(self.folder, self.config) if g not in at_hand)
            yield from (partial(self._in_files, group) for group in fetched)
        yield self._shipped

    def _in_files(self, paths: list[Path]) -> MTPHead | None:
        files = find_in(paths)
        return self._read(files, str(files.main)) if files else None

    def _companion(self) -> MTPHead | None:
        repo = companion_head(self.source) or companion_head(str(self.folder.resolve()))
        return self.load_named(repo) if repo else None

    def _shipped(self) -> MTPHead | None:
        files = find_in([SHIPPED_HEAD])
        if files is None or files.metadata["trunk"] != fingerprint(self.trunk.norm):
            return None
        return self._read(files, "the shipped head")

    def _fetch(self, repo: str) -> Path:
        folder = hub.cached_snapshot(repo, is_model=False)
        if folder is not None and _first_head(folder):
            return folder
        patterns = [*hub.MODEL_FILES, *SIDE_FILES]
        return hub.download(repo, hub.pinned_revision(repo), patterns, self.confirm)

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


def _first_head(folder: Path) -> HeadFiles | None:
    return next(filter(None, map(find_in, _file_groups(folder, {}))), None)


def _file_groups(folder: Path, config: dict[str, Any]) -> list[list[Path]]:
    """Each side file by itself, then the shards together."""
    has_shards = any("mtp" not in path.name for path in folder.glob("model*.safetensors"))
    patterns = [*side_file_patterns(config), "*mtp*.safetensors" if has_shards else "*.safetensors"]
    found = dict.fromkeys(path for pattern in patterns for path in sorted(folder.glob(pattern)))
    # macOS leaves "._" companions beside files on other file systems.
    groups = [[path] for path in found if not path.name.startswith(".")]
    return [*groups, weight_files(folder)] if has_shards else groups
