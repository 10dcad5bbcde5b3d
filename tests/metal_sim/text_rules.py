"""Rules of Metal that show in a kernel's text, and that clang would not enforce."""

import re
from collections.abc import Iterator

from .errors import Refusal
from .export import KernelText
from .lexing import line_at, without_comments_or_strings

MAX_BUFFERS = 31

SPACE = r"(?:device|constant|threadgroup|thread)"
BUILT_IN_TYPE = (
    r"(?:packed_)?(?:bool|u?char|u?short|u?int|u?long|half|bfloat|float)[234]?"
    r"|void|unsigned|size_t|u?int\d+_t|b?float16_t|(?:packed_)?vec|atomic(?:_u?int|_float)?"
    r"|simdgroup_(?:matrix|[a-z]+8x8)"
)
QUALIFIERS = rf"(?:(?:const|volatile|unsigned|signed|{SPACE})\b\s*)*"
TYPE_DECLARATION = re.compile(
    r"\b(?:typename|class|struct)\s+(\w+)\b(?!::)|\busing\s+(\w+)\s*=|\btypedef\b[^;]*?(\w+)\s*;"
)

FORBIDDEN = {
    r"\bdouble\b": "Metal has no double",
    r"\blong\s+long\b": "Metal has no long long",
    r"\bstd\s*::": "Metal has no standard library (std::)",
    r"(?<!\[\[)\b(?:kernel|vertex|fragment)\b": "`{}` is a reserved name",
    rf"\b(?:{BUILT_IN_TYPE}|auto)\s+{SPACE}\s*[=;,)\[]": "an address space is a reserved name",
}

# The simulator has no stage-in grid to take these from.
UNSUPPORTED_ATTRIBUTES = {"grid_origin", "grid_size"}


def check_text(kernel: KernelText) -> None:
    check_signature(kernel)
    code = without_comments_or_strings(kernel.definition)
    for pattern, reason in FORBIDDEN.items():
        if match := re.search(pattern, code):
            raise Refusal(reason.format(match[0]), line_at(code, match.start()))
    for offset in pointers_without_space(code):
        reason = "a pointer or reference needs an address space"
        raise Refusal(reason, line_at(code, offset))


def check_signature(kernel: KernelText) -> None:
    if len(kernel.buffers) > MAX_BUFFERS:
        raise Refusal(f"{len(kernel.buffers)} buffers, and Metal binds {MAX_BUFFERS} at most")
    attributes = {parameter.name for parameter in kernel.parameters if not parameter.is_buffer}
    if {"thread_execution_width", "threads_per_simdgroup"} <= attributes:
        raise Refusal("thread_execution_width and threads_per_simdgroup cannot both appear")
    for name in attributes & UNSUPPORTED_ATTRIBUTES:
        raise Refusal(f"`{name}` is a reserved name: MLX makes it a parameter")


def pointers_without_space(code: str) -> Iterator[int]:
    """A `*` or `&` after a type's name cannot be arithmetic, so it declares a pointer."""
    for name, start, end in [(BUILT_IN_TYPE, 0, len(code)), *declared_types(code)]:
        pointer = re.compile(
            rf"\b{QUALIFIERS}(?:metal::)?\b(?:{name})\b\s*(?:<[^<>;(){{}}]*>\s*)?{QUALIFIERS}[*&]"
        )
        array_reference = re.compile(
            rf"\b{QUALIFIERS}\b(?:{name})\b\s*{QUALIFIERS}\(\s*[*&]\s*\w*\s*\)\s*\["
        )
        for pattern in (pointer, array_reference):
            for match in pattern.finditer(code, start, end):
                if not re.search(rf"\b{SPACE}\b", match[0]):
                    yield match.start()


def declared_types(code: str) -> Iterator[tuple[str, int, int]]:
    """Each type that the kernel names, with the span in which the name means that type."""
    for match in TYPE_DECLARATION.finditer(code):
        name = match[match.lastindex]
        is_template_parameter = code[: match.start()].rstrip().endswith(("<", ","))
        if is_template_parameter:
            yield name, match.end(), end_of_block(code, code.find("{", match.end()) + 1)
        elif not re.match(rf"[^;{{]*\b{SPACE}\b", code[match.start() :]):
            yield name, match.end(), end_of_block(code, match.end())


def end_of_block(code: str, inside: int) -> int:
    depth = 1
    for brace in re.finditer(r"[{}]", code[inside:]):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return inside + brace.start()
    return len(code)
