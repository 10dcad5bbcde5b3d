"""Metal kernels for decode passes, and thin launchers that take plain arrays.

A row's result never depends on the other rows of its launch: every sum has one fixed order, in
float32, and none runs across rows.
"""
