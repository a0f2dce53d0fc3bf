"""Vectors, quaternions and frames, as formulas on components."""
