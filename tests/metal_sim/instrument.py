"""Puts the runtime's checks into a kernel's IR.

This comes before optimisation, so the checks and byte counts follow the source as written.
"""

import itertools
import re

from .ir import CALL, DEBUG_REFERENCE, Module

MEETINGS = {"__sim_meet_simdgroup", "__sim_meet_threadgroup"}
CONSTANT_SPACE = "2"
# A slice's place in its buffer is known only modulo this.
MAX_ALIGNMENT = 16

POINTER = r"ptr addrspace\((?P<space>\d)\) (?P<address>.+)"
LOAD_OR_STORE = re.compile(
    r"(?P<head>  (?:%\S+ = )?(?P<verb>load|store) (?:volatile )?"
    r"(?P<type><[^>]+>|ptr addrspace\(\d\)|\w+)[^,]*), " + POINTER + r", align (?P<alignment>\d+)"
)
COPY = re.compile(
    r"  call void @llvm\.mem(?:cpy|move)\.p\d\.p\d\.i64"
    r"\((?P<target>ptr .+), (?P<source>ptr (?:addrspace\(\d\) )?align .+), "
    r"i64 (?P<size>\S+), i1 \w+\)"
)
COPY_OPERAND = re.compile(
    r"ptr addrspace\((?P<space>\d)\) align (?P<alignment>\d+) (?P<address>.+)"
)
LOOP_REFERENCE = re.compile(r", !llvm\.loop !\d+")

PROBES = """
@__sim_line = external global i32
@__sim_call_path = external global i64
@__sim_loops_left = external global i64
declare ptr @__sim_load(i64, i64, i64) nounwind
declare ptr @__sim_load_constant(i64, i64, i64) nounwind
declare ptr @__sim_store(i64, i64, i64) nounwind
declare void @__sim_endless_loop() noreturn cold

define internal i64 @__sim_enter(i64 %site) alwaysinline {
  %outer = load i64, ptr @__sim_call_path
  %shifted = mul i64 %outer, 1000003
  %inner = add i64 %shifted, %site
  store i64 %inner, ptr @__sim_call_path
  ret i64 %outer
}

define internal void @__sim_count_iteration(i32 %line) alwaysinline {
  %before = load i64, ptr @__sim_loops_left
  %after = sub i64 %before, 1
  store i64 %after, ptr @__sim_loops_left
  %spent = icmp slt i64 %after, 0
  br i1 %spent, label %stop, label %continue
stop:
  store i32 %line, ptr @__sim_line
  call void @__sim_endless_loop()
  unreachable
continue:
  ret void
}
"""


def instrument(module: Module) -> str:
    return Instrumenter(module).run()


class Instrumenter:
    def __init__(self, module: Module):
        self.module = module
        self.output: list[str] = []
        self.numbers = itertools.count(1)
        self.functions_that_meet = {
            function for function in module.callees if module.reachable_from(function) & MEETINGS
        }

    def run(self) -> str:
        for row in self.module.text.splitlines():
            self.add(DEBUG_REFERENCE.sub("", row), self.module.source_line(row))
        return "\n".join(self.output) + PROBES

    def add(self, instruction: str, line: int) -> None:
        call = CALL.search(instruction)
        access = LOAD_OR_STORE.match(instruction)
        if line and (call or access):
            self.output.append(f"  store i32 {line}, ptr @__sim_line")

        if access:
            self.add_access(access)
        elif copy := COPY.match(instruction):
            self.add_copy(copy)
        elif line and call and call[1] in self.functions_that_meet:
            self.add_meeting(instruction)
        elif line and LOOP_REFERENCE.search(instruction):
            self.output.append(f"  call void @__sim_count_iteration(i32 {line})")
            # Unrolling changes no result, and would only slow the compile.
            self.output.append(LOOP_REFERENCE.sub("", instruction))
        else:
            self.output.append(instruction)

    def add_access(self, access: re.Match) -> None:
        size = f"ptrtoint (ptr getelementptr ({access['type']}, ptr null, i64 1) to i64)"
        pointer = self.checked_pointer(access["verb"], access, size)
        self.output.append(f"{access['head']}, {pointer}, align 1")

    def add_copy(self, copy: re.Match) -> None:
        pointers = []
        for verb, operand in (("store", copy["target"]), ("load", copy["source"])):
            match = COPY_OPERAND.match(operand)
            pointers.append(self.checked_pointer(verb, match, copy["size"]) if match else operand)
        arguments = f"{pointers[0]}, {pointers[1]}, i64 {copy['size']}, i1 false"
        self.output.append(f"  call void @llvm.memmove.p0.p0.i64({arguments})")

    def add_meeting(self, call: str) -> None:
        """Track the chain of calls, so that one helper called from two branches is two places."""
        site = next(self.numbers)
        self.output += [
            f"  %sim.path{site} = call i64 @__sim_enter(i64 {site})",
            call,
            f"  store i64 %sim.path{site}, ptr @__sim_call_path",
        ]

    def checked_pointer(self, verb: str, operand: re.Match, size: str) -> str:
        """Have the runtime check the kernel's address, and turn it into a real one."""
        number = next(self.numbers)
        space = operand["space"]
        check = "load_constant" if (verb, space) == ("load", CONSTANT_SPACE) else verb
        alignment = min(int(operand["alignment"]), MAX_ALIGNMENT)
        arguments = f"i64 %sim.address{number}, i64 {size}, i64 {alignment}"
        self.output += [
            f"  %sim.address{number} = ptrtoint ptr addrspace({space}) {operand['address']} to i64",
            f"  %sim.pointer{number} = call ptr @__sim_{check}({arguments})",
        ]
        return f"ptr %sim.pointer{number}"
