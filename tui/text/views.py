"""The blocks that show a turn, a note or the welcome."""

from dataclasses import dataclass

from rich.text import Text
from textual.strip import Strip

from mlx_mtp.tui import figures
from mlx_mtp.tui.records import Note, Passage, Race, Turn
from mlx_mtp.tui.text.blocks import GAP, Block, Label, Plain, ThinkingHeader
from mlx_mtp.tui.text.canvas import Canvas
from mlx_mtp.tui.text.splitting import MarkdownSplitter, PlainSplitter

_PROMPT = Plain("", margin=("▎ ", "accent"), base="raised")
_THINKING = Plain("", style="thinking", margin=("│ ", "faint"))
_RACE_MARGIN = ("│ ", "accent")
_XRAY_LEGEND = Label(
    (
        ("X-ray  ", "muted"),
        ("accepted draft", "xray.draft"),
        ("  ", "none"),
        ("the trunk's own token", "xray.trunk"),
    )
)
_FIRST_KEYS = (
    ("Ctrl+X", "X-ray: see which words were drafted"),
    ("Ctrl+G", "Race the answer against plain decoding"),
    ("Ctrl+D", "Change the draft depth, even mid-answer"),
    ("F1    ", "All the keys"),
)
WELCOME: list[Block] = [
    GAP,
    Label((("The same tokens, sooner.", "heading"),)),
    GAP,
    Label((("A small head drafts the next few tokens, and the model checks them", "none"),)),
    Label((("all in one pass. Ask something, and watch it work.", "none"),)),
    GAP,
    *(Label(((f"{key}  ", "accent"), (job, "muted"))) for key, job in _FIRST_KEYS),
]


class NoteView:
    def __init__(self, note: Note) -> None:
        self.entry = note

    def blocks(self, xray: bool) -> list[Block]:
        word, style = ("Error  ", "error") if self.entry.is_error else ("Note  ", "warning")
        return [GAP, Label(((word, style), (self.entry.text, "none")), ("│ ", style))]


class TurnView:
    """It keeps its splitters, so that each call reads only the text that is new."""

    def __init__(self, turn: Turn) -> None:
        self.entry = turn
        self.shows_thinking = not turn.answer.text
        self.has_answer = bool(turn.answer.text)
        self._prompt = PlainSplitter(_PROMPT).blocks(turn.prompt)
        self._thinking = PlainSplitter(_THINKING)
        self._thinking_xray = PlainSplitter(_THINKING)
        self._answer = MarkdownSplitter()
        self._answer_xray = PlainSplitter(Plain(""))

    def blocks(self, xray: bool) -> list[Block]:
        turn = self.entry
        blocks = [GAP, *self._prompt]
        if turn.thinking.text:
            blocks += [GAP, self._thinking_header(), *self._thinking_blocks(turn.thinking, xray)]
        if turn.answer.text:
            blocks += [GAP, *self._answer_blocks(turn.answer, xray)]
        footer: list[Block] = [_XRAY_LEGEND] if xray and turn.figures else []
        if not turn.is_live:
            footer.append(Label(((" · ".join(figures.summary(turn)), "muted"),)))
        if turn.race is not None:
            footer += [GAP, *_race_blocks(turn.race, turn.figures.get("exact", True))]
        return blocks + ([GAP, *footer] if footer else [])

    def _thinking_header(self) -> Block:
        is_thinking = self.entry.is_live and not self.entry.answer.text
        arrow = "▾" if self.shows_thinking else "▸"
        return ThinkingHeader(((f"{arrow} Thinking{'…' if is_thinking else ''}", "muted"),))

    def _thinking_blocks(self, thinking: Passage, xray: bool) -> list[Block]:
        if not self.shows_thinking:
            return []
        if xray:
            return self._thinking_xray.blocks(thinking.text, thinking.origins)
        return self._thinking.blocks(thinking.text)

    def _answer_blocks(self, answer: Passage, xray: bool) -> list[Block]:
        if xray:
            return self._answer_xray.blocks(answer.text, answer.origins)
        return self._answer.blocks(answer.text)


@dataclass(frozen=True)
class _RaceLane(Block):
    name: str
    seconds: float
    longest: float
    style: str

    def draw(self, canvas: Canvas) -> list[Strip]:
        width = min(max(canvas.width - 28, 4), 44)
        bar = figures.bar(self.seconds / (self.longest or 1), width, self.style)
        time = (f" {self.seconds:6.2f} s", "figure")
        return [canvas.line(Text.assemble(_RACE_MARGIN, (f"{self.name:13}", "muted"), bar, time))]


def _race_blocks(race: Race, is_exact: bool) -> list[Block]:
    longest = max(race.speculative_s, race.off_s)
    return [
        Label((("Race  ", "heading"), *_verdict(race, is_exact)), _RACE_MARGIN),
        _RaceLane("speculative", race.speculative_s, longest, "good"),
        _RaceLane("off", race.off_s, longest, "warning"),
    ]


def _verdict(race: Race, is_exact: bool) -> list[tuple[str, str]]:
    if not race.finished:
        return [(f"the same seed with speculation off: {race.done:,} of {race.tokens:,}", "muted")]
    if race.first_difference is not None:
        why = "" if is_exact else ", as they may with kernels that are not exact"
        return [(f"✗ the tokens differ from number {race.first_difference + 1:,}{why}", "error")]
    speed = f" · {race.speedup:.2f}{figures.TIMES} the speed of off" if race.speedup else ""
    return [(f"✓ all {race.tokens:,} tokens identical", "good"), (speed, "figure")]
