"""What the simulator raises."""


class CompileError(RuntimeError):
    """Metal would refuse to build this kernel. MLX reports that as a RuntimeError too."""


class KernelFault(AssertionError):
    """The kernel did something undefined.

    Not a RuntimeError: a GPU raises nothing here, so code that falls back when a kernel fails to
    build must not hide it.
    """


class Refusal(Exception):
    """A rule of Metal's that the text breaks, before it is worded as a CompileError."""

    def __init__(self, reason: str, line: int = 0):
        super().__init__(reason)
        self.line = line


def quote_line(text: str, line: int) -> str:
    """The tail of a message that points at a line of the kernel; empty if the line is unknown."""
    lines = text.split("\n")
    return f"\n  line {line}: {lines[line - 1].strip()}" if 0 < line <= len(lines) else ""
