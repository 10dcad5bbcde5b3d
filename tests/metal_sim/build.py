"""Compiles kernels, and the runtime that they run on, into shared libraries."""

from functools import partial
from pathlib import Path

from .cache import PACKAGE, cached, digest
from .errors import CompileError, Refusal, quote_line
from .export import KernelText
from .instrument import instrument
from .ir import Module
from .ir_rules import check_ir
from .text_rules import check_text
from .toolchain import BACK_END_FLAGS, KERNEL_FILE, METAL_FLAGS, clang, libc_header_flags, link
from .translate import translate
from .tree_rules import check_tree

PRELUDE = PACKAGE / "include" / "prelude.h"
RUNTIME = PACKAGE / "runtime" / "runtime.c"


def kernel_library(name: str, kernel: KernelText) -> Path:
    # Outside the `try`, so that a broken toolchain is not mistaken for a kernel's error.
    prelude = cached("prelude.pch", precompile_prelude)
    try:
        return cached(f"{digest(kernel.text.encode())}.so", partial(build_kernel, kernel, prelude))
    except Refusal as refusal:
        where = quote_line(kernel.text, refusal.line)
        raise CompileError(f"Unable to build kernel `{name}`: {refusal}{where}") from None


def runtime_library() -> Path:
    return cached("runtime.so", build_runtime)


def build_kernel(kernel: KernelText, prelude: Path, library: Path) -> None:
    folder = library.parent
    check_text(kernel)
    (folder / KERNEL_FILE).write_text(translate(kernel))

    # The cache's folder already depends on the headers' contents.
    headers = ["-include-pch", prelude, "-Xclang", "-fno-validate-pch"]
    front_end = partial(clang, *METAL_FLAGS, *headers, "-xc++", KERNEL_FILE, folder=folder)
    check_tree(front_end("-fsyntax-only", "-Xclang", "-ast-dump"))
    module = Module(front_end("-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes", "-o", "-"))
    check_ir(module)

    (folder / "kernel.ll").write_text(instrument(module))
    clang(*BACK_END_FLAGS, "-c", "kernel.ll", folder=folder)
    link("kernel.o", library, folder)


def precompile_prelude(output: Path) -> None:
    """Besides saving time, this keeps the headers out of a kernel's syntax tree."""
    # Embedded, because the cache can outlive this copy of the headers.
    embed = ["-Xclang", "-fmodules-embed-all-files"]
    clang(*METAL_FLAGS, *embed, "-xc++-header", PRELUDE, "-o", output, folder=output.parent)


def build_runtime(library: Path) -> None:
    clang(*libc_header_flags(), "-c", RUNTIME, folder=library.parent)
    link("runtime.o", library, library.parent)
