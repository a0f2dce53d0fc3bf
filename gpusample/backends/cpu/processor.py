"""The features of a processor that kernels are tuned for. They affect speed, and no result."""

from typing import NamedTuple


class Processor(NamedTuple):
    is_arm: bool
    #: Whether one instruction converts a vector of 64-bit integers to floats. AVX2 has none.
    converts_uint64: bool
