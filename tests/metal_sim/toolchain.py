"""Runs the clang and the linker that the `ziglang` package carries."""

import functools
import importlib.util
import platform
import subprocess
from pathlib import Path

from .errors import Refusal

KERNEL_FILE = "kernel.metal"

# A fixed x86 level, not the native one: it has FMA and F16C, and lacks AVX-512's conversion to
# bfloat, which flushes denormals.
MACHINE_FLAGS = {"x86_64": ["-march=x86-64-v3"], "aarch64": []}
LIBC_HEADER_FOLDERS = {"x86_64": "x86-linux", "aarch64": "aarch64-linux"}

CODE_FLAGS = ["-O2", "-fPIC", "-fno-plt", "-nostdinc", "-fno-stack-protector"]
METAL_FLAGS = [
    "-std=c++23",
    "-fdeclspec",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-strict-aliasing",
    "-fno-strict-float-cast-overflow",
    "-fsigned-char",
    "-fwrapv",
    "-fno-math-errno",
    "-ffp-contract=off",
    # Round 16-bit arithmetic at every step.
    *("-Xclang", "-ffloat16-excess-precision=none"),
    *("-Xclang", "-fbfloat16-excess-precision=none"),
    # An unset float reads as NaN.
    "-ftrivial-auto-var-init=pattern",
    # A huge local array must hit its stack's guard, not jump over it.
    "-fstack-clash-protection",
    "-fstrict-flex-arrays=3",
    "-fsanitize=array-bounds,integer-divide-by-zero,shift-exponent",
    "-fno-sanitize-recover=all",
    "-gline-tables-only",
    "-Wno-unknown-attributes",
    # The headers need C++23, but the kernel may not use it.
    "-Werror=pre-c++20-compat",
    "-Werror=pre-c++23-compat",
    "-Werror=return-type",
    "-Werror=vla",
]
BACK_END_FLAGS = [
    "-ffp-contract=off",
    "-fsanitize=local-bounds",
    "-fno-sanitize-trap=local-bounds",
    "-fno-sanitize-recover=all",
    "-Wno-everything",
]


@functools.cache
def zig_folder() -> Path:
    spec = importlib.util.find_spec("ziglang")
    if spec is None:
        raise ModuleNotFoundError("The Metal simulator needs the `ziglang` package.")
    return Path(spec.origin).parent


def clang(*arguments: str | Path, folder: Path, machine: str = platform.machine()) -> str:
    target = [f"--target={machine}-linux-gnu", *MACHINE_FLAGS[machine]]
    return run_zig("clang", *target, *CODE_FLAGS, *arguments, folder=folder)


def link(object_file: str, library: Path, folder: Path) -> None:
    """Symbols of the runtime and of libc stay undefined until the library is loaded."""
    run_zig("ld.lld", "-shared", "-Bsymbolic", object_file, "-o", library, folder=folder)


def libc_header_flags(machine: str = platform.machine()) -> list[str]:
    """Zig's copy of the C headers, so that the system needs no development packages."""
    library = zig_folder() / "lib"
    system = LIBC_HEADER_FOLDERS[machine]
    names = [f"{system}-gnu", "generic-glibc", f"{system}-any", "any-linux-any"]
    folders = [library / "include", *(library / "libc" / "include" / name for name in names)]
    return ["-D__GLIBC_MINOR__=28", *(f"-isystem{folder}" for folder in folders)]


def run_zig(*arguments: str | Path, folder: Path) -> str:
    command = [zig_folder() / "zig", *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise Refusal(result.stderr)
    return result.stdout
