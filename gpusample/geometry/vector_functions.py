"""NumPy functions of whole vectors, computed on the components so that they can be traced."""

import functools
import math
from collections.abc import Callable

import numpy as np

from gpusample.compiler.complex_numbers import is_complex
from gpusample.compiler.numpy_functions import COMPOSITES
from gpusample.compiler.ops import Value
from gpusample.geometry.vectors import Point, Vec3, map_components


def _is_component_axis(point: Point, axis: object) -> bool:
    """Whether `axis` of the array form indexes the components. A tracer counts as one axis."""
    last_axis = getattr(point[0], "ndim", 1) if len(point) else 1
    return isinstance(axis, int | None) and axis in (None, -1, last_axis)


def _build_reduction(reduce: Callable[[Point], Value]) -> Callable[..., Value]:
    def apply(point: Point, axis: object = None) -> Value:
        return reduce(point) if _is_component_axis(point, axis) else NotImplemented

    return apply


def _build_fold(ufunc: np.ufunc, *initial: bool) -> Callable[[Point], Value]:
    return lambda point: functools.reduce(ufunc, point, *initial)


def compute_norm(point: Point, ord: object = None, axis: object = None) -> Value:
    if not _is_component_axis(point, axis) or not isinstance(ord, int | float | None):
        return NotImplemented
    if ord is None or ord == 2:
        return point.norm()
    if abs(ord) == math.inf:
        return functools.reduce(np.maximum if ord > 0 else np.minimum, abs(point))
    if ord == 0:
        return sum(point != 0)
    return sum(abs(point) ** ord) ** (1 / ord)


def build_binary_function(function: Callable[[Point, Point], Value]) -> Callable[..., Value]:
    """Wrap `function` so that it returns NotImplemented unless both arguments are vectors."""

    def apply(a: Value, b: Value) -> Value:
        point = a if isinstance(a, Point) else b
        if not (point._is_vector_operand(a) and point._is_vector_operand(b)):
            return NotImplemented
        return function(*(x if isinstance(x, Point) else Point(x) for x in (a, b)))

    return apply


def _dot_conjugate(a: Point, b: Point) -> Value:
    return (map_components(np.conjugate, a) if is_complex(a.components) else a).dot(b)


def _evaluate_polynomial(coefficients: Value, x: Value) -> Value:
    if isinstance(x, Point):
        return NotImplemented
    return COMPOSITES["polyval"](coefficients, x)


#: NumPy's reductions, over all components of a vector.
REDUCTIONS: dict[object, Callable[[Point], Value]] = {
    np.sum: sum,
    np.prod: math.prod,
    np.mean: lambda point: sum(point) / len(point),
    **dict.fromkeys((np.max, np.amax), _build_fold(np.maximum)),
    **dict.fromkeys((np.min, np.amin), _build_fold(np.minimum)),
    np.all: _build_fold(np.logical_and, True),
    np.any: _build_fold(np.logical_or, False),
    np.count_nonzero: lambda point: compute_norm(point, 0),
}

#: Functions of vectors. NotImplemented means that the arguments need the array form.
VECTOR_FUNCTIONS: dict[object, Callable[..., Value]] = {
    **{function: _build_reduction(reduce) for function, reduce in REDUCTIONS.items()},
    np.linalg.norm: compute_norm,
    np.linalg.vector_norm: compute_norm,
    **dict.fromkeys((np.vdot, np.vecdot, np.linalg.vecdot), build_binary_function(_dot_conjugate)),
    **dict.fromkeys(
        (np.cross, np.linalg.cross), build_binary_function(lambda a, b: Vec3(a).cross(b))
    ),
    np.inner: build_binary_function(Point.dot),
    np.polyval: _evaluate_polynomial,
}
