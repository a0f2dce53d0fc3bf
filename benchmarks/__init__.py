"""Benchmarks and GPU checks. Run them from the root of a clone, as `python -m benchmarks.NAME`."""
