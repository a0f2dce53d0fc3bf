"""Helpers that are independent of sampling: validation, arrays, files, caches and progress."""
