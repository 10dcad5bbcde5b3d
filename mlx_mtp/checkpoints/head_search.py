"""Finding a model's head: the one asked for, else its own, else the guess that drafts best."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from mlx_mtp.cache.plan import size_text
from mlx_mtp.checkpoints import catalog, hub
from mlx_mtp.checkpoints.head_download import OutOfReachError, head_at, names_in
from mlx_mtp.checkpoints.head_files import (
    HeadFiles,
    announces_head,
    find_in,
    fingerprint,
    read_head,
)
from mlx_mtp.checkpoints.head_places import (
    CARD,
    SHIPPED,
    HeadPlace,
    files_in,
    other_places,
    own_places,
    read_card,
    side_file_patterns,
)
from mlx_mtp.checkpoints.head_probe import LEAST_USEFUL, ProbeRecord, acceptance
from mlx_mtp.drafters.mtp import MTPDrafter
from mlx_mtp.errors import MTPError, logger, notify
from mlx_mtp.models.trunk import Trunk
from mlx_mtp.models.weights import WeightsError

_MOST_UNASKED_BYTES = 1_000_000_000


class Found(NamedTuple):
    label: str
    files: HeadFiles
    drafter: MTPDrafter


@dataclass
class HeadSearch:
    trunk: Trunk
    source: str  # the model's hub id or path
    folder: Path
    config: dict[str, Any]
    norms: str = "auto"
    confirm: hub.ConfirmDownload | None = None
    tokenizer: Any = None  # for the probe
    skipped: list[MTPError] = field(default_factory=list)  # why each head was passed over

    def find_drafter(self, head: str | bool) -> MTPDrafter | None:
        """`head` is a path or hub id, True to search, or False for none."""
        if isinstance(head, str):
            return self.named(head).drafter
        found = (self.certain() or self.best_guess()) if head else None
        if head and found is None:
            notify(self.why_none())
        return found.drafter if found else None

    def named(self, head: str) -> Found:
        """The head at a path or hub id, or an error."""
        found = self._at(head)
        theirs, ours = catalog.base_model(head), catalog.base_model(self.source)
        if theirs and ours and theirs != ours:
            notify(
                f"{head} is the head of another model than {self.source}, so few of its drafts "
                f"may be accepted. {self._where_to_get_one()}"
            )
        elif "trunk" in found.files.metadata and not self._was_made_for_trunk(found.files):
            notify(
                f"{head} was trained for another model ({found.files.metadata.get('model')}), so "
                f"few of its drafts may be accepted. {self._where_to_get_one()}"
            )
        return found

    def certain(self) -> Found | None:
        """The first usable head that is known to be the model's. The trunk is not run."""
        return next(filter(None, map(self._attempt, self._certain_attempts())), None)

    def best_guess(self) -> Found | None:
        """Of the heads that may suit the model, the one whose drafts it accepts most."""
        record = self._record()
        if record.choice and (found := self._attempt(partial(self._at, record.choice, True))):
            return self._announce(found, record)
        places = other_places(self.source, self.config, read_card(self.folder))
        guesses = [p for p in places if p.kind != "companion" and p.where != record.choice]
        for _, rivals in groupby(guesses, _rank):
            if found := self._best_of([place.where for place in rivals], record):
                return self._announce(found, record)
        return None

    def why_none(self) -> str:
        why = "its files hold none"
        if scores := self._record().scores:
            why = f"of those tried, too few drafts were accepted: {_listed(scores)}"
        elif self.skipped:
            why = "see the notice above"
        elif announces_head(self.config):
            why = "its config announces one, but this conversion dropped it"
        return f"No usable MTP head for {self.source} ({why}). {self._where_to_get_one()}"

    def _certain_attempts(self) -> Iterator[Callable[[], Found | None]]:
        at_hand = files_in(self.folder)
        yield from self._own_attempts(at_hand)
        yield self._shipped
        name = str(self.folder.resolve())
        if repo := catalog.companion_head(self.source) or catalog.companion_head(name):
            yield partial(self._at, repo)
        may_hold_more = announces_head(self.config) and not hub.local_path(self.source)
        if may_hold_more and not self._record().choice:
            patterns = [*side_file_patterns(self.config), CARD]
            yield partial(hub.complete_snapshot, self.source, self.folder, patterns)
            yield from self._own_attempts([f for f in files_in(self.folder) if f not in at_hand])

    def _own_attempts(self, files: list[str]) -> Iterator[Callable[[], Found]]:
        def readable_names(file: str) -> list[str]:
            return self._attempt(partial(names_in, self.folder, file)) or []

        for place in own_places(self.config, files, readable_names):
            if head := find_in([self.folder / file for file in place.files]):
                yield partial(self._read, head, str(head.main))

    def _shipped(self) -> Found | None:
        files = find_in([catalog.SHIPPED_HEAD])
        return self._read(files, SHIPPED) if files and self._was_made_for_trunk(files) else None

    def _best_of(self, heads: list[str], record: ProbeRecord) -> Found | None:
        hopeful = [head for head in heads if record.scores.get(head, 1) >= LEAST_USEFUL]
        attempts = (partial(self._at, head, is_guess=True) for head in hopeful)
        rivals = list(filter(None, map(self._attempt, attempts)))
        if new := [rival for rival in rivals if rival.label not in record.scores]:
            logger.info(f"Trying {', '.join(rival.label for rival in new)} on this model (once)")
            scores = acceptance(self.trunk, [rival.drafter for rival in new], self.tokenizer)
            record.scores.update(zip((rival.label for rival in new), scores, strict=True))
        useful = [rival for rival in rivals if record.scores[rival.label] >= LEAST_USEFUL]
        best = max(useful, key=lambda rival: record.scores[rival.label], default=None)
        # A rival that was out of reach, as when offline, gets its turn at the next load.
        if best and not any(isinstance(error, OutOfReachError) for error in self.skipped):
            record.choice = best.label
        if rivals:
            record.write()
        return best

    def _announce(self, found: Found, record: ProbeRecord) -> Found:
        logger.info(
            f"Using the head from {found.label}, which --head overrides. "
            f"Drafts accepted in a short probe: {_listed(record.scores)}."
        )
        return found

    def _record(self) -> ProbeRecord:
        return ProbeRecord.read(fingerprint(self.trunk.norm), self.folder.resolve(), self.norms)

    def _attempt(self, attempt: Callable[[], Any]) -> Any:
        try:
            return attempt()
        except MTPError as error:
            notify(f"Skipping an MTP head. {error}")
            self.skipped.append(error)
            return None

    def _at(self, head: str, is_guess: bool = False) -> Found:
        where = str(catalog.SHIPPED_HEAD) if head == SHIPPED else head
        # LM Studio keeps its downloads as owner/name folders, side by side.
        beside = self.folder.resolve().parent.parent / head
        if head.startswith("mlx-community/") and any(beside.glob("*.safetensors")):
            where = str(beside)
        files, config = head_at(where, self.config, partial(self._may_download, is_guess))
        if files is None:
            raise MTPError(f"{head} holds no MTP head. {self._where_to_get_one()}")
        vocabulary = catalog.shape_of(config)[2]
        if vocabulary not in (None, self.trunk.vocab_size):
            raise MTPError(
                f"The head in {head} is for a vocabulary of {vocabulary} tokens, and "
                f"{self.source} has {self.trunk.vocab_size}. {self._where_to_get_one()}"
            )
        return self._read(files, head)

    def _may_download(self, is_guess: bool, repo: str, size: int) -> bool:
        """With nobody to ask, a mere guess does not start a large download."""
        is_modest = not is_guess or size < _MOST_UNASKED_BYTES
        if self.confirm(repo, size) if self.confirm else is_modest:
            return True
        # A no is an answer, but with nobody to ask the head is only put off.
        raise (MTPError if self.confirm else OutOfReachError)(
            f"The head in {repo} was not downloaded ({size_text(size)}). "
            f"To fetch it, pass --head {repo}."
        )

    def _read(self, files: HeadFiles, label: str) -> Found:
        is_known = any(label == known.head for known in catalog.KNOWN_MODELS)
        norms = "shifted" if is_known and self.norms == "auto" else self.norms
        try:
            head = read_head(self.trunk, files, norms)
        except WeightsError as error:
            raise MTPError(
                f"The head in {label} does not fit {self.source}: {error}. "
                f"{self._where_to_get_one()}"
            ) from None
        return Found(label, files, MTPDrafter(self.trunk, head))

    def _was_made_for_trunk(self, files: HeadFiles) -> bool:
        return files.metadata.get("trunk") == fingerprint(self.trunk.norm)

    def _where_to_get_one(self) -> str:
        if repo := catalog.head_repo(self.source):
            return f"This model's head is {repo}: pass it, or a copy of it, with --head."
        published = "Pass --head with the original checkpoint or the matching ...-MTP-4bit repo"
        if not self.trunk.can_train_head:
            return f"{published}."
        if announces_head(self.config):
            return f"{published}, or make one with `mlx-mtp train-head`."
        return "Make one for it with `mlx-mtp train-head`, and pass that with --head."


def _rank(place: HeadPlace) -> tuple[str, bool]:
    """Places of one rank are probed together. Companions are small, so they come apart."""
    return place.kind, place.where == catalog.companion_head(place.where)


def _listed(scores: dict[str, float]) -> str:
    return ", ".join(f"{head} {score:.0%}" for head, score in scores.items())
