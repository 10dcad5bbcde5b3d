"""Rules of Metal that show in clang's syntax tree, where macros and templates are resolved."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from .errors import Refusal
from .toolchain import KERNEL_FILE

NODE = re.compile(r"(?P<indent>[| `]*-)(?P<kind>\w+) 0x\w+(?P<rest>.*)")
# The dump names a file or a line only when it differs from the last one that it printed.
LOCATION = re.compile(r"(?P<file>line|[^\s<>,:']+|<[a-z -]+>):(?P<line>\d+):\d+")
# A type is printed as written, then as resolved if that differs.
TYPE = re.compile(r"(?P<name>\w*) '(?P<written>[^']*)'(?::'(?P<resolved>[^']*)')?")

FORBIDDEN_NODES = {
    "LambdaExpr": "Metal 3.1 has no lambdas",
    "CXXNewExpr": "Metal has no new",
    "CXXDeleteExpr": "Metal has no delete",
    "GotoStmt": "Metal has no goto",
}
RESERVED_NAME = re.compile(r"half|bfloat|bfloat16|(?:half|float|bfloat|u?int)(?:8|16)")


@dataclass
class Node:
    kind: str
    text: str
    line: int
    parent: "Node | None"

    @property
    def name(self) -> str:
        match = TYPE.search(self.text)
        return match["name"] if match else ""

    @property
    def type(self) -> str:
        match = TYPE.search(self.text)
        return (match["resolved"] or match["written"]) if match else ""


def check_tree(dump: str) -> None:
    for node in parse_nodes(dump):
        if reason := broken_rule(node):
            raise Refusal(reason, node.line)


def broken_rule(node: Node) -> str | None:
    if node.kind in ("VarDecl", "ParmVarDecl", "FieldDecl") and RESERVED_NAME.fullmatch(node.name):
        return f"`{node.name}` is a reserved name"
    if node.kind == "VarDecl":
        return broken_variable_rule(node)
    if node.kind == "CXXMethodDecl" and " virtual" in node.text:
        return "Metal has no virtual functions"
    if node.kind == "ParmVarDecl" and re.search(r"\bauto\b", node.text):
        return "an `auto` parameter is C++20, which Metal is not"
    if narrows_to_bfloat(node):
        return "no implicit conversion to bfloat from another floating type"
    if mixes_bfloat_in_conditional(node):
        return "no implicit conversion between bfloat and float in a conditional"
    return FORBIDDEN_NODES.get(node.kind)


def broken_variable_rule(node: Node) -> str | None:
    is_local = node.parent is not None and node.parent.kind == "DeclStmt"
    if is_local and re.search(r"' static\b", node.text):
        return "Metal has no static variables in functions"
    if not is_local and not re.search(r"\bconstant\b|address_space\(2\)", node.text):
        return "a file-scope or static variable must be in the `constant` address space"
    return None


def is_bfloat(node: Node) -> bool:
    return node.type.endswith("__bf16")


def is_implicit_float_cast(node: Node | None) -> bool:
    return (
        node is not None
        and node.kind == "ImplicitCastExpr"
        and node.text.endswith("<FloatingCast>")
    )


def narrows_to_bfloat(node: Node) -> bool:
    if node.kind == "CompoundAssignOperator":
        return is_bfloat(node) and node.text.endswith("'float'")
    return is_implicit_float_cast(node) and is_bfloat(node)


def mixes_bfloat_in_conditional(node: Node) -> bool:
    cast = node.parent
    return (
        is_implicit_float_cast(cast)
        and cast.parent.kind == "ConditionalOperator"
        and is_bfloat(node)
    )


def parse_nodes(dump: str) -> Iterator[Node]:
    ancestors: list[tuple[int, Node]] = []
    file, kernel_line = "", 0
    for row in dump.splitlines():
        # Types can name a location too, and do not count as printing one.
        locations = LOCATION.findall(re.sub(r"'[^']*'", "", row))
        first_line = None if re.search(r"0x\w+ <(?!col:)", row) else kernel_line
        for place, line in locations:
            file = file if place == "line" else place
            if file.endswith(KERNEL_FILE):
                kernel_line = int(line)
                first_line = first_line or kernel_line
        if match := NODE.match(row):
            depth = len(match["indent"])
            while ancestors and ancestors[-1][0] >= depth:
                ancestors.pop()
            parent = ancestors[-1][1] if ancestors else None
            node = Node(match["kind"], match["rest"], first_line or kernel_line, parent)
            ancestors.append((depth, node))
            yield node
