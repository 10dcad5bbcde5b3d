"""Reads the little that the simulator needs from a kernel's unoptimised LLVM IR."""

import re

DEFINITION = re.compile(r"^define [^@]*@([\w.$]+)\(.*?^}", re.MULTILINE | re.DOTALL)
CALL = re.compile(r"\bcall [^@\n]*@([\w.$]+)\(")
LOCATION = re.compile(r"^!(\d+) = (?:distinct )?!DILocation\(line: (\d+)", re.MULTILINE)
DEBUG_REFERENCE = re.compile(r",? !dbg !(\d+)")


class Module:
    def __init__(self, text: str):
        self.text = text
        self.callees = {
            function[1]: set(CALL.findall(function[0])) for function in DEFINITION.finditer(text)
        }
        self._lines = {number: int(line) for number, line in LOCATION.findall(text)}

    def source_line(self, instruction: str) -> int:
        """The kernel's line for an instruction, or 0 for one in the simulator's headers."""
        reference = DEBUG_REFERENCE.search(instruction)
        return self._lines.get(reference[1], 0) if reference else 0

    def reachable_from(self, function: str) -> set[str]:
        reached: set[str] = set()
        pending = [function]
        while pending:
            new = self.callees.get(pending.pop(), set()) - reached
            reached |= new
            pending.extend(new)
        return reached
