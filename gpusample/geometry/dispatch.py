"""Routing a NumPy call on vectors or matrices to their components or to the array form."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from gpusample.compiler.dispatch import call_if_signature_matches, validate_table_arguments
from gpusample.compiler.errors import MisuseError
from gpusample.compiler.ops import Value
from gpusample.compiler.tracer import Tracer
from gpusample.geometry.matrices import ARRAY_FORM_HINT, MATRIX_FUNCTIONS, Matrix
from gpusample.geometry.vector_functions import VECTOR_FUNCTIONS, build_binary_function
from gpusample.geometry.vectors import Point, map_components

_COMPONENTWISE_FUNCTIONS = {np.where, np.clip, np.round, np.sinc, np.real, np.imag, np.angle}
_COMPONENTWISE_FUNCTIONS |= {np.zeros_like, np.ones_like}


def _multiply_matrices(a: Value, b: Value) -> Value:
    other = b if isinstance(a, Point) else a
    if not isinstance(other, Point | Tracer | tuple | list) and not getattr(other, "ndim", 0):
        return NotImplemented
    return a.__matmul__(b) if isinstance(a, Point) else b.__rmatmul__(a)


def _compute_outer_product(a: Point, b: Point) -> Matrix:
    return Matrix.of(*([np.multiply(x, y) for y in b] for x in a))


#: Products, whose operands or results may be matrices.
_PRODUCTS: dict[object, Callable[..., Value]] = {
    **dict.fromkeys((np.dot, np.matmul, np.matvec, np.linalg.matmul), _multiply_matrices),
    **dict.fromkeys((np.outer, np.linalg.outer), build_binary_function(_compute_outer_product)),
}


def _is_componentwise(function: Callable[..., Value], argument_count: int) -> bool:
    if isinstance(function, np.ufunc):
        return function.signature is None and function.nout == 1
    return function in _COMPONENTWISE_FUNCTIONS and (function, argument_count) != (np.where, 1)


def _apply_to_components(
    function: Callable[..., Value], args: Sequence[Value], options: Mapping[str, Value]
) -> Value:
    """Return the result, or NotImplemented if this call needs the array form."""
    if not any(isinstance(x, Point) for x in args):
        return NotImplemented
    if not options and _is_componentwise(function, len(args)):
        return map_components(function, *args)
    if any(isinstance(x, Matrix) for x in args):
        functions = MATRIX_FUNCTIONS if isinstance(args[0], Matrix) else {}
    else:
        functions = VECTOR_FUNCTIONS
    if implementation := _PRODUCTS.get(function) or functions.get(function):
        return call_if_signature_matches(implementation, args, options)
    return NotImplemented


def apply_function(
    function: Callable[..., Value], args: Sequence[Value], options: Mapping[str, Value]
) -> Value:
    validate_table_arguments(function, args, options)
    result = _apply_to_components(function, args, options)
    if result is not NotImplemented:
        return result

    def convert_to_array_form(value: Value) -> Value:
        if isinstance(value, Matrix):  # The sample axis would change the meaning of the others.
            raise MisuseError(
                f"{function.__name__} with these arguments is not supported for a Matrix. "
                + ARRAY_FORM_HINT
            )
        if type(value) in (tuple, list):
            return type(value)(map(convert_to_array_form, value))
        return value.array if isinstance(value, Point) else value

    array_options = {name: convert_to_array_form(value) for name, value in options.items()}
    return function(*convert_to_array_form(args), **array_options)


def apply_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[Value], options: Mapping[str, Value]
) -> Value:
    if method == "at" or any(isinstance(x, Point) for x in options.get("out", ())):
        return NotImplemented  # The array form is a copy, so a write to it would be lost.
    function = ufunc if method == "__call__" else getattr(ufunc, method)
    return apply_function(function, inputs, options)
