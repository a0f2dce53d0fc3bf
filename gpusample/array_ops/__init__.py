"""Formulas applied to arrays on any device."""
