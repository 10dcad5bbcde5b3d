"""The `metal` back end: our kernels, once they have passed a check on this very GPU."""
