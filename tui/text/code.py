"""Highlighting code."""

from functools import cache, lru_cache

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.styles import get_style_by_name
from pygments.token import Error, Token
from pygments.util import ClassNotFound
from rich.style import Style
from rich.text import Text
from textual.strip import Strip

from mlx_mtp.tui.text.canvas import Canvas

_Tokens = tuple[tuple[object, str], ...]
_MARGIN = Text("  ")


def highlight(source: str, language: str, canvas: Canvas) -> list[Strip]:
    lines: list[list[tuple[object, str]]] = [[]]
    for kind, text in _lexer(language).get_tokens(source.removesuffix("\n") + "\n"):
        first, *others = text.split("\n")
        lines[-1].append((kind, first))
        lines += [[(kind, other)] for other in others]
    return [strip for line in lines[:-1] for strip in _draw_line(tuple(line), canvas)]


# A growing block is lexed again in each frame, but few of its lines change.
@lru_cache(maxsize=512)
def _draw_line(tokens: _Tokens, canvas: Canvas) -> list[Strip]:
    theme = canvas.palette.code_theme
    text = Text.assemble(*((text, _token_style(theme, kind)) for kind, text in tokens))
    return canvas.wrap(text, _MARGIN)


@lru_cache(maxsize=64)
def _lexer(language: str) -> Lexer:
    try:
        return get_lexer_by_name(language, stripnl=False, tabsize=4)
    except ClassNotFound:
        return get_lexer_by_name("text", stripnl=False, tabsize=4)


@cache
def _token_style(theme: str, kind: object) -> Style:
    styles = get_style_by_name(theme)
    # Code that is still being written is full of what a lexer calls errors.
    known = kind if styles.styles_token(kind) and kind is not Error else Token
    style = styles.style_for_token(known)
    return Style(color=f"#{style['color']}" if style["color"] else None, italic=style["italic"])
