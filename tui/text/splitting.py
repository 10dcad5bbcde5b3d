"""Cutting a growing message into blocks, so that a frame redraws only the last of them.

Cuts are decided from whole lines, so they are the same whether the text streams or comes at once.
"""

import copy
import re
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from mlx_mtp.tui.text.blocks import GAP, Block, Code, CodeFooter, CodeHeader, Plain, Prose

# In characters. Past the first a block ends where it can, and past the second wherever it is.
_SHORT_BLOCK, _LONG_BLOCK = 400, 2000
_FENCE = re.compile(r"( *)(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)")
_LIST_ITEM = re.compile(r"(?:[-*+]|(\d{1,9})[.)]) ")
_TABLE_RULE = re.compile(r"(?=.*\|)(?=.*-)[-|: ]+$")


def whole_lines(text: str, start: int) -> Iterator[str]:
    """The lines from `start` that can no longer change. A very long one comes in pieces."""
    while True:
        limit = start + _LONG_BLOCK
        end = text.find("\n", start, limit) + 1
        if not end:
            if len(text) < limit:
                return
            breaks = (text.rfind(mark, start + _SHORT_BLOCK, limit) + 1 for mark in (". ", " "))
            end = next(filter(None, breaks), limit)
        yield text[start:end]
        start = end


class PlainSplitter:
    """Blocks that look like `template`."""

    def __init__(self, template: Plain) -> None:
        self._template = template
        self._done: list[Block] = []
        self._start = 0

    def blocks(self, text: str, origins: str = "") -> list[Block]:
        """`text` must begin with the text of the last call."""
        end = self._start
        for line in whole_lines(text, self._start):
            end += len(line)
            if end - self._start >= _SHORT_BLOCK:
                self._done.append(self._block(text, origins, end))
                self._start = end
        rest = [self._block(text, origins, len(text))] if self._start < len(text) else []
        return self._done + rest

    def _block(self, text: str, origins: str, end: int) -> Block:
        part = slice(self._start, end)
        return replace(self._template, source=text[part], origins=origins[part])


class _Fence(NamedTuple):
    indent: int
    marker: str
    language: str


class MarkdownSplitter:
    def __init__(self) -> None:
        self._done: list[Block] = []
        self._read = 0
        self._open = ""  # the source of the block that is still growing
        self._fence: _Fence | None = None
        self._fences_seen = 0
        self._gap_due = False
        self._has_blocks = False

    def blocks(self, text: str) -> list[Block]:
        """`text` must begin with the text of the last call."""
        for line in whole_lines(text, self._read):
            self._read += len(line)
            self._take(line)
        # A copy treats the text as ended, while this one stays ready for more.
        ending = copy.copy(self)
        ending._done = []
        if rest := text[self._read :]:
            ending._take(rest)
        ending._end_section()
        return self._done + ending._done

    def _take(self, line: str) -> None:
        if self._fence is not None:
            self._take_code(line, self._fence)
        elif match := _FENCE.match(line):
            self._end_section()
            self._fence = _Fence(len(match[1]), match[2], match[3])
            self._add(CodeHeader(self._fence.language, self._fences_seen))
            self._fences_seen += 1
        elif line.strip():
            self._take_prose(line)
        elif self._open and not self._open.endswith("\n\n"):
            self._open += "\n"

    def _take_code(self, line: str, fence: _Fence) -> None:
        indent, word = len(line) - len(line.lstrip(" ")), line.strip()
        if word.startswith(fence.marker) and len(set(word)) == 1 and indent < fence.indent + 4:
            self._end_section()
            return
        self._open += line[min(indent, fence.indent) :]
        size = len(self._open)
        if size >= _LONG_BLOCK or (size >= _SHORT_BLOCK and _ends_outside_strings(self._open)):
            self._close_block()

    def _take_prose(self, line: str) -> None:
        after_blank = self._open.endswith("\n\n")
        if after_blank and not line[0].isspace():
            line = self._renumbered(line)
            self._end_section()
        elif len(self._open) >= _SHORT_BLOCK and _LIST_ITEM.match(line):
            line = self._renumbered(line)
            self._close_block()
        elif len(self._open) + len(line) > _LONG_BLOCK:
            header = _table_header(self._open)
            self._close_block()
            self._open = header
            self._gap_due = self._gap_due or after_blank or bool(header)
        self._open += line

    def _renumbered(self, line: str) -> str:
        """Markdown counts on from a list's first number, so a cut must not restart the count."""
        item, first = _LIST_ITEM.match(line), _LIST_ITEM.match(self._open)
        if not (item and item[1] and first and first[1]):
            return line
        number = str(int(first[1]) + len(re.findall(r"^\d+[.)] ", self._open, re.MULTILINE)))
        return number + line[item.end(1) :] if int(item[1]) < int(number) else line

    def _end_section(self) -> None:
        self._close_block()
        if self._fence is not None:
            self._add(CodeFooter())
            self._fence = None
        self._gap_due = self._has_blocks

    def _close_block(self) -> None:
        source, self._open = self._open, ""
        if source and self._fence is not None:
            self._add(Code(source, self._fence.language))
        elif source:
            # What is left of a list item after its code block would be read as indented code.
            self._add(Prose(textwrap.dedent(source).rstrip()))

    def _add(self, block: Block) -> None:
        self._done += [GAP, block] if self._gap_due else [block]
        self._gap_due, self._has_blocks = False, True


def code_blocks(text: str) -> list[Code]:
    """Each fenced block of a message, whole."""
    found: list[Code] = []
    for block in MarkdownSplitter().blocks(text):
        if isinstance(block, CodeHeader):
            found.append(Code("", block.language))
        elif isinstance(block, Code):
            found[-1] = Code(found[-1].source + block.source, block.language)
    return found


def _ends_outside_strings(code: str) -> bool:
    """Whether a lexer that starts afresh after this code is likely to be right."""
    closed = all(code.count(quote) % 2 == 0 for quote in ('"""', "'''", "`"))
    return closed and code.rfind("/*") <= code.rfind("*/")


def _table_header(source: str) -> str:
    """The two lines that a table must repeat to go on after a cut."""
    header = source.splitlines(keepends=True)[:2]
    is_table = len(header) == 2 and _TABLE_RULE.match(header[1]) and not source.endswith("\n\n")
    return "".join(header) if is_table and len("".join(header)) < _LONG_BLOCK // 2 else ""
