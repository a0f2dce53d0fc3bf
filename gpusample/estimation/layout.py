"""How an integrand's result maps to the real outputs that are summed."""

from typing import NamedTuple


class OutputLayout(NamedTuple):
    """The shape of one sample's result, and whether it is complex.

    Outputs are flattened in C order. Complex ones are interleaved: re0, im0, re1, im1, ...
    """

    shape: tuple[int, ...]
    is_complex: bool


REAL_SCALAR = OutputLayout((), False)
