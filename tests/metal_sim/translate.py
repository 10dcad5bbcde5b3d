"""Turns a kernel's Metal into C++ that clang accepts, leaving every line where it was."""

import itertools
import re

from .export import KernelText, Parameter
from .lexing import without_comments

ENTRY_POINT = "__sim_kernel"

METAL_INCLUDE = re.compile(r"#[ \t]*include[ \t]*<metal_\w+>")
FLOAT_LITERAL = re.compile(
    r"""(?<![\w.])
    (?P<number>
        (?:\d+\.\d*|\.\d+)(?:e[+-]?\d+)? | \d+e[+-]?\d+ | 0x[\da-f]*\.?[\da-f]*p[+-]?\d+
    )
    (?P<suffix>h|bf|)(?![\w.])""",
    re.VERBOSE | re.IGNORECASE,
)
LITERAL_FORMS = {"": "{}f", "h": "{}f16", "bf": "bfloat({}f)"}

DECLARATOR = r"(\w+)\s*((?:\[[^\]]*\]\s*)*)"
THREADGROUP_DECLARATION = re.compile(
    rf"""(?:alignas\(\w+\)\ *)? \bthreadgroup\s+
    (?P<type>[\w:\s]+? (?:<[^;=]*>\s*|\s))
    (?P<declarators>{DECLARATOR}(?:,\s*{DECLARATOR})*);""",
    re.VERBOSE,
)


def translate(kernel: KernelText) -> str:
    code = without_comments(kernel.definition)
    # Only the kernel's body may declare threadgroup memory; anywhere else clang refuses it.
    head, body = code[: kernel.body_start], code[kernel.body_start :]
    code = METAL_INCLUDE.sub("", head) + share_threadgroup_variables(body)
    return FLOAT_LITERAL.sub(single_precision_literal, code) + entry_point(kernel)


def single_precision_literal(match: re.Match) -> str:
    """`1.0` is a float in Metal and a double in C++."""
    return LITERAL_FORMS[match["suffix"].lower()].format(match["number"])


def share_threadgroup_variables(body: str) -> str:
    """Rewrite each threadgroup variable as a reference to memory that the group shares."""
    indices = itertools.count()

    def as_reference(element: str, name: str, extents: str) -> str:
        index = next(indices)
        alias = f"__sim_type{index}"
        address = f'__sim_threadgroup_variable({index}, sizeof({alias}), "{name}")'
        return (
            f"typedef threadgroup {element} {alias}{extents}; "
            f"{alias}& {name} = *({alias}*){address};"
        )

    def rewrite(match: re.Match) -> str:
        declarators = re.findall(DECLARATOR, match["declarators"])
        references = " ".join(as_reference(match["type"], *found) for found in declarators)
        return references.replace("\n", " ") + "\n" * match[0].count("\n")

    return THREADGROUP_DECLARATION.sub(rewrite, body)


def entry_point(kernel: KernelText) -> str:
    arguments = ", ".join(itertools.starmap(argument, enumerate(kernel.parameters)))
    declaration = f'extern "C" __attribute__((nodebug)) void {ENTRY_POINT}()'
    return f"\n{declaration} {{ {kernel.callee}({arguments}); }}\n"


def argument(index: int, parameter: Parameter) -> str:
    if parameter.is_buffer and parameter.type.endswith("&"):
        return f"*({parameter.type[:-1]}*)__sim_buffer({index})"
    if parameter.is_buffer:
        return f"({parameter.type})__sim_buffer({index})"
    attribute = f"__sim_thread.{parameter.name}"
    if parameter.type == "uint3":
        return f"uint3({attribute}[0], {attribute}[1], {attribute}[2])"
    return attribute
