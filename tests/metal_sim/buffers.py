"""Presents MLX arrays to a kernel as buffers, and its outputs as MLX arrays."""

import ctypes
import functools
import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from .instrument import MAX_ALIGNMENT
from .runner import Region


class PyBuffer(ctypes.Structure):
    """CPython's Py_buffer, of which only the address matters here."""

    _fields_ = (("address", ctypes.c_size_t), ("rest", ctypes.c_size_t * 10))


def address_of(view: memoryview) -> int:
    """NumPy could tell this too, but it refuses bfloat16."""
    buffer = PyBuffer()
    strided_read_only = 0x11C
    owner = ctypes.py_object(view)
    ctypes.pythonapi.PyObject_GetBuffer(owner, ctypes.byref(buffer), strided_read_only)
    ctypes.pythonapi.PyBuffer_Release(ctypes.byref(buffer))
    return buffer.address


@functools.cache
def allocation_skew() -> int:
    """Metal's buffers are aligned, while on the CPU MLX starts each one after a small header."""
    return address_of(memoryview(mx.array([0, 0]))) % MAX_ALIGNMENT


class Input:
    """An array that the kernel reads in place, so a slice keeps its misalignment, as on a GPU."""

    def __init__(self, name: str, array: mx.array, ensure_row_contiguous: bool = True):
        self.name = name
        self.view = memoryview(array)
        if ensure_row_contiguous and not self.view.c_contiguous:
            self.view = memoryview(mx.contiguous(array))

    def layout_inputs(self, wanted: set[str]) -> list["Input"]:
        """The buffers that MLX adds when the source mentions `x_shape`, `x_strides` or `x_ndim`."""
        view = self.view
        layout = {
            f"{self.name}_shape": (view.shape, mx.int32),
            f"{self.name}_strides": ([step // view.itemsize for step in view.strides], mx.int64),
            f"{self.name}_ndim": (view.ndim, mx.int32),
        }
        return [Input(name, mx.array(*value)) for name, value in layout.items() if name in wanted]

    def region(self) -> Region:
        view = self.view
        if view.nbytes == 0:
            return Region(name=self.name.encode())
        reaches = [(size - 1) * step for size, step in zip(view.shape, view.strides, strict=True)]
        address = address_of(view)
        return Region(
            name=self.name.encode(),
            data=address,
            low=sum(reach for reach in reaches if reach < 0),
            high=sum(reach for reach in reaches if reach > 0) + view.itemsize,
            skew=(address - allocation_skew()) % MAX_ALIGNMENT,
        )


class Output:
    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        dtype: mx.Dtype,
        init_value: float | None,
        poison: int,
    ):
        self.name, self.shape, self.dtype = name, tuple(shape), dtype
        count = math.prod(shape)
        if init_value is None:
            self.bytes = np.full(count * dtype.size, poison, np.uint8)
        else:
            element = mx.array([float(init_value)]).astype(dtype)
            self.bytes = np.tile(np.array(element.view(mx.uint8)), count)
        self.written = np.full(self.bytes.size, init_value is not None)

    def region(self) -> Region:
        return Region(
            name=self.name.encode(),
            data=self.bytes.ctypes.data,
            high=self.bytes.size,
            written=self.written.ctypes.data,
            writable=True,
        )

    def describe(self, byte_flags: np.ndarray) -> str:
        """Say which elements the flagged bytes belong to."""
        elements = np.flatnonzero(byte_flags.reshape(-1, self.dtype.size).any(axis=1))
        first = [int(index) for index in np.unravel_index(elements[0], self.shape)]
        return f"{elements.size} of {math.prod(self.shape)} in `{self.name}`, first at {first}"

    def to_array(self) -> mx.array:
        bits = self.bytes.view(f"u{self.dtype.size}").reshape(self.shape)
        return mx.array(bits).view(self.dtype)
