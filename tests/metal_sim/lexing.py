"""Small aids for searching a kernel's text."""

import re

COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)


def blank(text: str) -> str:
    """Spaces in place of the text, keeping every offset and line number."""
    return re.sub(r"[^\n]", " ", text)


def without_comments(text: str) -> str:
    return COMMENT_OR_STRING.sub(lambda m: m[0] if m[0][0] == '"' else blank(m[0]), text)


def without_comments_or_strings(text: str) -> str:
    return COMMENT_OR_STRING.sub(lambda match: blank(match[0]), text)


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1
