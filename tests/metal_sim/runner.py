"""Loads compiled kernels, and runs them on the runtime."""

import ctypes
import enum
import functools
import threading
from collections.abc import Sequence

from .build import kernel_library, runtime_library
from .errors import KernelFault, quote_line
from .export import KernelText
from .translate import ENTRY_POINT

# The runtime's state is global, and ctypes releases the GIL.
RUNTIME_LOCK = threading.Lock()


class Order(enum.IntEnum):
    """The order in which threadgroups, SIMD groups and lanes take their turns."""

    FORWARDS = 0
    BACKWARDS = 1
    SCATTERED = 2


class Region(ctypes.Structure):
    """Mirrors runtime/runtime.h, as does `Dispatch`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("low", ctypes.c_int64),
        ("high", ctypes.c_int64),
        ("skew", ctypes.c_uint64),
        ("written", ctypes.c_void_p),
        ("writable", ctypes.c_bool),
        ("bytes_loaded", ctypes.c_uint64),
    )


class Dispatch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("buffers", ctypes.POINTER(Region)),
        ("buffer_count", ctypes.c_int),
        ("grid", ctypes.c_uint * 3),
        ("threadgroup", ctypes.c_uint * 3),
        ("order", ctypes.c_int),
        ("poison", ctypes.c_ubyte),
        ("loop_limit", ctypes.c_int64),
        ("fault_line", ctypes.c_int),
        ("fault", ctypes.c_char * 512),
    )


@functools.cache
def runtime() -> ctypes.CDLL:
    # Global, because kernels find the symbols of both when they are loaded.
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(runtime_library(), ctypes.RTLD_GLOBAL)


class Program:
    """A kernel compiled for one set of types and template values."""

    def __init__(self, name: str, kernel: KernelText):
        self.name = name
        self.text = kernel.text
        self.buffer_names = [parameter.name for parameter in kernel.buffers]
        with RUNTIME_LOCK:
            self._run = runtime()["__sim_run"]
        library = ctypes.CDLL(kernel_library(name, kernel))
        self._entry_point = ctypes.cast(library[ENTRY_POINT], ctypes.c_void_p)

    def run(
        self,
        regions: dict[str, Region],
        grid: Sequence[int],
        threadgroup: Sequence[int],
        order: Order,
        poison: int,
        loop_limit: int,
    ) -> dict[str, int]:
        """Run the grid once, and return the bytes loaded from each buffer."""
        buffers = (Region * len(self.buffer_names))(*(regions[name] for name in self.buffer_names))
        dispatch = Dispatch(
            kernel=self._entry_point,
            buffers=buffers,
            buffer_count=len(buffers),
            grid=tuple(grid),
            threadgroup=tuple(threadgroup),
            order=order,
            poison=poison,
            loop_limit=loop_limit,
        )
        if min(grid) > 0:
            with RUNTIME_LOCK:
                self._run(ctypes.byref(dispatch))
        if dispatch.fault:
            raise self.fault(dispatch.fault.decode() + quote_line(self.text, dispatch.fault_line))
        return {buffer.name.decode(): buffer.bytes_loaded for buffer in buffers}

    def fault(self, message: str) -> KernelFault:
        return KernelFault(f"Kernel `{self.name}`: {message}")
