"""Choosing a back end, once, at load."""

import sys

import mlx.core as mx

from mlx_mtp.errors import MTPError, notify
from mlx_mtp.kernels.interface import Kernels
from mlx_mtp.kernels.reference import ReferenceKernels


def select_kernels(choice: str = "auto") -> Kernels:
    """`auto` takes the fastest back end that works here. A named one works or raises."""
    if choice == "reference":
        return ReferenceKernels()
    if choice == "cpu":
        return _cpu_kernels()
    if choice == "metal":
        return _metal_kernels(insist=True)
    if choice != "auto":
        raise MTPError(f"Unknown kernels {choice!r}. Choose auto, metal, cpu or reference.")
    if _uses_metal():
        return _metal_kernels(insist=False)
    try:
        return _cpu_kernels()
    except MTPError as error:
        notify(f"Using the reference kernels, which are much slower and not exact. {error}")
        return ReferenceKernels()


def _uses_metal() -> bool:
    return mx.metal.is_available() and mx.default_device() == mx.gpu


def _metal_kernels(insist: bool) -> Kernels:
    if not _uses_metal():
        raise MTPError(
            "The metal kernels need an Apple Silicon Mac, with the GPU as MLX's default device. "
            "Use --kernels auto."
        )
    from mlx_mtp.kernels.gpu.backend import MetalKernels

    return MetalKernels(insist)


def _cpu_kernels() -> Kernels:
    if sys.platform != "linux":
        raise MTPError("The cpu kernels run on Linux only. Use --kernels auto.")
    from mlx_mtp.kernels.cpu.backend import CpuKernels

    return CpuKernels()
