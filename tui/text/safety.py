"""Keeping text from a user or a model from driving the terminal."""

# One visible character for each, so that positions in the text stay the same.
_VISIBLE = {
    **{code: 0x2400 + code for code in range(0x20) if chr(code) not in "\n\t"},
    0x7F: 0x2421,
    **dict.fromkeys(range(0x80, 0xA0), 0xFFFD),
    **dict.fromkeys(range(0xD800, 0xE000), 0xFFFD),
    # Separators and direction overrides, which would rearrange the rest of the screen's row.
    **dict.fromkeys([*range(0x2028, 0x202F), *range(0x2066, 0x206A)], 0xFFFD),
}


def visible(text: str) -> str:
    """Control characters as their pictures, such as ␛."""
    return text.translate(_VISIBLE)


def one_line(text: str, length: int) -> str:
    line = " ".join(visible(text.lstrip()[: 4 * length]).split())
    return line if len(line) <= length else line[: length - 1].rstrip() + "…"
