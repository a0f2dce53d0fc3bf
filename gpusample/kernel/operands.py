"""A kernel's numeric inputs: parameters, `args`, and the arrays of `warp` and `pdf`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.dtypes import DType
from gpusample.compiler.errors import MisuseError
from gpusample.compiler.ops import Value
from gpusample.compiler.tracer import Tracer, contains_tracer
from gpusample.geometry.matrices import is_row
from gpusample.geometry.vectors import Point, is_component_list
from gpusample.util.arrays import (
    asnumpy,
    get_gpu_index,
    get_library_name,
    make_viewable,
    view_array,
)
from gpusample.util.quantities import reject_mask_or_units, strip_units

_SCALAR_TYPES = {float, int, np.float64}
_MAX_COMPONENTS = 32
_validation_deferred = ContextVar("validation_deferred", default=False)


@contextmanager
def defer_validation() -> Iterator[None]:
    """Skip the range checks of arrays, so that an invalid element gives NaN, as in a trace.

    It applies to parameters and quaternions. Single values are still checked.
    """
    token = _validation_deferred.set(True)
    try:
        yield
    finally:
        _validation_deferred.reset(token)


def is_validation_deferred() -> bool:
    """Whether the caller runs inside an untraced integrand or step."""
    return _validation_deferred.get()


class Operand:
    """A named scalar, vector or matrix, or an array of them.

    One value is copied into `components` in C order, as are traced values. An array is kept as
    `source`, uncopied, and `shape` is its shape without the trailing `event_shape`.
    """

    __slots__ = ("components", "event_shape", "is_float32", "is_traced", "name", "shape", "source")

    def __init__(self, name: str, value: Value, event_shape: tuple[int, ...] = ()) -> None:
        self.name, self.event_shape = name, event_shape
        self.shape: tuple[int, ...] = ()
        self.source: Value = None
        self.is_float32 = False  # whether the value's dtype is float32 or narrower
        self.components: tuple[Value, ...] = ()
        if len(event_shape) == 2 and (entries := _flatten_rows(value, event_shape)) is not None:
            self._initialize_from_entries(entries)
            return
        items = value if event_shape and isinstance(value, Point | tuple | list) else (value,)
        has_event_length = (len(items),) == (event_shape or (1,))
        if has_event_length and _SCALAR_TYPES.issuperset(map(type, items)):
            self.components, self.is_traced = tuple(map(np.float64, items)), False
            return
        self.is_traced = contains_tracer(items)
        if has_event_length and self.is_traced:
            self.components = tuple(
                x if isinstance(x, Tracer) else np.float64(strip_units(name, x)) for x in items
            )
            return
        if (
            has_event_length
            and event_shape
            and is_component_list(value, event_shape[0])
            and any(map(np.ndim, value))
        ):
            value = Point.of(*value)
        if isinstance(value, Point) and not self.is_traced:
            reject_mask_or_units(name, value.components)
            value = value.array if value.source is None else value.source
        if type(value) is not np.ndarray:
            value = make_viewable(strip_units(name, value))
        if isinstance(value, tuple | list) and len(value) <= _MAX_COMPONENTS:
            value = [x if get_gpu_index(x) is None else asnumpy(x) for x in value]
        array = self._validate_array(value)
        self.shape = array.shape[: array.ndim - len(event_shape)]
        self.is_float32 = array.dtype.kind == "f" and array.dtype.itemsize <= 4
        if self.shape:
            self.source = value if get_library_name(value) else array
        else:
            self.components = tuple(asnumpy(array).astype(np.float64).ravel())

    def _initialize_from_entries(self, entries: Point) -> None:
        flat = Operand(self.name, entries, (self.width,))
        self.shape, self.components = flat.shape, flat.components
        self.is_traced, self.is_float32 = flat.is_traced, flat.is_float32
        if flat.shape:
            self.source = flat.array.reshape(*flat.shape, *self.event_shape)

    def _validate_array(self, value: Value) -> Value:
        if getattr(value, "requires_grad", False):
            raise ValueError(f"{self.name} requires grad, and samples have none: pass .detach()")
        try:
            array = view_array(value)
        except (ValueError, BufferError) as error:
            raise ValueError(f"{self._describe_requirement()}: {error}") from None
        if array.dtype.kind not in "biuf":
            description = repr(value) if array.size <= 4 else f"an array of {array.dtype}"
            raise TypeError(f"{self._describe_requirement()}, not {description}")
        if array.shape[array.ndim - len(self.event_shape) :] != self.event_shape:
            raise ValueError(f"{self._describe_requirement()}, not shape {array.shape}")
        return array

    def _describe_requirement(self) -> str:
        shape = f" of shape (..., {', '.join(map(str, self.event_shape))})"
        return f"{self.name} must be real numbers{shape if self.event_shape else ''}"

    @property
    def needs_validation(self) -> bool:
        """Whether the host checks the range now. Otherwise an invalid value gives NaN."""
        return not (self.is_traced or (self.shape and _validation_deferred.get()))

    @property
    def width(self) -> int:
        return math.prod(self.event_shape)

    @property
    def array(self) -> Value:
        """The value as a NumPy or CuPy array of shape (*shape, *event)."""
        if self.source is None:
            array = np.array(self.components).reshape(self.event_shape)
            array.setflags(write=False)  # It is a copy, so a write would not reach the kernel.
            return array
        return view_array(self.source)

    def get_traced_components(self) -> tuple[Value, ...]:
        """Return the components, for a formula that is applied to traced values."""
        if self.shape:
            raise MisuseError(
                f"{self.name} is a captured array of shape {self.array.shape}, which cannot "
                "define a batch. Pass it in args=, and build the distribution inside the integrand"
            )
        return self.components

    def slice_rows(self, index: tuple[slice, ...]) -> "Operand":
        """Return the host operand for `index`, which slices an array that this broadcasts to."""
        if not self.shape:
            return self
        array = asnumpy(self.source)
        axes = zip(self.shape, index[-len(self.shape) :], strict=True)
        part = array[
            tuple(slice(None) if length == 1 else axis_slice for length, axis_slice in axes)
        ]
        return Operand(self.name, part, self.event_shape)

    def copy_to_host(self, shape: tuple[int, ...]) -> NDArray[np.float64]:
        """Return a float64 copy with one row for each element of `shape`: (rows, width)."""
        broadcast = np.broadcast_to(asnumpy(self.array), (*shape, *self.event_shape))
        return broadcast.astype(np.float64, order="C").reshape(-1, self.width)

    def __getstate__(self) -> tuple[None, dict[str, object]]:
        state = {name: getattr(self, name) for name in self.__slots__}
        return None, state | {"source": None if self.source is None else asnumpy(self.source)}


def _flatten_rows(value: object, shape: tuple[int, ...]) -> Point | None:
    """Return the entries of a `Matrix` or a list of rows. Each may be traced, or an array."""
    if not isinstance(value, Point | tuple | list) or len(value) != shape[0]:
        return None
    if not all(is_row(row) and len(row) == shape[1] for row in value):
        return None
    return Point.of(*(entry for row in value for entry in row))


def _describe_operands(operands: Sequence[Operand]) -> str:
    return " and ".join(
        f"{x.name} of shape {(*x.shape, *x.event_shape)}" for x in operands if x.shape
    )


def choose_float_dtype(operands: Sequence[Operand]) -> DType:
    """Return FLOAT32 if all `operands` are float32, and otherwise FLOAT64."""
    return DType.FLOAT32 if all(x.is_float32 for x in operands) else DType.FLOAT64


def broadcast_operand_shapes(operands: Sequence[Operand]) -> tuple[int, ...]:
    """Return the shape that the operands broadcast to."""
    shapes = {operand.shape for operand in operands if operand.shape}
    try:
        return np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
    except ValueError:
        raise ValueError(
            f"{_describe_operands(operands)} do not broadcast together: excluding the component "
            "axis of vectors, their trailing dimensions must be equal or 1"
        ) from None


def deduplicate_operands(operands: Sequence[Operand]) -> tuple[list[Operand], tuple[int, ...]]:
    """Return the unique operands, and each operand's index among them.

    A mixture's components may share one array of axes, for example.
    """
    keys = [(id(x.source), x.event_shape) if x.shape else index for index, x in enumerate(operands)]
    unique = dict(zip(keys, operands, strict=True))
    return list(unique.values()), tuple(map(list(unique).index, keys))


def check_broadcast(operands: Sequence[Operand], shape: tuple[int, ...], name: str) -> None:
    """Raise unless every operand broadcasts to `shape`."""
    for operand in operands:
        pairs = zip(reversed(operand.shape), reversed(shape), strict=False)
        if len(operand.shape) > len(shape) or any(a not in (1, b) for a, b in pairs):
            raise ValueError(
                f"{_describe_operands([operand])} does not broadcast to {name} {shape}: use a "
                f"{name} that ends in {operand.shape}"
            )
