"""Where each block of a transcript lies. A block has a guessed height until it is drawn."""

from bisect import bisect_right
from itertools import accumulate

from textual.strip import Strip

from mlx_mtp.tui.text.blocks import Block
from mlx_mtp.tui.text.canvas import Canvas

# Drawn lines take memory and slow the garbage collector, so only those near the view are kept.
_BLOCKS_KEPT = 200


class Layout:
    def __init__(self, canvas: Canvas) -> None:
        self.canvas = canvas
        self.blocks: list[Block] = []
        self._lines: list[list[Strip] | None] = []
        self._heights: list[int] = []
        self._drawn_lately = 0
        self._tops = [0]  # of each block, and then the bottom of the last

    @property
    def height(self) -> int:
        return self._tops[-1]

    def top_of(self, index: int) -> int:
        return self._tops[min(index, len(self.blocks))]

    def index_at(self, row: int) -> int:
        return max(min(bisect_right(self._tops, row), len(self.blocks)) - 1, 0)

    def replace_from(self, start: int, blocks: list[Block]) -> None:
        """Blocks that were there before keep their drawn lines."""
        same = 0
        for old, new in zip(self.blocks[start:], blocks, strict=False):
            if old is not new:
                break
            same += 1
        start, blocks = start + same, blocks[same:]
        drawn = dict(zip(self.blocks[start:], self._lines[start:], strict=True))
        heights = dict(zip(self.blocks[start:], self._heights[start:], strict=True))
        self.blocks[start:] = blocks
        self._lines[start:] = [drawn.get(block) for block in blocks]
        width = self.canvas.width
        self._heights[start:] = [heights.get(b) or b.guess_height(width) for b in blocks]
        self._place_from(start)

    def use_canvas(self, canvas: Canvas) -> None:
        blocks = self.blocks.copy()
        self.replace_from(0, [])
        self.canvas = canvas
        self.replace_from(0, blocks)

    def draw_after(self, index: int, rows: int) -> None:
        """Draw blocks from `index` down until they fill `rows`."""
        while rows > 0 and index < len(self.blocks):
            rows -= len(self._draw(index))
            index += 1

    def draw_before(self, index: int, rows: int) -> None:
        """Draw the blocks above `index` until they fill `rows`."""
        while rows > 0 and index > 0:
            index -= 1
            rows -= len(self._draw(index))

    def lines(self, top: int, count: int) -> list[Strip]:
        index = self.index_at(top)
        if self._drawn_lately > _BLOCKS_KEPT:
            self._forget_far_from(index)
        skip = top - self._tops[index]
        lines: list[Strip] = []
        while len(lines) < skip + count and index < len(self.blocks):
            lines += self._draw(index)
            index += 1
        return lines[skip : skip + count]

    def _draw(self, index: int) -> list[Strip]:
        lines = self._lines[index]
        if lines is None:
            lines = self._lines[index] = self.blocks[index].draw(self.canvas)
            self._drawn_lately += 1
            if len(lines) != self._heights[index]:
                self._heights[index] = len(lines)
                self._place_from(index)
        return lines

    def _forget_far_from(self, index: int) -> None:
        near = slice(max(index - _BLOCKS_KEPT // 2, 0), index + _BLOCKS_KEPT // 2)
        kept, self._lines = self._lines[near], [None] * len(self.blocks)
        self._lines[near] = kept
        self._drawn_lately = 0

    def _place_from(self, start: int) -> None:
        self._tops[start:] = accumulate(self._heights[start:], initial=self._tops[start])
