"""Data sets as they lie on disk, read into NumPy arrays."""
