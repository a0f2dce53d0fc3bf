"""A kernel's program, and the layout of its inputs."""

import functools
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ir import Program


class InputRole(Enum):
    """How an operand of `width` components is passed to a formula."""

    SCALAR = auto()  # a tuple of scalars
    ROW = auto()  # a host array (rows, width)
    SAMPLE_ARRAY = auto()  # a C-contiguous device array, with an element for each sample

    __hash__ = object.__hash__  # Enum's own is written in Python, and cache keys contain roles.


class InputSpec(NamedTuple):
    role: InputRole
    dtype: DType
    width: int


class GeneratorSpec(NamedTuple):
    """The XorShift64 draws that the kernel must generate for each sample."""

    draws: int
    multiplier: int


class SampleRange(NamedTuple):
    """Samples `first` to `first + count - 1` of each row. Draw 0 of a row is draw `origin`."""

    state: int
    origin: int
    first: int
    count: int  # type: ignore[assignment]


@dataclass(frozen=True)
class Kernel:
    """All that determines a kernel's code. It holds no values, so a sweep compiles once."""

    program: Program
    generator_spec: GeneratorSpec | None
    batched: bool
    parameters: tuple[DType, ...]
    row_parameters: tuple[DType, ...]
    sample_arrays: tuple[InputSpec, ...]
    tables: tuple[DType, ...]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.program, self.generator_spec, self.batched))

    @functools.cached_property
    def constants_layout(self) -> np.dtype[np.void]:
        """The C struct of a launch's arguments: pointers first, then parameters."""
        fields = [(f"array{i}", DType.UINT64) for i in range(len(self.sample_arrays))]
        fields += [(f"table{i}", DType.UINT64) for i in range(len(self.tables))]
        fields += _name_parameters(self.parameters)
        return _build_struct_dtype([*fields, ("end", DType.BOOL)])  # C++ has no struct of size 0.

    @functools.cached_property
    def row_layout(self) -> np.dtype[np.void]:
        """The C struct of one row of a batch."""
        return _build_struct_dtype(
            [("offset", DType.UINT64), *_name_parameters(self.row_parameters)]
        )


def _name_parameters(dtypes: tuple[DType, ...]) -> list[tuple[str, DType]]:
    return [(f"parameter{index}", dtype) for index, dtype in enumerate(dtypes)]


def _build_struct_dtype(fields: list[tuple[str, DType]]) -> np.dtype[np.void]:
    return np.dtype([(name, dtype.numpy) for name, dtype in fields], align=True)
