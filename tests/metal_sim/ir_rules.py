"""Rules of Metal that show only in the IR."""

import re

from .errors import Refusal
from .ir import Module

MAX_THREADGROUP_BYTES = 32 * 1024

THREADGROUP_VARIABLE = re.compile(r"call .*@__sim_threadgroup_variable\([^,]*, i64 \D*(\d+),")


def check_ir(module: Module) -> None:
    if cast := re.search(r"^.*\baddrspacecast\b.*$", module.text, re.MULTILINE):
        raise Refusal("no cast may cross address spaces", module.source_line(cast[0]))

    for function in module.callees:
        if function in module.reachable_from(function):
            raise Refusal(f"Metal has no recursion, and {function} calls itself")

    size = sum(map(int, THREADGROUP_VARIABLE.findall(module.text)))
    if size > MAX_THREADGROUP_BYTES:
        raise Refusal(f"{size} bytes of threadgroup memory, over {MAX_THREADGROUP_BYTES}")
