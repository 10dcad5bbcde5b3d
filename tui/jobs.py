"""What passes between the screen and the worker thread."""

import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from textual.message import Message

from mlx_mtp.tui.launch import ModelChoice
from mlx_mtp.tui.settings import Settings

if TYPE_CHECKING:
    from mlx_mtp.engine.stats import Stats


class Progress(NamedTuple):
    label: str
    share: float | None = None
    detail: str = ""


class Token(NamedTuple):
    """A response without its arrays, which must not leave the worker's thread."""

    id: int
    reasoning: str
    content: str
    from_draft: bool
    finish_reason: str | None
    stats: "Stats"


class LoadedModel(NamedTuple):
    name: str
    context_length: int
    drafter: str | None
    kernels: str
    can_think: bool


@dataclass(eq=False, kw_only=True)
class Job:
    """The worker fills it in, and the screen looks at it once a frame."""

    cancel: threading.Event = field(default_factory=threading.Event)
    progress: Progress | None = None
    tokens: deque[Token] = field(default_factory=deque)


@dataclass(eq=False)
class LoadJob(Job):
    choice: ModelChoice
    was_picked: bool = False


@dataclass(eq=False)
class AnswerJob(Job):
    earlier: list[dict[str, str]]
    prompt: str
    settings: Settings
    is_retry: bool = False
    chat_id: int | None = None


@dataclass(eq=False)
class RaceJob(Job):
    length: int


@dataclass
class JobEnded(Message, bubble=False):
    job: Job
    error: str | None


@dataclass
class DownloadProposed(Message, bubble=False):
    """The worker waits for `reply`."""

    repo: str
    size: int
    reply: Future[bool]
