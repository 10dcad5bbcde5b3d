"""Rich's Markdown, adjusted for chat: nothing that a model wrote is dropped or cut short."""

from typing import ClassVar

from markdown_it import MarkdownIt
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.rule import Rule
from rich.table import Table

# Without these rules, tags, images and link definitions stay as the text that they are.
_PARSER = (
    MarkdownIt("commonmark", {"html": False})
    .enable(["strikethrough", "table"])
    .disable(["image", "reference"])
)


class _Heading(markdown.Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.text


class _Rule(markdown.HorizontalRule):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Rule(style="markdown.hr")


class _Table(markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            if isinstance(table, Table):
                table.show_edge = False
                table.collapse_padding = False
                for column in table.columns:
                    column.overflow = "fold"
            yield table


class ChatMarkdown(markdown.Markdown):
    elements: ClassVar[dict[str, type[markdown.MarkdownElement]]] = {
        **markdown.Markdown.elements,
        "heading_open": _Heading,
        "hr": _Rule,
        "table_open": _Table,
    }

    def __init__(self, source: str, code_theme: str) -> None:
        # The base class would build a parser of its own for each block of each frame.
        self.markup = source
        self.parsed = _PARSER.parse(source)
        self.code_theme = self.inline_code_theme = code_theme
        self.justify = self.inline_code_lexer = None
        self.style = "none"
        self.hyperlinks = False  # so that a link's address is in plain sight
        for token in self._flatten_tokens(self.parsed):
            if token.type == "softbreak":
                token.type = "hardbreak"  # poems and addresses keep their lines
