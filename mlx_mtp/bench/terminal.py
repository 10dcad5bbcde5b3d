"""A report on a terminal."""

from rich.bar import Bar
from rich.console import Console, RenderableType
from rich.table import Table as Grid
from rich.text import Text

from mlx_mtp.bench.document import Document, Table, visible

_NARROWEST_BAR, _WIDEST_BAR = 8, 60
_ASCII = str.maketrans({"÷": "/", "±": "+-"})


def print_report(document: Document, console: Console) -> None:
    facts = Grid.grid(padding=(0, 2))
    facts.add_column(style="dim", no_wrap=True)
    facts.add_column(overflow="fold")
    for name, value in document.facts.items():
        facts.add_row(name, _text(value, console))
    console.print(facts)

    for table in document.tables:
        console.print()
        console.print(_text(table.title, console), style="bold")
        console.print(_grid(table, console), crop=False)
        if table.caption:
            console.print(_text(table.caption, console))

    console.print()
    for note in document.notes:
        console.print(_text(f"Note: {note}", console))
    console.print(_text(f"Verdict: {document.verdict}", console), style="bold", soft_wrap=True)


def _grid(table: Table, console: Console) -> Grid:
    headings = [[_text(line, console) for line in each.split("\n")] for each in table.headings]
    rows = [[_text(cell, console) for cell in row] for row in table.rows]
    widths = [
        max(text.cell_len for text in [*heading, *(row[column] for row in rows)])
        for column, heading in enumerate(headings)
    ]
    gap = 2 if sum(widths) + 2 * len(widths) <= console.width else 1
    width = sum(widths) + gap * (len(widths) - 1)

    cells: list[list[RenderableType]] = [[*row] for row in rows]
    if table.chart is not None:
        bar_width = min(max(console.width - width - gap, _NARROWEST_BAR), _WIDEST_BAR)
        for row, bar in zip(cells, table.chart.bars, strict=True):
            row.append(_bar(bar.value / table.chart.extent, bar_width, bar.is_baseline, console))
        headings.append([])
        width += gap + bar_width

    # A set width, so that a narrow terminal wraps the rows and never drops digits.
    grid = Grid(box=None, padding=(0, 0, 0, gap), pad_edge=False, header_style="dim", width=width)
    for column, heading in enumerate(headings):
        is_number = 0 < column < len(widths)
        grid.add_column(Text("\n").join(heading), justify="right" if is_number else "left")
    for row in cells:
        grid.add_row(*row)
    return grid


def _bar(share: float, width: int, is_baseline: bool, console: Console) -> RenderableType:
    if console.options.ascii_only:
        return Text(("#" * round(share * width)).ljust(width))
    return Bar(1, 0, share, width=width, color="bright_black" if is_baseline else "cyan")


def _text(text: str, console: Console) -> Text:
    """As `Text`, which rich never reads as markup."""
    text = visible(text)
    if console.options.ascii_only:
        text = text.translate(_ASCII).encode("ascii", "backslashreplace").decode()
    return Text(text)
