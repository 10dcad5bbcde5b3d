"""Gets from MLX the exact text that it would hand to Apple's compiler."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx

PARAMETER = re.compile(r"  (?P<type>.+) (?P<name>\w+) \[\[(?P<attribute>[\w()]+)\]\](,|\) \{)\n")
INSTANTIATION = re.compile(r"\ntemplate \[\[host_name\(.*decltype\((?P<callee>.*)\) .*;\n\Z")


@dataclass(frozen=True)
class Parameter:
    type: str
    name: str
    is_buffer: bool


@dataclass(frozen=True)
class KernelText:
    text: str
    definition: str  # The text without its closing template instantiation.
    callee: str  # The function's name, with its template arguments.
    parameters: tuple[Parameter, ...]
    body_start: int

    @property
    def buffers(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.is_buffer]


def export_text(kernel: Callable, inputs: Sequence[mx.array], **call_arguments) -> KernelText:
    """Call a real `mx.fast.metal_kernel` inside an export, where it works without Metal."""
    records: list[dict] = []
    mx.export_function(
        records.append, lambda *traced: kernel(inputs=list(traced), **call_arguments), list(inputs)
    )
    (record,) = (record for record in records if record.get("name") == "CustomKernel")
    function_name, text = record["arguments"][:2]
    return parse_text(function_name, text)


def parse_text(function_name: str, text: str) -> KernelText:
    opening = f"[[kernel]] void {function_name}(\n"
    position = text.index(opening) + len(opening)
    parameters = []
    while match := PARAMETER.match(text, position):
        is_buffer = match["attribute"].startswith("buffer(")
        parameters.append(Parameter(match["type"], match["name"], is_buffer))
        position = match.end()

    instantiation = INSTANTIATION.search(text)
    return KernelText(
        text=text,
        definition=text[: instantiation.start()] if instantiation else text,
        callee=instantiation["callee"] if instantiation else function_name,
        parameters=tuple(parameters),
        body_start=position,
    )
