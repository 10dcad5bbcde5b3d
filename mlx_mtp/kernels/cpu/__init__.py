"""The `cpu` back end: C++ kernels, built on first use for the processor at hand."""
