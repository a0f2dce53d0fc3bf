"""The base class of all distributions: the public methods, and the hooks that subclasses override.

Only this package reads a distribution's private members. Other packages call the functions of
`parameters`, `binding` and `evaluation`. Those are not methods, since a public name could collide
with an attribute of a user's subclass.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from gpusample.array_ops.constraints import Constraint, Interval, JointConstraint
from gpusample.compiler.ops import Value
from gpusample.distributions.dispatch import dispatch_density, dispatch_warp
from gpusample.distributions.parameters import (
    ParameterSet,
    check_attribute_writable,
    declare_parameter,
    get_attribute_value,
    get_declared_parameter_names,
    get_options,
    get_own_operands,
    validate_parameter_shape,
)
from gpusample.geometry.vectors import Point
from gpusample.kernel.operands import Operand


class Distribution(ABC):
    """A map from `draws` uniforms to a sample, and the density of its samples.

    To define a distribution, subclass `AxialLaw`, `DirectionLaw` or `RotationLaw`. A subclass may
    add `log_density(self, x)`, the logarithm of `density`, which `logpdf` then calls.

    Pickles of distributions are for transport between processes that run the same release of
    gpusample. To store a distribution, store the arguments of its constructor.

    Attributes:
        draws: The number of uniforms that one sample consumes.
        event_shape: The shape of one sample in an array, such as (3,).
        shape: The shape that the parameters broadcast to.
    """

    draws: int
    event_shape: tuple[int, ...]
    shape: tuple[int, ...] = ()

    _parameter_set = ParameterSet()
    _joint_constraints: tuple[JointConstraint, ...] = ()
    _options: tuple[tuple[str, Hashable], ...] = ()
    #: The distributions whose formulas this one calls. They are bound and validated with it.
    _component_distributions: tuple["Distribution", ...] = ()

    #: Whether gpusample defines the class. Only then does the structure key determine the trace.
    _is_built_in: ClassVar[bool]
    _sample_class: ClassVar[type[Point]] = Point
    #: The values that can be samples. At any other value the density is NaN.
    _sample_constraint: ClassVar[Constraint | None] = None
    _has_constant_pdf: ClassVar[bool] = False
    #: Whether samples have length 1, so that a user's `log_density` gets a normalised argument.
    _has_unit_samples: ClassVar[bool] = False
    #: Whether `Sampler.sample` returns int64. In a formula the samples are whole floats.
    _has_integer_samples: ClassVar[bool] = False
    #: Parameters whose invalid values make every component of a sample NaN without a check.
    _nan_propagating_parameters: ClassVar[tuple[str, ...]] = ()
    #: Whether `_compute_sample` itself returns NaN for every invalid parameter.
    _is_self_guarding = False
    #: For each parameter that can make the density overflow float32, the values that do not.
    _float32_density_ranges: ClassVar[tuple[tuple[str, Interval], ...]] = ()

    def __init_subclass__(cls) -> None:
        cls._is_built_in = cls.__module__.startswith("gpusample.")
        if not cls._is_built_in:
            cls._has_constant_pdf = False

    @abstractmethod
    def transform(self, u: Point) -> Iterable[Value]:
        """Return the components of the sample that the uniforms `u` map to."""

    @abstractmethod
    def density(self, x: Any) -> Value:
        """Return the density at the sample `x`."""

    def parameter(
        self,
        name: str,
        value: object,
        *,
        shape: tuple[int, ...] = (),
        above: float = -math.inf,
        below: float = math.inf,
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> None:
        """Validate a numeric parameter and store it as `self.<name>`. Call it from `__init__`.

        `value` must be finite. It may be an array, which broadcasts over samples. An element that
        is traced, or changed later, gives NaN samples and a NaN density if it is out of range.

        `shape` is that of one value, and `value` has shape (..., *shape). A formula reads a
        parameter of shape (3,) as a `Vec3`, (k,) as a `Point`, and (rows, columns) as a matrix
        with `@`, `.T` and `[i, j]`. The bounds apply to each entry.
        """
        low = above if at_least is None else at_least
        high = below if at_most is None else at_most
        interval = Interval(float(low), float(high), at_least is not None, at_most is not None)
        declare_parameter(self, Operand(name, value, validate_parameter_shape(shape)), interval)

    def warp(self, u: object) -> Value:
        """Map uniforms of shape (..., draws) to samples of shape (..., *event_shape).

        The result has the device and the float dtype of `u`, and parameters broadcast against its
        leading axes. Inside an integrand, `u` is a `UnitCube` sample or a tuple of its
        components, and the result is a number, `Vec3` or `Quat`. A single sample is returned on
        the host.
        """
        return dispatch_warp(self, u)

    def pdf(self, x: object) -> Value:
        """Return the density at samples of shape (..., *event_shape), as an array of shape (...).

        It is 0 outside the support. It is per steradian for directions, relative to the uniform
        distribution for rotations, a probability for `Discrete`, and otherwise per length, area or
        volume. Directions and quaternions need not have length 1. Rotations may be quaternions or
        matrices, whatever the `form`. Inside an integrand, `x` is a number, `Vec3` or `Quat`.
        """
        return dispatch_density(self, x, is_log=False)

    def logpdf(self, x: object) -> Value:
        """Return the natural logarithm of `pdf(x)`, with its shapes and types.

        It is -inf outside the support, and accurate where `pdf` underflows or overflows.
        """
        return dispatch_density(self, x, is_log=True)

    def _compute_sample(self, u: Point, with_density: bool) -> tuple[Point, Value]:
        sample = self._sample_class(*self.transform(u))
        return sample, self.density(sample) if with_density else None

    def _compute_density(self, x: Point, tolerance: float) -> Value:
        return self.density(x)

    def _compute_log_density(self, x: Point, tolerance: float) -> Value:
        """Override this if the density can underflow or overflow. NumPy's warnings are off."""
        return np.log(self._compute_density(x, tolerance))

    def _pack_sample(self, sample: Point) -> Sequence[Value]:
        return sample.components

    def _unpack_sample(self, elements: tuple[Value, ...]) -> Point:
        return self._sample_class.of(*elements)

    def _set_components(self, components: tuple["Distribution", ...]) -> None:
        vars(self)["_component_distributions"] = components

    def _register_cache_eviction(self) -> None:  # noqa: B027
        """Evict cache entries that hold this object's large options, when it is deleted."""

    def _validate_float32_density(self) -> None:  # noqa: B027
        """Raise ValueError if an option makes the density overflow float32."""

    def _validate_samples(self, samples: Operand, density: Value) -> None:  # noqa: B027
        """Raise ValueError if `pdf` computed NaN because `samples` holds a non-sample."""

    def __setattr__(self, name: str, value: object) -> None:
        check_attribute_writable(self, name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        check_attribute_writable(self, name)
        super().__delattr__(name)

    def __repr__(self) -> str:
        arguments = [f"{x.name}={_format_operand(x)}" for x in get_own_operands(self)]
        arguments += [f"{name}={value!r}" for name, value in get_options(self).items()]
        return f"{type(self).__name__}({', '.join(arguments)})"

    def __getstate__(self) -> dict[str, object]:
        """Return the state for another process of the same release. It is not a stored format."""
        # Operands move to the host when pickled, so the attributes are rebuilt from them.
        names = get_declared_parameter_names(self)
        return {name: value for name, value in vars(self).items() if name not in names}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        vars(self).update({x.name: get_attribute_value(x) for x in get_own_operands(self)})
        self._register_cache_eviction()


def _format_operand(operand: Operand) -> str:
    if operand.is_traced:
        return "<traced>"
    if operand.shape:
        return f"<array {operand.array.shape}>"
    if len(operand.event_shape) == 2:
        return repr(operand.array.tolist())
    return repr(tuple(operand.array.tolist()) if operand.event_shape else operand.array.item())


def validate_distribution(name: str, value: object) -> Distribution:
    """Return `value`, or raise TypeError if the argument `name` is not a distribution."""
    if isinstance(value, Distribution):
        return value
    if isinstance(value, type) and issubclass(value, Distribution):
        raise TypeError(f"{name} is the class {value.__name__}: call it, as {value.__name__}(...)")
    raise TypeError(f"{name} must be a distribution, such as UniformSphere(), not {value!r}")
