"""Rotation helpers, for arrays on any device and for `Quat` inside an integrand."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpusample.array_ops.call_cache import make_call_key, run_cached_call
from gpusample.array_ops.constraints import NONZERO, VectorConstraint, replace_invalid
from gpusample.array_ops.elementwise import apply_elementwise, lists_array_components
from gpusample.compiler.ops import Value
from gpusample.geometry.quaternions import (
    compose_quaternions,
    convert_from_matrix,
    convert_to_matrix,
    interpolate_quaternions,
    is_rotation_matrix,
    pack_quaternion,
    rotate_vector,
    unpack_quaternion,
)
from gpusample.geometry.vectors import Point, Quat, Vec3, is_component_list
from gpusample.kernel.operands import Operand, choose_float_dtype, is_validation_deferred
from gpusample.util.arrays import get_gpu_index, use_device_of
from gpusample.util.validation import validate_bool

ROTATION_FORMS = ("quaternion", "matrix")
# Up to this size a dot product is faster than `min`, and BLAS starts no threads for it.
_MAX_DOT_SIZE = 4096
_EVENT_SHAPES = {"v": (3,), "t": ()}
_MATRIX_SHAPE = (3, 3)


def _test_rotation_matrix(inputs: list[tuple[Value, ...]]) -> tuple[Value]:
    return (is_rotation_matrix(inputs[0]),)


_ROTATION_MATRIX = VectorConstraint(
    _test_rotation_matrix, "a rotation matrix (orthonormal, with determinant 1)"
)


def _holds_matrices(value: object) -> bool:
    """Whether `value` has shape (..., 3, 3), or is a list of 3 rows of 3 components."""
    if isinstance(value, Point):
        return value.rank == 2
    if not isinstance(value, tuple | list) or not value:
        return tuple(getattr(value, "shape", ()))[-2:] == _MATRIX_SHAPE
    first = value[0]
    is_row = isinstance(first, Point) or is_component_list(first, 3)
    row_shape = (len(first),) if is_row else tuple(getattr(first, "shape", ()))
    return (len(value), *row_shape) == _MATRIX_SHAPE or _holds_matrices(first)


def build_rotation_operand(name: str, value: object) -> Operand:
    """Return the operand of an argument that holds quaternions or matrices."""
    if _holds_matrices(value):
        return Operand(name, value, _MATRIX_SHAPE)
    try:
        return Operand(name, value, (4,))
    except ValueError as error:
        raise ValueError(str(error).replace("(..., 4)", "(..., 4) or (..., 3, 3)")) from None


def get_rotation_constraint(operand: Operand) -> VectorConstraint:
    return _ROTATION_MATRIX if operand.event_shape == _MATRIX_SHAPE else NONZERO


def _build_operand(name: str, value: object) -> Operand:
    if name in "pq":
        return build_rotation_operand(name, value)
    return Operand(name, value, _EVENT_SHAPES[name])


def unpack_rotation(elements: tuple[Value, ...], scalar_first: bool) -> Quat:
    """Return the rotation of 4 quaternion components or 9 matrix entries: NaN if it is not one."""
    if len(elements) == 4:
        return unpack_quaternion(elements, scalar_first)
    is_valid = is_rotation_matrix(elements)
    return Quat(*(replace_invalid(x, is_valid) for x in convert_from_matrix(elements)))


def _multiply_matrix_vector(entries: tuple[Value, ...], v: tuple[Value, ...]) -> Vec3:
    is_valid = is_rotation_matrix(entries)
    rows = (Vec3.of(*entries[i : i + 3]) for i in (0, 3, 6))
    return Vec3(*(replace_invalid(row.dot(Vec3(*v)), is_valid) for row in rows))


def _has_nan(array: NDArray[Any]) -> bool:
    if type(array) is np.ndarray and array.size <= _MAX_DOT_SIZE:
        return math.isnan(np.vdot(array, array))
    with use_device_of(array):
        return array.size > 0 and math.isnan(float(array.min()))


def _validate_each(rotations: Iterable[Operand]) -> None:
    for operand in rotations:
        if operand.needs_validation:
            get_rotation_constraint(operand).validate(operand)


def validate_rotations(rotations: Iterable[Operand], result: NDArray[Any]) -> None:
    """Raise for an invalid rotation, which always leaves NaN in the array `result`.

    Testing the result takes one pass, where testing the inputs would take a kernel for each.
    """
    if _has_nan(result):
        _validate_each(rotations)


def _would_be_traced(values: Sequence[object], operands: Sequence[Operand]) -> bool:
    """Whether the arguments have a form that a trace accepts, and so get its type of result."""
    pairs = zip(values, operands, strict=True)
    if any(isinstance(x, Point) or lists_array_components(x, operand) for x, operand in pairs):
        return True
    # In an untraced integrand or step, `t` may be the only value for each sample.
    return is_validation_deferred() and [x.name for x in operands if x.shape] == ["t"]


def _apply_formula(
    function: Callable[..., Point],
    result_class: type[Point],
    scalar_first: bool,
    **arguments: object,
) -> Value:
    """Apply a function of the rotations p and q, the vector v and the scalar t."""
    validate_bool("scalar_first", scalar_first)
    values = tuple(arguments.values())
    is_cacheable = "t" not in arguments or not is_validation_deferred()  # See `_would_be_traced`.
    call_key = make_call_key((function, scalar_first) if is_cacheable else None, values)
    if (array := run_cached_call(call_key, values)) is not None:
        return array
    operands = [_build_operand(name, value) for name, value in arguments.items()]
    has_matrix = any(x.event_shape == _MATRIX_SHAPE for x in operands)
    # A Quat names its components, so it is scalar-first regardless of `scalar_first`. None
    # marks an argument that `function` takes as it is.
    orders = tuple(
        (scalar_first or isinstance(value, Quat)) if name in "pq" else None
        for name, value in arguments.items()
    )
    if has_matrix and function is rotate_vector:
        function, orders = _multiply_matrix_vector, (None, None)
    is_traced = any(x.is_traced for x in operands)
    returns_point = is_traced or _would_be_traced(values, operands)
    returns_matrix = has_matrix and result_class is Quat and not returns_point

    def compute_result(inputs: list[tuple[Value, ...]]) -> tuple[Value, ...]:
        pairs = zip(inputs, orders, strict=True)
        point = function(*(x if order is None else unpack_rotation(x, order) for x, order in pairs))
        if returns_matrix:
            return convert_to_matrix(Quat(*point))
        if isinstance(point, Quat):
            return pack_quaternion(point, scalar_first or returns_point)
        return tuple(point)

    rotations = [x for x in operands if x.name in "pq"]
    if is_traced:
        _validate_each(x for x in rotations if not x.shape)
        return result_class(*compute_result([x.get_traced_components() for x in operands]))
    dtype_operands = [x for x in operands if x.shape] or [x for x in operands if x.event_shape]
    dtype = choose_float_dtype(dtype_operands)
    key = (function, orders, scalar_first, returns_point)
    # Reading a GPU's result would make the host wait for it, even with rotations on the host.
    is_on_gpu = any(get_gpu_index(x.source) is not None for x in operands)
    if is_on_gpu:
        _validate_each(rotations)
    event_shape = _MATRIX_SHAPE if returns_matrix else (result_class.width or 0,)
    array = apply_elementwise(
        compute_result,
        key,
        operands,
        event_shape,
        dtype,
        dtype,
        explain_nan=None if is_on_gpu else functools.partial(validate_rotations, rotations),
        call_key=call_key,
    )
    return result_class(array) if returns_point else array


def rotate(q: object, v: object, *, scalar_first: bool = True) -> Value:
    """Rotate the vectors v (..., 3) by the quaternions q (..., 4): q v q⁻¹, of shape (..., 3).

    Leading axes broadcast, and q is normalised first. With `scalar_first`, arrays hold
    (w, x, y, z), else (x, y, z, w). The result is on the device of the inputs, and is a `Vec3`
    if an input is a `Quat`, a `Vec3` or a tuple of component arrays. One rotation of one vector is
    returned on the host. A zero or non-finite quaternion raises a ValueError, and gives NaN if it
    is traced.

    q may also hold matrices (..., 3, 3), and the result is then q @ v. A matrix that is not a
    rotation is refused like a zero quaternion.
    """
    return _apply_formula(rotate_vector, Vec3, scalar_first, q=q, v=v)


def compose(p: object, q: object, *, scalar_first: bool = True) -> Value:
    """Return the rotation q followed by p: the Hamilton product p q, of shape (..., 4).

    It is SciPy's `p * q`: p and q may have any length, and the result has length 1. Shapes, order
    and devices are as in `rotate`. If p or q holds matrices (..., 3, 3), the result is the
    orthonormal matrix p @ q, except that it is a `Quat` inside an integrand.
    """
    return _apply_formula(compose_quaternions, Quat, scalar_first, p=p, q=q)


def slerp(p: object, q: object, t: object, *, scalar_first: bool = True) -> Value:
    """Return the rotation a fraction t (...) along the shorter arc from p to q: shape (..., 4).

    It is (sin((1 - t) Ω) p + sin(t Ω) q) / sin Ω with cos Ω = p · q, after q is negated if that
    makes Ω smaller. Shapes, order, devices and matrices are as in `compose`.
    """
    return _apply_formula(interpolate_quaternions, Quat, scalar_first, p=p, q=q, t=t)
