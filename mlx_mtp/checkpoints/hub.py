"""From a hub id or a folder to a folder. The network is used only for what is not cached."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, RepoFile, hf_hub_url, snapshot_download
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import (
    build_hf_headers,
    disable_progress_bars,
    get_session,
    hf_raise_for_status,
    validate_repo_id,
)

from mlx_mtp.checkpoints.catalog import PINNED_REVISIONS
from mlx_mtp.checkpoints.tensors import weight_files
from mlx_mtp.errors import MTPError, first_line
from mlx_mtp.files import user_path
from mlx_mtp.progress import download_bar

# No *.py and no pickles: the code in a checkpoint is never fetched.
MODEL_FILES = ("*.json", "*.jinja", "*.txt", "*.tiktoken", "tokenizer.model", "model*.safetensors")
_TIMEOUT_SECONDS = 30

# (repo, bytes to download) -> whether to go ahead
ConfirmDownload = Callable[[str, int], bool]


def local_path(source: str, revision: str | None = None) -> Path | None:
    """The path that `source` names, or None if it is a hub id."""
    path = user_path(source)
    if source and os.path.exists(path):
        if revision is not None:
            raise MTPError(f"{source} is a local path and has no revisions. Leave revision out.")
        return path
    if page := re.match(r"https?://(?:huggingface\.co|hf\.co)/([^/]+/[^/?#]+)", source):
        raise MTPError(f"{source} is a web address. Give its hub id, {page[1]}.")
    if source.lower().endswith(".safetensors"):
        raise MTPError(f"There is no file {source}. Check the path.")
    try:
        validate_repo_id(source)
    except hub_errors.HFValidationError:
        raise MTPError(
            f"{source!r} is neither a path that exists nor a hub id such as owner/name. "
            "Check the spelling."
        ) from None
    return None


def check_exists(source: str) -> None:
    """Raise unless it is a path or a repo. No weights are fetched."""
    if not (local_path(source) or cached_snapshot(source)):
        download(source, None, ["config.json"], quiet=True)


def named_gguf(source: str) -> tuple[str, str] | None:
    """The repo and the file of `owner/repo/file.gguf`, unless `owner` is a folder here."""
    match = re.fullmatch(r"((\w[\w.-]*)/\w[\w.-]*)/(.+\.gguf)", source, re.IGNORECASE)
    return (match[1], match[3]) if match and not Path(match[2]).exists() else None


def cached_snapshot(repo: str, revision: str | None = None, is_model: bool = True) -> Path | None:
    """The repo's folder in the hub's cache, if it is all there. A model's must have weights."""
    revisions = [revision] if revision else ["main", PINNED_REVISIONS.get(repo)]
    for candidate in filter(None, revisions):
        try:
            folder = _snapshot(repo, candidate, MODEL_FILES, local_files_only=True)
            if is_model:
                weight_files(folder)
        except (hub_errors.LocalEntryNotFoundError, hub_errors.IncompleteSnapshotError, MTPError):
            continue
        return folder
    return None


def download(
    repo: str,
    revision: str | None,
    patterns: Sequence[str],
    confirm: ConfirmDownload | None = None,
    quiet: bool = False,
) -> Path:
    """Fetch the files that match `patterns`, with the hub client's progress bars unless watched."""
    with _explained(repo, revision), _unmatched_is_expected():
        if confirm is not None:
            with disable_progress_bars():
                files = snapshot_download(
                    repo, revision=revision, allow_patterns=list(patterns), dry_run=True
                )
            if not confirm(repo, sum(file.file_size or 0 for file in files if file.will_download)):
                raise MTPError(f"{repo} was not downloaded. Choose another model with --model.")
        if not quiet:
            return _snapshot(repo, revision, patterns)
        with disable_progress_bars():
            return _snapshot(repo, revision, patterns)


def pinned_revision(repo: str) -> str | None:
    """The commit that our table names, unless the repo's history no longer has it."""
    revision = PINNED_REVISIONS.get(repo)
    if revision is None:
        return None
    with _explained(repo, revision):
        return revision if HfApi().revision_exists(repo, revision) else None


def complete_snapshot(repo: str, folder: Path, patterns: Sequence[str]) -> None:
    """Add files that another tool's download left out, at the same revision."""
    with disable_progress_bars():
        try:
            _snapshot(repo, folder.name, patterns, local_files_only=True)
            if (folder.parent.parent / "trees" / f"{folder.name}.json").exists():
                return  # the cached listing shows that nothing is missing
        except (hub_errors.LocalEntryNotFoundError, hub_errors.IncompleteSnapshotError):
            pass
    download(repo, folder.name, patterns)


def remote_files(repo: str, revision: str | None) -> dict[str, int]:
    """The size of each file in the repo."""
    with _explained(repo, revision):
        tree = HfApi().list_repo_tree(repo, revision=revision, recursive=True)
        return {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}


def read_start(repo: str, revision: str | None, file: str, count: int) -> bytes:
    """The file's first `count` bytes. No more is read, even from a mirror that ignores ranges."""
    url, data = hf_hub_url(repo, file, revision=revision), bytearray()
    headers = {**build_hf_headers(), "Range": f"bytes=0-{count - 1}"}
    with (
        _explained(repo, revision),
        get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
        ) as response,
    ):
        hf_raise_for_status(response)
        for piece in response.iter_bytes():
            data += piece
            if len(data) >= count:
                break
    return bytes(data[:count])


def _snapshot(
    repo: str, revision: str | None, patterns: Sequence[str], local_files_only: bool = False
) -> Path:
    return Path(
        snapshot_download(
            repo,
            revision=revision,
            allow_patterns=list(patterns),
            local_files_only=local_files_only,
            tqdm_class=download_bar(repo),
        )
    )


@contextmanager
def _unmatched_is_expected() -> Iterator[None]:
    """A head is sought under several patterns, and the client warns of each that finds nothing."""

    def is_news(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("No files matched")

    log = logging.getLogger("huggingface_hub._snapshot_download")
    log.addFilter(is_news)
    try:
        yield
    finally:
        log.removeFilter(is_news)


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except MTPError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise MTPError(_explain(error, repo, revision)) from None


def _explain(error: BaseException, repo: str, revision: str | None) -> str:
    cause = error
    while cause.__cause__ is not None and not isinstance(cause, hub_errors.HfHubHTTPError):
        cause = cause.__cause__
    if isinstance(cause, hub_errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
    if isinstance(cause, hub_errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision!r}. Check it, or leave it out."
    status = cause.response.status_code if isinstance(cause, hub_errors.HfHubHTTPError) else None
    if status in (401, 403, 404):
        return (
            f"{repo} is not a folder here, and the hub has no such model open to you "
            f"(HTTP {status}). Check the spelling, or run `hf auth login`."
        )
    if isinstance(cause, hub_errors.OfflineModeIsEnabled):
        return f"Files of {repo} are not cached, and HF_HUB_OFFLINE is set. Unset it."
    if isinstance(error, OSError) and error.filename:
        return f"Cannot save {repo} ({first_line(error)}). Free some space, or set HF_HOME."
    return (
        f"Cannot download {repo}: the hub is not reachable ({first_line(cause)}). "
        "Check the network and run again, or pass a local folder."
    )
