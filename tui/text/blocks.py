"""The pieces of a transcript. Each is small and immutable, and is drawn only once it is seen."""

from dataclasses import dataclass, replace
from itertools import groupby

from rich.text import Text
from textual.strip import Strip

from mlx_mtp.tui.records import FROM_DRAFT
from mlx_mtp.tui.text.canvas import Canvas
from mlx_mtp.tui.text.safety import one_line, visible

# (text, style)
Spans = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Block:
    """By itself, an empty line."""

    def draw(self, canvas: Canvas) -> list[Strip]:
        return [canvas.line()]

    def guess_height(self, width: int) -> int:
        return 1


GAP = Block()


@dataclass(frozen=True)
class Label(Block):
    """The app's own words."""

    spans: Spans
    margin: tuple[str, str] = ("", "none")

    def draw(self, canvas: Canvas) -> list[Strip]:
        text = Text.assemble(*((visible(text), style) for text, style in self.spans))
        return canvas.wrap(text, Text(*self.margin))


@dataclass(frozen=True)
class ThinkingHeader(Label):
    """A click on it folds or unfolds the thinking."""


@dataclass(frozen=True)
class SourceBlock(Block):
    """A piece of a message."""

    source: str

    def guess_height(self, width: int) -> int:
        return max(self.source.count("\n"), len(self.source) // width + 1)


@dataclass(frozen=True)
class Plain(SourceBlock):
    """Text as it was written. With `origins`, it is coloured by them."""

    style: str = "none"
    margin: tuple[str, str] = ("", "none")
    base: str = "page"
    origins: str = ""

    def draw(self, canvas: Canvas) -> list[Strip]:
        text = Text(visible(self.source.removesuffix("\n")), "" if self.origins else self.style)
        start = 0
        for origin, run in groupby(self.origins):
            end = start + len(list(run))
            text.stylize("xray.draft" if origin == FROM_DRAFT else "xray.trunk", start, end)
            start = end
        return replace(canvas, base=self.base).wrap(text, Text(*self.margin))


@dataclass(frozen=True)
class Prose(SourceBlock):
    def draw(self, canvas: Canvas) -> list[Strip]:
        from mlx_mtp.tui.text.markdown import ChatMarkdown  # the first screen does not wait for it

        source = visible(self.source.replace("\r\n", "\n"))
        try:
            lines = canvas.wrap(ChatMarkdown(source, canvas.palette.code_theme))
        except Exception:  # no Markdown, however malformed, is worth a crash
            lines = []
        filled = [index for index, line in enumerate(lines) if line.text.strip()]
        return lines[filled[0] : filled[-1] + 1] if filled else Plain(self.source).draw(canvas)


@dataclass(frozen=True)
class CodeHeader(Block):
    """The top of a message's `index`th code block. A click on it copies the code."""

    language: str
    index: int

    def draw(self, canvas: Canvas) -> list[Strip]:
        language = Text(f"  {one_line(self.language, 30)}", "muted")
        return [replace(canvas, base="raised").line(language, Text("copy  ", "muted"))]


@dataclass(frozen=True)
class Code(SourceBlock):
    language: str

    def draw(self, canvas: Canvas) -> list[Strip]:
        from mlx_mtp.tui.text.code import highlight

        source = visible(self.source.replace("\r\n", "\n"))
        return highlight(source, self.language, replace(canvas, base="raised"))


@dataclass(frozen=True)
class CodeFooter(Block):
    def draw(self, canvas: Canvas) -> list[Strip]:
        return [replace(canvas, base="raised").line()]
