"""Points, vectors and quaternions, stored as one value for each component."""

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpusample.compiler.complex_numbers import is_complex
from gpusample.compiler.errors import MisuseError, UntraceableError
from gpusample.compiler.fast_paths import is_kernel_value
from gpusample.compiler.numerics import compute_max_abs, compute_safe_scale, select_if_extreme
from gpusample.compiler.ops import Value
from gpusample.compiler.tracer import ONE_NUMBER_HINT, Tracer, contains_tracer
from gpusample.geometry.interfaces import reflect_vector, refract_direction
from gpusample.util.arrays import (
    asnumpy,
    get_array_module,
    get_gpu_index,
    move_to_device_of,
    use_device_of,
    view_array,
)
from gpusample.util.quantities import reject_mask_or_units
from gpusample.util.validation import validate_positive

type _Operator = Callable[["Point", Value], Value]


@functools.cache
def _load_dispatch() -> ModuleType:
    """It is imported on first use, since the functions that it calls are written on `Point`."""
    from gpusample.geometry import dispatch

    return dispatch


def _build_operator(operation: Callable[[Value, Value], Value]) -> _Operator:
    return lambda self, other: map_components(operation, self, other)


def _build_operator_pair(operation: Callable[[Value, Value], Value]) -> tuple[_Operator, _Operator]:
    """Return the componentwise operator and its reflected form."""
    return _build_operator(operation), lambda self, other: map_components(operation, other, self)


def forward_to(function: Callable[..., Value]) -> Callable[..., Value]:
    """Return a method that calls the NumPy `function` on `self`."""
    return lambda self, *args, **options: function(self, *args, **options)


def map_components(function: Callable[..., Value], *operands: Value) -> "Point":
    """Apply a scalar function to each component of `operands`, which include a `Point`."""
    points = [x for x in operands if isinstance(x, Point)]
    # The result is a Matrix if any operand is one, else a Vec3, else of the first point's class.
    template = max(points, key=lambda point: (point.rank, point.width == 3))
    columns = (x if x is template else template._broadcast(x) for x in operands)
    return template.of(*(function(*arguments) for arguments in zip(*columns, strict=True)))


class Point:
    """A point of `UnitCube(k)` as an integrand receives it: `a, b = u`, `u[0]` or `u[:2]`.

    Each component stands for many samples at once. `Point(a)` takes the last axis of an array
    as the components, and `Point(x, y, ...)` takes them one by one. Arithmetic, comparisons and
    `& | ^ ~` apply to each component, with a scalar or with another point. A slice is a point.
    """

    width: ClassVar[int | None] = None  # the number of components, if the class fixes it
    rank: ClassVar[int] = 1  # the number of axes of one sample's value
    components: tuple[Value, ...]

    def __init__(self, *components: Value) -> None:
        self.source = None  # the array that the components are views of, if there is one
        if len(components) == 1:
            components = self._split_vector(components[0])
        if len(components) != (self.width or len(components) or 1):
            raise ValueError(
                f"{type(self).__name__} needs {self.width or '1 or more'} components, as separate "
                f"arguments or along the last axis of an array, not {len(components)}"
            )
        self.components = tuple(map(_promote_to_float, components))

    def _split_vector(self, vector: Value) -> tuple[Value, ...]:
        name = type(self).__name__
        if self.width and contains_tracer((vector,)):
            raise MisuseError(
                f"a {name} needs {self.width} components, not one scalar. To pass a vector in "
                "args=, use a tuple, or wrap an array of vectors in gpusample.Vec3"
            )
        if is_matrix(vector):
            raise MisuseError(f"expected a {name}, not a matrix: select M[i] or M[:, j]")
        if isinstance(vector, Point) or is_component_list(vector, self.width):
            return tuple(vector)
        reject_mask_or_units(f"a {name}'s array", vector)
        self.source = vector
        array = view_array(vector)
        if array.ndim == 1:
            return tuple(asnumpy(array))
        return tuple(np.moveaxis(array, -1, 0)) if array.ndim else ()

    @classmethod
    def of(cls, *components: Value) -> Self:
        """Construct from `components` without validation or conversion."""
        point = object.__new__(cls)
        point.components, point.source = components, None
        return point

    def _is_vector_operand(self, other: Value) -> bool:
        """Whether `other` is a vector, and not a matrix, a scalar or one scalar for each sample."""
        if isinstance(other, Point):
            return other.rank == 1
        if is_component_list(other, len(self)):
            return True
        shape = tuple(getattr(other, "shape", ()))
        return shape == (len(self),) and self._get_sample_shape() != shape

    def _get_sample_shape(self) -> tuple[int, ...] | None:
        """Return the shape of a component, or None if it is traced or a Python scalar."""
        return getattr(self.components[0], "shape", None) if self.components else None

    def _broadcast(self, other: Value) -> Iterable[Value]:
        """Return an operand for each component, from a vector, an array (m, width) or a scalar."""
        sample_shape = self._get_sample_shape()
        shape = tuple(getattr(other, "shape", ()))
        if sample_shape and shape == (*sample_shape, 1):  # the result of `keepdims=True`
            return (other[..., 0],) * len(self)
        is_array_form = sample_shape is not None and shape == (*sample_shape, len(self))
        if is_array_form or self._is_vector_operand(other):
            return self._coerce(other)
        return (other,) * len(self)

    def _coerce(self, other: Value) -> Self:
        """Convert `other` to a vector of this class and length."""
        if isinstance(other, type(self)):
            vector = other
        elif is_component_list(other, len(self)):
            vector = self.of(*map(_promote_to_float, other))
        else:
            vector = type(self)(other)
        if len(vector) != len(self):
            raise MisuseError(
                f"vectors of {len(self)} and {len(vector)} components cannot be combined. To "
                "concatenate a and b, write (*a, *b)"
            )
        return vector

    @property
    def array(self) -> Value:
        """The components along a last axis: shape (m, width). An integrand then runs in chunks."""
        if contains_tracer(self):
            raise UntraceableError("the array form of a sample")
        if self.source is not None:
            return view_array(self.source)
        gpu_array = next((x for x in self if get_gpu_index(x) is not None), None)
        xp = get_array_module(gpu_array)
        with use_device_of(gpu_array):
            columns = xp.broadcast_arrays(*(move_to_device_of(x, gpu_array) for x in self))
            return xp.stack(columns, axis=-1)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.array, dtype)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Value, **options: Value
    ) -> Value:
        return _load_dispatch().apply_ufunc(ufunc, method, inputs, options)

    def __array_function__(
        self,
        function: Callable[..., Value],
        types: Collection[type],
        args: Sequence[Value],
        options: Mapping[str, Value],
    ) -> Value:
        return _load_dispatch().apply_function(function, args, options)

    def __matmul__(self, other: Value) -> Value:
        if self._is_vector_operand(other):
            return self.dot(other)
        columns = zip(*get_matrix_rows(other), strict=True)
        return self.__rmatmul__([Point.of(*column) for column in columns])

    def __rmatmul__(self, other: Value) -> Value:
        """Return the product with one vector or one matrix."""
        if is_component_list(other, len(self)) or getattr(other, "ndim", None) == 1:
            return self.dot(other)
        rows = get_matrix_rows(other)
        return (type(self) if len(rows) == len(self) else Point).of(*map(self.dot, rows))

    def dot(self, other: Value) -> Value:
        """The scalar product with another point, a tuple or an array."""
        if is_matrix(other):
            return self @ other
        products = (a * b for a, b in zip(self, self._coerce(other), strict=True))
        return functools.reduce(operator.add, products)

    def norm(self) -> Value:
        """The Euclidean length."""
        magnitudes = abs(self) if is_complex(self.components) else self
        return np.sqrt(magnitudes.dot(magnitudes))

    def normalized(self) -> Self:
        """The point scaled to length 1, without overflow or underflow."""
        scale = compute_safe_scale(compute_max_abs(*map(_convert_to_real, self)))
        scaled = self.of(*(x * scale for x in self))
        inverse_norm = 1.0 / scaled.norm()
        result = [x * inverse_norm for x in scaled]
        if is_kernel_value(inverse_norm) and not is_complex(self.components):
            # Only an extreme length needs the scale.
            norm = self.norm()
            inverse_norm = 1.0 / norm
            result = select_if_extreme(norm, inverse_norm, result, [x * inverse_norm for x in self])
        return self.of(*result)

    def astype(self, dtype: DTypeLike) -> Self:
        """Each component converted to `dtype`."""
        convertible = (np.asarray(x)[()] if np.isscalar(x) else x for x in self)
        return self.of(*(x.astype(dtype) for x in convertible))

    def __len__(self) -> int:
        return len(self.components)

    def __iter__(self) -> Iterator[Value]:
        return iter(self.components)

    def __getitem__(self, index: Value) -> Value:
        if isinstance(index, slice):
            components = self.components[index]
            return make_vector(components) if self.width else Point.of(*components)
        if isinstance(index, tuple):
            if len(index) != 2 or not (index[0] is ... or index[0] == slice(None)):
                raise MisuseError(
                    f"a {type(self).__name__} is indexed as [i] or [..., i], not {list(index)}. "
                    "An integrand gets each rotation as a Quat (w, x, y, z), whatever its form"
                )
            return self.array[index] if isinstance(index[1], slice) else self.components[index[1]]
        return self.components[index]

    def __bool__(self) -> bool:
        if len(self) > 1:
            raise MisuseError(
                f"the truth value of a {type(self).__name__} is ambiguous. Reduce it with np.all "
                "or np.any, and select with np.where"
            )
        return any(self.components)

    def __eq__(self, other: object) -> Value:
        is_numeric = not (other is None or isinstance(other, str))
        return map_components(operator.eq, self, other) if is_numeric else NotImplemented

    def __ne__(self, other: object) -> Value:
        is_equal = self.__eq__(other)
        return is_equal if is_equal is NotImplemented else ~is_equal

    __hash__ = object.__hash__  # A point can be a key of a user's cache, by identity.

    def __neg__(self) -> Self:
        return self.of(*(-x for x in self))

    def __abs__(self) -> Self:
        return self.of(*(abs(x) for x in self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self))})"

    __add__ = __radd__ = _build_operator(operator.add)
    __mul__ = __rmul__ = _build_operator(operator.mul)
    __sub__, __rsub__ = _build_operator_pair(operator.sub)
    __truediv__, __rtruediv__ = _build_operator_pair(operator.truediv)
    __floordiv__, __rfloordiv__ = _build_operator_pair(operator.floordiv)
    __mod__, __rmod__ = _build_operator_pair(operator.mod)
    __pow__, __rpow__ = _build_operator_pair(operator.pow)
    __and__, __rand__ = _build_operator_pair(operator.and_)
    __or__, __ror__ = _build_operator_pair(operator.or_)
    __xor__, __rxor__ = _build_operator_pair(operator.xor)
    __lt__, __gt__ = _build_operator_pair(operator.lt)
    __le__, __ge__ = _build_operator_pair(operator.le)
    __pos__ = forward_to(np.positive)
    __invert__ = forward_to(np.invert)  # Python's `~True` is -2.
    real = property(forward_to(np.real), doc="The real part of each component.")
    imag = property(forward_to(np.imag), doc="The imaginary part of each component.")
    conj = conjugate = forward_to(np.conjugate)
    clip = forward_to(np.clip)
    sum, prod, mean = forward_to(np.sum), forward_to(np.prod), forward_to(np.mean)
    max, min = forward_to(np.max), forward_to(np.min)
    all, any = forward_to(np.all), forward_to(np.any)


def make_vector(components: Iterable[Value]) -> Point:
    """Return a `Vec3` for three components, and otherwise a `Point`."""
    components = tuple(components)
    return (Vec3 if len(components) == 3 else Point).of(*components)


def is_matrix(value: object) -> bool:
    return isinstance(value, Point) and value.rank == 2


def get_matrix_rows(matrix: Value) -> Collection[Value]:
    """Return the rows of a `Matrix`, a nested list or a two-dimensional array."""
    if is_matrix(matrix) or isinstance(matrix, tuple | list):
        return list(matrix)
    if isinstance(matrix, Tracer):
        raise MisuseError(f"expected a vector or a matrix, not a scalar. {ONE_NUMBER_HINT}")
    reject_mask_or_units("a matrix", matrix)
    rows = asnumpy(matrix)
    if rows.ndim != 2:
        raise MisuseError(
            f"expected one vector or matrix, not shape {rows.shape}: use args=gpusample.Matrix(a)"
        )
    return rows


def _promote_to_float(x: Value) -> Value:
    """Convert integers and Booleans to float64, and float16 to float32, to prevent overflow."""
    if isinstance(x, Tracer):
        return x + 0.0 if x.is_integral else x
    dtype = getattr(x, "dtype", None)
    if not isinstance(dtype, np.dtype) or (dtype.kind in "fc" and dtype.itemsize > 2):
        return x
    with use_device_of(x):
        return x.astype(np.float32 if dtype.kind == "f" else np.float64)


def _convert_to_real(x: Value) -> Value:
    """Return a float with the magnitude of `x`."""
    if is_complex(x):
        return abs(x)
    return x if hasattr(x, "dtype") and x.dtype.kind == "f" else x * np.float64(1)


def is_component_list(value: object, width: int | None) -> bool:
    """Whether `value` lists one vector's components, as opposed to whole vectors.

    A component may be an array with a scalar for each sample, if its length is not `width`.
    """
    if not isinstance(value, tuple | list):
        return False
    if contains_tracer(value):
        return True
    if any(isinstance(item, tuple | list | Point) for item in value):
        return False
    lengths = {tuple(getattr(item, "shape", ()))[-1:] for item in value}
    return lengths <= {()} or (len(value) == width and lengths != {(width,)})


def _build_component_property(index: int, name: str) -> Value:
    return property(lambda self: self.components[index], doc=f"The {name} component.")


class Vec3(Point):
    """A direction as an integrand receives it, in world coordinates.

    `d.x`, `d.y`, `d.z`, `x, y, z = d`, `d.dot(v)`, `d.cross(v)` and arithmetic all trace into a
    kernel. `Vec3(a)` takes the last axis of an array of shape (..., 3) as the components.
    """

    width = 3
    x, y, z = (_build_component_property(index, name) for index, name in enumerate("xyz"))

    def cross(self, other: Value) -> "Vec3":
        """The vector product with another vector, a 3-tuple or an array."""
        x, y, z = Vec3(other)
        return Vec3(self.y * z - self.z * y, self.z * x - self.x * z, self.x * y - self.y * x)

    def angle_to(self, other: Value) -> Value:
        """The angle to another vector, in [0, π]. Neither needs length 1.

        It is atan2(|a × b|, a · b), which is accurate near 0 and π, where arccos(a · b) loses half
        its digits or returns NaN.
        """
        a, b = self.normalized(), Vec3(other).normalized()
        return np.arctan2(a.cross(b).norm(), a.dot(b))

    def reflect(self, normal: Value) -> "Vec3":
        """The mirror image in a surface: d - 2 (d · n) n. It keeps its length.

        `normal` may have any length and either sign.
        """
        return Vec3(*reflect_vector(self, Vec3(normal)))

    def refract(self, normal: Value, eta: Value) -> "Vec3":
        """The unit direction beyond a surface, by Snell's law.

        Under total internal reflection it is the reflected direction. `normal` may have any length
        and either sign. `eta` is the far side's refractive index over the near side's. If it is
        traced or an array, an element that is not positive gives NaN.
        """
        if not isinstance(eta, Tracer):
            reject_mask_or_units("eta", eta)
            is_array = isinstance(eta, tuple | list) or getattr(eta, "ndim", 0) > 0
            eta = view_array(eta) if is_array else validate_positive("eta", eta)
        return Vec3(*refract_direction(self, Vec3(normal), eta))


def select_vector(condition: Value, a: Vec3, b: Vec3) -> Vec3:
    """Return `a` where the scalar `condition` holds, and `b` elsewhere."""
    return Vec3.of(*(np.where(condition, x, y) for x, y in zip(a, b, strict=True)))


class Quat(Point):
    """A rotation as an integrand receives it: the unit quaternion w + xi + yj + zk.

    `Quat(a)` takes the last axis of an array of shape (..., 4) as (w, x, y, z). `p * q` is the
    Hamilton product: the rotation q followed by p.
    """

    width = 4
    w, x, y, z = (_build_component_property(index, name) for index, name in enumerate("wxyz"))

    def apply(self, vector: Value) -> Vec3:
        """The vector, rotated: v + 2 r × (r × v + w v) / |q|², where r = (x, y, z)."""
        v, r = Vec3(vector), Vec3(self.x, self.y, self.z)
        offset = r.cross(Vec3(*(a + self.w * b for a, b in zip(r.cross(v), v, strict=True))))
        factor = 2.0 / self.dot(self)
        return Vec3(*(a + factor * b for a, b in zip(v, offset, strict=True)))

    def __mul__(self, other: Value) -> Value:
        if not isinstance(other, Quat):
            return self.__rmul__(other)
        (a, b, c, d), (w, x, y, z) = self, other
        return Quat(
            a * w - b * x - c * y - d * z,
            a * x + b * w + c * z - d * y,
            a * y + c * w + d * x - b * z,
            a * z + d * w + b * y - c * x,
        )

    def inverse(self) -> "Quat":
        """The opposite rotation."""
        return Quat(self.w, -self.x, -self.y, -self.z)

    def _reject_complex_attribute(self) -> NoReturn:
        # AttributeError, so that `hasattr` and `inspect` work on a Quat.
        raise AttributeError(
            "real, imag and conj are ambiguous for a Quat. Write q.w for the scalar part, q[1:] "
            "for the vector part, and q.inverse() for the conjugate"
        )

    real = imag = conj = conjugate = property(_reject_complex_attribute)
