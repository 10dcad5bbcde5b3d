"""Runs Metal kernels on a Linux CPU, behind the interface of `mx.fast.metal_kernel`.

    kernel = metal_kernel(name="twice", input_names=["x"], output_names=["y"], source=source)
    with record_launches() as launches:
        (y,) = kernel(inputs=[x], output_shapes=[x.shape], output_dtypes=[x.dtype],
                      grid=(x.size, 1, 1), threadgroup=(32, 1, 1))
    assert launches[0].bytes_loaded["x"] == x.nbytes

The text comes from MLX itself, and the clang in the `ziglang` package compiles it against the
headers in `include/`. `metal_kernel` runs each launch in three thread orders to find races;
`quick_metal_kernel` runs it once, for tests with thousands of launches. A call evaluates its inputs
and outputs, so it cannot be traced by `mx.compile`.

What Metal would refuse to build raises `CompileError`, a RuntimeError. Undefined behaviour raises
`KernelFault`: a stray or misaligned access, a race, a divergent SIMD call or barrier, an unwritten
output, or an endless loop. Line numbers refer to the text that `verbose=True` prints. Compiled
kernels are kept in the user's cache folder, or in `$METAL_SIM_CACHE`.

This is a reading of the language, never compared with Apple's compiler or GPU. It shows neither
speed nor a GPU's exact bits: it never fuses a multiply with an add, and its math is the host's.
Three orders are only a sample of races, and a barrier with the wrong `mem_flags` passes. The
headers cover the common part of Metal's library, so a missing name may just need adding there.
Some legal Metal is refused: a direct cast between half and bfloat (go through float), a vector in
a buffer as an arm of `?:` (write `float4(p[i])`), writing to a swizzle, copying a whole struct to
or from a buffer, and SIMD calls made by only some lanes.
"""

from .errors import CompileError, KernelFault
from .kernel import QuickKernel, SimulatedKernel
from .recording import Launch, record_launches

metal_kernel = SimulatedKernel
quick_metal_kernel = QuickKernel

__all__ = [
    "CompileError",
    "KernelFault",
    "Launch",
    "metal_kernel",
    "quick_metal_kernel",
    "record_launches",
]
