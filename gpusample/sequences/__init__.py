"""Sequences of draws: two forms of XorShift64, Philox and Sobol."""

from gpusample.sequences.base import Sequence
from gpusample.sequences.philox import Philox
from gpusample.sequences.sobol import Sobol
from gpusample.sequences.xorshift64 import XorShift64, XorShift64Star

__all__ = ["SEQUENCES", "Sequence"]

SEQUENCES: dict[str, type[Sequence]] = {
    sequence_class.name: sequence_class
    for sequence_class in (XorShift64Star, XorShift64, Philox, Sobol)
}
