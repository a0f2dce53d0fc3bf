"""Transformations from one program to another."""
