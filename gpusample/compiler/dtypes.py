"""The scalar types of the intermediate representation."""

import functools
from enum import Enum
from typing import Any

import numpy as np


class DType(Enum):
    """Integers wrap on overflow, as NumPy's do."""

    BOOL = "bool"
    INT32 = "int32"
    INT64 = "int64"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    __hash__ = object.__hash__  # Enum's own is written in Python, and every node is hashed.

    def __init__(self, name: str) -> None:
        self.numpy: np.dtype[Any] = np.dtype(name)
        self.itemsize = self.numpy.itemsize
        self.is_float = self.numpy.kind == "f"
        self.is_integer = self.numpy.kind in "iu"
        self.is_signed_integer = self.numpy.kind == "i"
        self.epsilon = float(np.finfo(self.numpy).eps) if self.is_float else 0.0

    @property
    def unsigned(self) -> "DType":
        """The unsigned integer type of the same size. BOOL maps to itself."""
        return {1: DType.BOOL, 4: DType.UINT32, 8: DType.UINT64}[self.itemsize]


#: The type for each supported NumPy dtype.
IR_DTYPES = {dtype.numpy: dtype for dtype in DType}


@functools.cache
def promote_dtypes(*dtypes: DType) -> DType:
    """The common type by NumPy's rules."""
    return IR_DTYPES[np.result_type(*(dtype.numpy for dtype in dtypes))]
