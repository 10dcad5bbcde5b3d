"""Cutting Markdown into blocks, and drawing them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_mtp.tui.palette import PALETTES
from mlx_mtp.tui.text.blocks import Plain, Prose, SourceBlock
from mlx_mtp.tui.text.canvas import Canvas
from mlx_mtp.tui.text.layout import Layout
from mlx_mtp.tui.text.splitting import MarkdownSplitter, PlainSplitter, code_blocks

CANVAS = Canvas(PALETTES["dark"], 60)
PIECES = [
    *("```", "~~~", "py", "\n", "\n\n", "    ", "- ", "1. ", "# ", "> ", "**", "`", "|a|b|\n"),
    *("|-|-|\n", "[x](", ")", "&#27;", "\x1b", "\r", "\t", "漢", "word " * 90, "x" * 1500),
]
LONG_ANSWERS = {
    "code": "```python\n" + "".join(f"w{n}w = {n}\n" for n in range(900)),
    "list": "".join(f"- w{n}w\n" for n in range(900)),
    "line": "".join(f"w{n}w " for n in range(900)),
    "table": "|a|b|\n|-|-|\n" + "".join(f"|w{n}w|x|\n" for n in range(900)),
    "quote": "".join(f"> w{n}w\n" for n in range(900)),
}


def draw(text):
    return [line for block in MarkdownSplitter().blocks(text) for line in block.draw(CANVAS)]


def shown(text):
    return "\n".join(line.text.strip() for line in draw(text))


@given(st.lists(st.sampled_from(PIECES), max_size=25))
def test_streaming_ends_as_one_shot_does_and_any_text_draws(pieces):
    text = "".join(pieces)
    for make in (MarkdownSplitter, lambda: PlainSplitter(Plain(""))):
        streaming = make()
        for count in range(len(pieces)):
            streaming.blocks("".join(pieces[:count]))
        assert streaming.blocks(text) == make().blocks(text)
    for line in draw(text):
        assert sum(segment.cell_length for segment in line) == CANVAS.width
        assert not set(line.text) & set("\x1b\r\n\t")


@pytest.mark.parametrize("text", LONG_ANSWERS.values(), ids=LONG_ANSWERS)
def test_a_frame_redraws_little_of_a_long_answer_and_nothing_is_lost(text):
    splitter = MarkdownSplitter()
    before = splitter.blocks(text[:-4])
    changed = [block for block in splitter.blocks(text) if block not in before]
    assert 0 < sum(len(b.source) for b in changed if isinstance(b, SourceBlock)) <= 2000
    assert {f"w{n}w" for n in range(900)} <= set(shown(text).split())


def test_lines_far_from_the_view_are_dropped_and_keep_their_place():
    layout, blocks = Layout(CANVAS), [Prose(f"{n}\n\n\n\nend") for n in range(600)]
    layout.replace_from(0, blocks)
    for top in range(0, 1800, 30):
        assert layout.lines(top, 30)[0].text.strip() == str(top // 3)
    assert layout._lines[0] is None
    layout.replace_from(0, [Prose(block.source) for block in blocks])
    assert layout.height == 1800 and layout.lines(3, 1)[0].text.strip() == "1"


def test_markdown_is_rendered():
    assert shown("# Title\nSome **bold**\nverse\n\n- a\n- b\n\n[x](http://y) ![i](z)") == (
        "Title\n\nSome bold\nverse\n\n• a\n• b\n\nx (http://y) !i (z)"
    )


def test_a_loose_list_keeps_counting():
    assert shown("1. a\n\n1. b\n\n1. c").split() == ["1", "a", "2", "b", "3", "c"]


def test_code_is_highlighted_and_a_long_docstring_stays_one_colour():
    lines = draw('```python\ndef f():\n    """\n' + "    for a while\n" * 50 + '    """\n```')
    assert len({s.style.color for s in lines[1] if s.text.strip()}) == 3
    assert len({s.style.color for line in lines[3:-2] for s in line if s.text.strip()}) == 1


def test_code_blocks_are_found_in_lists_and_inside_longer_fences():
    text = "1. Run\n   ```sh\n   ls\n     -l\n   ```\n````md\n```\nx\n```\n````\n```inline``` no"
    found = [(code.language, code.source) for code in code_blocks(text)]
    assert found == [("sh", "ls\n  -l\n"), ("md", "```\nx\n```\n")]
