"""Tracing NumPy-style functions into a typed, straight-line intermediate representation."""
