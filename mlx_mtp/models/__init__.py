"""Forward passes on the kernel interface: shared layers, and one file a family."""
