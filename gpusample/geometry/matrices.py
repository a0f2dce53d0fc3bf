"""One sample's matrix, and the NumPy functions of it."""

import math
from collections.abc import Callable, Iterable
from typing import Self

import numpy as np

from gpusample.compiler.errors import MisuseError
from gpusample.compiler.ops import Value
from gpusample.geometry.vector_functions import REDUCTIONS, compute_norm
from gpusample.geometry.vectors import (
    Point,
    forward_to,
    get_matrix_rows,
    is_component_list,
    make_vector,
)
from gpusample.util.arrays import get_array_module, view_array
from gpusample.util.quantities import reject_mask_or_units

ARRAY_FORM_HINT = (
    "A Matrix is one sample's matrix, with axes 0 and 1. M.array has shape (m, rows, columns)"
)


class Matrix(Point):
    """One sample's matrix, as `np.outer` returns it. Its components are its rows.

    `Matrix(a)` takes the last two axes of an array, or a list of rows. Indices and `axis`
    arguments refer to rows and columns, never to the samples.
    """

    rank = 2

    def __init__(self, entries: Value) -> None:
        rows = entries
        if isinstance(entries, Point) and entries.rank == 1:
            raise MisuseError("a Matrix needs rows, not one vector: write Matrix([a, b, c])")
        if not (isinstance(entries, Matrix | tuple | list) and all(map(is_row, entries))):
            reject_mask_or_units("a Matrix's array", entries)
            if (array := view_array(entries)).ndim < 2:
                raise ValueError(f"Matrix needs shape (..., rows, columns), not {array.shape}")
            rows = [Point(array[..., index, :]) for index in range(array.shape[-2])]
        self.components, self.source = tuple(map(make_vector, rows)), None
        lengths = [len(row) for row in self]
        if len(set(lengths)) != 1 or not lengths[0]:
            raise ValueError(f"Matrix needs rows of one length above 0, not of lengths {lengths}")

    @classmethod
    def of(cls, *components: Value) -> Self:
        # A row must not be a Quat, whose `*` is the Hamilton product.
        return super().of(*map(make_vector, components))

    def _is_matrix_array(self, other: Value) -> bool:
        """Whether `other` is an array of entries, and not one scalar for each sample."""
        shape, sample_shape = tuple(getattr(other, "shape", ())), self[0]._get_sample_shape()
        # The NumPy back end runs a distribution on blocks of shape (batch rows, 1, samples).
        may_be_block = sample_shape is not None and len(sample_shape) in (0, 2, 3)
        return shape == (len(self), len(self[0])) if may_be_block else len(shape) > 1

    def _broadcast(self, other: Value) -> Iterable[Value]:
        """Return an operand for each row: a matrix's row, or all of a vector or scalar."""
        is_nested = isinstance(other, tuple | list) and not is_component_list(other, len(self[0]))
        if not (isinstance(other, Matrix) or is_nested or self._is_matrix_array(other)):
            return (other,) * len(self)
        rows = get_matrix_rows(other)
        if len(rows) != len(self):
            raise MisuseError(
                f"matrices of {len(self)} and {len(rows)} rows cannot be combined. "
                + ARRAY_FORM_HINT
            )
        return rows

    @property
    def array(self) -> Value:
        """The entries with shape (m, rows, columns). An integrand then runs in chunks."""
        entries = self.flatten().array
        return entries.reshape(*entries.shape[:-1], len(self), len(self[0]))

    @property
    def T(self) -> "Matrix":
        """The transpose."""
        return Matrix.of(*zip(*self, strict=True))

    mT = T
    transpose = forward_to(np.transpose)
    trace, diagonal = forward_to(np.trace), forward_to(np.diagonal)

    def flatten(self) -> Point:
        """The entries in row-major order."""
        return Point.of(*(entry for row in self for entry in row))

    def __getitem__(self, index: Value) -> Value:
        indices = list(index) if isinstance(index, tuple) else [index]
        if ellipses := [i for i, item in enumerate(indices) if item is ...]:
            indices[ellipses[0] : ellipses[0] + 1] = [slice(None)] * (3 - len(indices))
        if len(indices) > 2 or not all(_is_integer(i) or isinstance(i, slice) for i in indices):
            raise MisuseError(
                f"a Matrix takes up to two integers or slices as indices, not {index!r:.200}. "
                + ARRAY_FORM_HINT
            )
        row_index, column_index = (*indices, slice(None), slice(None))[:2]
        if not isinstance(row_index, slice):
            return self.components[row_index][column_index]
        parts = [row[column_index] for row in self.components[row_index]]
        return Matrix.of(*parts) if isinstance(column_index, slice) else make_vector(parts)

    def __matmul__(self, other: Value) -> Value:
        products = [row @ other for row in self]
        return Matrix.of(*products) if isinstance(products[0], Point) else make_vector(products)

    def __rmatmul__(self, other: Value) -> Value:
        if isinstance(other, Point):
            return other.__matmul__(self)
        if is_component_list(other, len(self)) or getattr(other, "ndim", None) == 1:
            return make_vector(Point(other)) @ self
        return Matrix.of(*(Point(row) @ self for row in get_matrix_rows(other)))

    def dot(self, other: Value) -> Value:
        """The matrix product with a vector or a matrix."""
        return self @ other

    def norm(self) -> Value:
        """The Frobenius norm."""
        return self.flatten().norm()

    def normalized(self) -> Self:
        """The matrix scaled to a Frobenius norm of 1."""
        entries, width = self.flatten().normalized(), len(self[0])
        return self.of(*(entries[i : i + width] for i in range(0, len(entries), width)))


def get_entries(value: Value) -> tuple[Value, ...]:
    """Return the scalars of a matrix, a vector or a scalar, in C order."""
    if isinstance(value, Matrix):
        return value.flatten().components
    return value.components if isinstance(value, Point) else (value,)


def is_row(value: object) -> bool:
    """Whether `value` is a vector, or a list of one vector's components."""
    if isinstance(value, tuple | list):
        return is_component_list(value, len(value))
    return isinstance(value, Point) and value.rank == 1


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _normalize_axes(axis: object) -> tuple[int, ...]:
    """Return `axis` as a tuple of distinct values from (0, 1). None selects both."""
    axes = (0, 1) if axis is None else tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    normalized = tuple(x % 2 for x in axes if _is_integer(x) and -2 <= x < 2)
    if not axes or len(set(normalized)) != len(axes):
        raise MisuseError(f"axis={axis!r} is invalid for a Matrix. {ARRAY_FORM_HINT}")
    return normalized


def _reduce_axes(reduce: Callable[[Point], Value], matrix: Matrix, axis: object) -> Value:
    axes = _normalize_axes(axis)
    if len(axes) == 2:
        return reduce(matrix.flatten())
    return make_vector(map(reduce, matrix if axes == (1,) else matrix.T))


def _build_reduction(reduce: Callable[[Point], Value]) -> Callable[..., Value]:
    return lambda matrix, axis=None: _reduce_axes(reduce, matrix, axis)


def _transpose(matrix: Matrix, axes: object = None) -> Value:
    order = (1, 0) if axes is None else _normalize_axes(axes)
    if len(order) != 2:
        return NotImplemented
    return matrix if order == (0, 1) else matrix.T


def _get_diagonal(matrix: Matrix, offset: int = 0) -> Point:
    rows = enumerate(matrix, offset)
    return make_vector(row[column] for column, row in rows if 0 <= column < len(row))


def _compute_trace(matrix: Matrix, offset: int = 0) -> Value:
    return sum(_get_diagonal(matrix, offset))


def _compute_vector_norm(matrix: Matrix, ord: object = None, axis: object = None) -> Value:
    if not isinstance(ord, int | float | None):
        return NotImplemented
    return _reduce_axes(lambda vector: compute_norm(vector, ord), matrix, axis)


def _compute_matrix_norm(matrix: Matrix, ord: Value = None, axis: object = None) -> Value:
    axes = _normalize_axes(axis)
    if len(axes) == 1:
        return _compute_vector_norm(matrix, ord, axis)
    if ord in (None, "fro"):
        return matrix.norm()
    if ord in (1, -1, math.inf, -math.inf):  # the extreme sum of a column or of a row
        sums = _compute_vector_norm(matrix, 1, axes[0] if abs(ord) == 1 else axes[1])
        return np.max(sums) if ord > 0 else np.min(sums)
    return np.linalg.norm(matrix.array, ord, axis=(-2, -1))  # It needs the singular values.


def _build_stacked(function: Callable[..., Value], result_rank: int) -> Callable[..., Value]:
    """Wrap a function of a stack of matrices. An integrand that calls it runs in chunks."""

    def apply(matrix: Matrix, *args: Value, **options: Value) -> Value:
        result = function(matrix.array, *args, **options)
        if not result_rank:
            return result
        result = get_array_module(result).moveaxis(result, -1, 0)
        if result_rank == 1:
            return make_vector(result)
        return Matrix.of(*(result[..., row] for row in range(result.shape[-1])))

    return apply


_STACKED_FUNCTIONS_BY_RESULT_RANK: tuple[tuple[Callable[..., Value], ...], ...] = (
    (np.linalg.det, np.linalg.cond, np.linalg.matrix_rank),
    (np.linalg.eigvals, np.linalg.eigvalsh, np.linalg.svdvals),
    (np.linalg.inv, np.linalg.pinv, np.linalg.cholesky, np.linalg.matrix_power, np.tril, np.triu),
)

#: Functions whose first argument is a Matrix. NotImplemented means unsupported arguments.
MATRIX_FUNCTIONS: dict[object, Callable[..., Value]] = {
    **{function: _build_reduction(reduce) for function, reduce in REDUCTIONS.items()},
    **dict.fromkeys((np.transpose, np.matrix_transpose, np.linalg.matrix_transpose), _transpose),
    **dict.fromkeys((np.diag, np.diagonal, np.linalg.diagonal), _get_diagonal),
    **dict.fromkeys((np.trace, np.linalg.trace), _compute_trace),
    **dict.fromkeys((np.linalg.norm, np.linalg.matrix_norm), _compute_matrix_norm),
    np.linalg.vector_norm: _compute_vector_norm,
    np.ravel: Matrix.flatten,
    **{
        function: _build_stacked(function, rank)
        for rank, functions in enumerate(_STACKED_FUNCTIONS_BY_RESULT_RANK)
        for function in functions
    },
}
