"""A report as Markdown."""

import re
from collections.abc import Iterable

from mlx_mtp.bench.document import Document, Table, visible

# An underscore inside a word is never emphasis. GitHub also acts on $, @ and #.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)")


def as_markdown(document: Document) -> str:
    blocks = [
        f"## {_text(document.title)}",
        f"**Verdict:** {_text(document.verdict)}",
        "\n".join(f"- **{name}:** {_text(value)}" for name, value in document.facts.items()),
    ]
    for table in document.tables:
        blocks += [f"### {_text(table.title)}", _table(table), _text(table.caption)]
    if document.notes:
        blocks += ["### Notes", "\n".join(f"- {_text(note)}" for note in document.notes)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _table(table: Table) -> str:
    headings = _row(heading.replace("/\n", "/").replace("\n", " ") for heading in table.headings)
    alignment = "|:--|" + "--:|" * (len(table.headings) - 1)
    return "\n".join([headings, alignment, *map(_row, table.rows)])


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", visible(text))
