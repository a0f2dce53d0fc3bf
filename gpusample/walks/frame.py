"""One call of `start` or `step`, on tracers or on arrays: its assignments, stops and scores."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from gpusample.compiler.complex_numbers import is_complex
from gpusample.compiler.dtypes import DType
from gpusample.compiler.errors import MisuseError
from gpusample.compiler.ops import Value
from gpusample.geometry.vectors import Point, Quat, Vec3
from gpusample.kernel.operands import Operand
from gpusample.sequences.walk_streams import WalkStream
from gpusample.walks.conditions import find_unknown
from gpusample.walks.tally import Tally
from gpusample.walks.walk_array import WalkArray

RESERVED_NAMES = ("step_index", "stop")


class Field(NamedTuple):
    """A field of the state: a scalar in one component, or a `point_class` of floats."""

    point_class: type[Point] | None
    components: tuple[Value, ...]


class Score(NamedTuple):
    """One call of `add`. `enabled` excludes the walks that had stopped."""

    tally_name: str
    enabled: Value
    value: Value
    coordinates: tuple[Value, ...]
    is_unknown: Value = False  # whether `where` or an integer coordinate came from a NaN


class Domain(ABC):
    """What a frame computes on: tracers, or arrays with an element for each walk."""

    float_dtype: DType

    @abstractmethod
    def convert_value(self, name: str, value: Value, dtype: DType) -> Value:
        """One number for each walk, as `dtype`. `name` describes it for an error."""

    @abstractmethod
    def expose_value(self, value: Value) -> Value:
        """A copy for users' code, which may overwrite it."""

    @abstractmethod
    def enter_library(self) -> AbstractContextManager[None]:
        """The context for library formulas, whose constants never change."""

    @abstractmethod
    def convert_operand(self, operand: Operand) -> tuple[Value, ...]:
        """The components of a distribution's parameter, as floats."""

    def infer_dtype(self, name: str, value: Value) -> DType:
        if is_complex(value):
            raise MisuseError(f"{name} must be real, not complex: use its .real and .imag apart")
        kind = getattr(getattr(value, "dtype", None), "kind", "f")
        if isinstance(value, bool) or kind == "b":
            return DType.BOOL
        is_integer = isinstance(value, int) or kind in "iu" or getattr(value, "is_integral", False)
        return DType.INT64 if is_integer else self.float_dtype


def _is_float(value: Value) -> bool:
    return getattr(getattr(value, "dtype", None), "kind", None) == "f"


def _find_lost_nan(value: Value) -> Value:
    """Where a NaN would vanish in a Boolean or an integer. A traced integer may still hold one."""
    return value != value if _is_float(value) else find_unknown(value)


def get_wider_dtype(a: DType, b: DType) -> DType:
    """Of BOOL, INT64 and the float type, the one that holds both."""
    return max(a, b, key=lambda dtype: (dtype.is_float, dtype.is_integer))


class Frame:
    """The effects of one call. `tallies` is None if scores are ignored.

    Attributes:
        fields: Each field as last assigned, which is meaningless for a walk that had stopped.
        frozen_fields: Each field as it was when the walk stopped, or else as last assigned.
        is_live: Whether the walk has not stopped.
        has_unknown_stop: Whether a stop condition of a live walk depended on a NaN.
        unknown_fields: For each field, whether it is a Boolean or integer made from a NaN.
    """

    def __init__(
        self,
        domain: Domain,
        stream: WalkStream,
        step_index: Value,
        is_live: Value,
        fields: Mapping[str, Field] | None,
        tallies: Mapping[str, Tally] | None,
    ) -> None:
        self.domain, self.stream, self.tallies = domain, stream, tallies
        self.step_index, self.is_live, self.is_start = step_index, is_live, fields is None
        self.fields, self.frozen_fields = dict(fields or {}), dict(fields or {})
        self.unknown_fields: dict[str, Value] = dict.fromkeys(self.fields, False)
        self.has_unknown_stop = domain.convert_value("", False, DType.BOOL)
        self.scores: list[Score] = []

    def read_field(self, name: str) -> Value:
        if name not in self.fields:
            raise AttributeError(self._describe_unknown_field(name))
        point_class, components = self.fields[name]
        copies = [self.domain.expose_value(x) for x in components]
        value = copies[0] if point_class is None else point_class.of(*copies)
        if isinstance(copies[0], WalkArray):
            self._link_arrays(name, copies, point_class)
        return value

    def _link_arrays(
        self, name: str, arrays: Sequence[WalkArray], point_class: type[Point] | None
    ) -> None:
        """Make `p.x[mask] = 0` assign the field, unless it has been assigned since."""
        field, plain_arrays = self.fields[name], [np.asarray(x) for x in arrays]

        def write_back() -> None:
            nonlocal field
            if self.fields[name] is field:
                self.write_field(
                    name, point_class.of(*plain_arrays) if point_class else plain_arrays[0]
                )
                field = self.fields[name]

        for array in arrays:
            array.on_write, array.is_unknown = write_back, self.unknown_fields[name]

    def _describe_unknown_field(self, name: str) -> str:
        return (
            f"the state has no field {name!r}: start must create it. Its fields are "
            f"{', '.join(self.fields) or 'none so far'}"
        )

    def write_field(self, name: str, value: Value) -> None:
        if name in RESERVED_NAMES:
            raise MisuseError(f"p.{name} cannot be assigned: choose another name for the field")
        previous = self.frozen_fields.get(name)
        if previous is None and not self.is_start:
            raise MisuseError(self._describe_unknown_field(name))
        self.fields[name] = field = self._convert_field(f"p.{name}", value, previous)
        self.unknown_fields[name] = (
            _find_lost_nan(value) if field.components[0].dtype.kind != "f" else False
        )
        if previous is not None:
            pairs = zip(field.components, previous.components, strict=True)
            dtype = self.domain.infer_dtype(name, field.components[0])
            selected = (
                np.where(self.is_live, new, self.domain.convert_value(name, old, dtype))
                for new, old in pairs
            )
            field = field._replace(components=tuple(selected))
        self.frozen_fields[name] = field

    def widen_fields(self, dtypes: Mapping[str, DType]) -> None:
        """Convert the named scalar fields to `dtypes`, where that is wider."""
        for fields in (self.fields, self.frozen_fields):
            for name in dtypes.keys() & fields.keys():
                point_class, (value, *_) = fields[name]
                current = self.domain.infer_dtype(name, value)
                if point_class is None and get_wider_dtype(current, dtypes[name]) is not current:
                    fields[name] = Field(
                        None, (self.domain.convert_value(name, value, dtypes[name]),)
                    )

    def _convert_field(self, name: str, value: Value, previous: Field | None) -> Field:
        domain = self.domain
        if previous is not None:
            point_class = previous.point_class
        elif isinstance(value, Point):
            point_class = type(value)
        else:
            is_list = isinstance(value, tuple | list)
            shape = (len(value),) if is_list else getattr(value, "shape", ())
            point_class = {3: Vec3, 4: Quat}.get(shape[-1] if shape else 0)
        if point_class is None:
            dtype = domain.infer_dtype(name, value)
            if previous is not None:
                dtype = get_wider_dtype(dtype, domain.infer_dtype(name, previous.components[0]))
            return Field(None, (domain.convert_value(name, value, dtype),))
        try:
            point = value if isinstance(value, Point) else point_class(value)
        except (MisuseError, ValueError):
            point = None
        if point is None or (previous is not None and len(point) != len(previous.components)):
            raise MisuseError(
                f"{name} holds a {point_class.__name__}, and cannot be assigned {value!r:.100}"
            )
        return Field(point_class, tuple(self._convert_float(name, x) for x in point))

    def _convert_float(self, name: str, value: Value) -> Value:
        self.domain.infer_dtype(name, value)  # It refuses a complex value.
        return self.domain.convert_value(name, value, self.domain.float_dtype)

    def _convert_condition(self, name: str, value: Value) -> Value:
        if self.domain.infer_dtype(name, value) is not DType.BOOL:
            raise MisuseError(
                f"{name} must be a condition, such as p.weight == 0, not {value!r:.100}"
            )
        return self.domain.convert_value(name, value, DType.BOOL)

    def find_invalid_fields(self) -> Iterator[tuple[str, Value]]:
        """Yield each Boolean or integer field, and the live walks whose value came from a NaN."""
        return (
            (name, self.is_live & is_unknown)
            for name, is_unknown in self.unknown_fields.items()
            if is_unknown is not False
        )

    def stop_walks(self, condition: Value) -> None:
        stops = self._convert_condition("the argument of p.stop", condition)
        self.has_unknown_stop = self.has_unknown_stop | (self.is_live & find_unknown(condition))
        self.is_live = self.is_live & ~stops

    def add_score(self, tally_name: str, value: Value, at: Value, where: Value) -> None:
        name = f"tallies.{tally_name}.add"
        coordinates: Sequence[Value] = () if at is None else (at,)
        if isinstance(at, tuple | list | Point):
            coordinates = tuple(at)
        elif getattr(at, "ndim", 0) == 2:  # a row of coordinates for each walk
            coordinates = tuple(at.T)
        axes = None if self.tallies is None else self.tallies[tally_name].axes
        if axes is not None and len(coordinates) != len(axes):
            raise MisuseError(
                f"{name} got {len(coordinates)} coordinates in at=, but the tally has {len(axes)} "
                "axes: pass one number for each axis, as a tuple or a Vec3"
            )
        converted = []
        for index, x in enumerate(coordinates):
            dtype = self.domain.infer_dtype(f"at= of {name}", x)
            has_edges = axes is None or axes[index].edges is not None
            if dtype is DType.BOOL and axes is not None and has_edges:
                raise MisuseError(f"{name} got a condition as a coordinate: pass it as where=")
            is_index = not (dtype.is_float or has_edges)
            index_dtype = DType.FLOAT64 if _is_float(x) else DType.INT64  # It keeps a NaN.
            dtype = index_dtype if is_index else self.domain.float_dtype
            converted.append(self.domain.convert_value(f"at= of {name}", x, dtype))
        enabled = self.is_live
        if where is not True:
            enabled = enabled & self._convert_condition(f"where= of {name}", where)
        value = self._convert_float(f"the value of {name}", value)
        is_unknown = self.is_live & find_unknown(where)
        for x in coordinates:
            is_unknown = is_unknown | (enabled & (False if _is_float(x) else find_unknown(x)))
        self.scores.append(Score(tally_name, enabled, value, tuple(converted), is_unknown))
