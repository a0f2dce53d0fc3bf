"""The formulas of a bound distribution, with range checks: one sample, and one density."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gpusample.array_ops.constraints import replace_invalid
from gpusample.compiler.ops import Value
from gpusample.compiler.tracing import capture_constants
from gpusample.distributions.parameters import compute_validity
from gpusample.geometry.vectors import Point, Quat, Vec3

if TYPE_CHECKING:
    from gpusample.distributions.base import Distribution


def get_sample_class(distribution: "Distribution") -> type[Point]:
    """Return the type of a sample in a formula: `Vec3`, `Quat` or `Point`."""
    return distribution._sample_class


def has_direction_samples(distribution: "Distribution") -> bool:
    """Return whether it is a `DirectionLaw`, or a `Mixture` of them."""
    return distribution._has_unit_samples and distribution._sample_class is Vec3


def has_rotation_samples(distribution: "Distribution") -> bool:
    """Return whether it is a `RotationLaw`, or a `Mixture` of them."""
    return distribution._sample_class is Quat


def get_sample_width(distribution: "Distribution") -> int:
    """Return the component count of a sample in a formula. A rotation has 4 in any `form`."""
    return distribution._sample_class.width or math.prod(distribution.event_shape)


def wrap_sample(distribution: "Distribution", components: Iterable[Value]) -> Value:
    """Return a sample as a user's function receives it: a number, `Vec3`, `Quat` or `Point`."""
    point = distribution._sample_class.of(*components)
    return point if distribution.event_shape else point[0]


def get_sample_dtype(distribution: "Distribution", float_dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype of the array that a sampler of `float_dtype` returns."""
    return np.dtype(np.int64) if distribution._has_integer_samples else float_dtype


def has_constant_pdf(distribution: "Distribution") -> bool:
    """Return whether the density is known to be constant on the support."""
    return distribution._has_constant_pdf


def pack_sample(distribution: "Distribution", sample: Point) -> Sequence[Value]:
    """Return the elements of `sample` as an array of shape `event_shape` holds them, in C order."""
    return distribution._pack_sample(sample)


def unpack_sample(distribution: "Distribution", elements: tuple[Value, ...]) -> Point:
    """Invert `pack_sample`."""
    return distribution._unpack_sample(elements)


def draw_sample(
    bound: "Distribution", u: Sequence[Value], with_density: bool = False
) -> tuple[Point, Value]:
    """Return the sample for the uniforms `u` and, if `with_density`, its density.

    A parameter that is out of range makes both NaN.
    """
    sample, density = draw_sample_unguarded(bound, u, with_density)
    if bound._is_self_guarding:
        return sample, density
    if (is_valid := compute_validity(bound, bound._nan_propagating_parameters)) is not None:
        sample = sample.of(*(replace_invalid(x, is_valid) for x in sample))
    return sample, replace_invalid(density, compute_validity(bound)) if with_density else density


def draw_sample_unguarded(
    bound: "Distribution", u: Sequence[Value], with_density: bool
) -> tuple[Point, Value]:
    with capture_constants(u, not bound._is_built_in):
        return bound._compute_sample(Point.of(*u), with_density)


def evaluate_density(bound: "Distribution", x: Point, tolerance: float) -> Value:
    """Return the density, with the support widened for rounding errors of `tolerance` in `x`.

    It is NaN if a parameter is out of range, or if `x` cannot be a sample.
    """
    return _guard_density(bound, x, evaluate_density_unguarded(bound, x, tolerance))


def evaluate_log_density(bound: "Distribution", x: Point, tolerance: float) -> Value:
    """Return the logarithm of `evaluate_density`, without its underflow or overflow."""
    return _guard_density(bound, x, evaluate_log_density_unguarded(bound, x, tolerance))


def _guard_density(bound: "Distribution", x: Point, density: Value) -> Value:
    density = replace_invalid(density, compute_validity(bound))
    if (constraint := bound._sample_constraint) is not None:
        return replace_invalid(density, constraint.contains(x.components))
    return density


def evaluate_density_unguarded(bound: "Distribution", x: Point, tolerance: float) -> Value:
    with capture_constants(x, not bound._is_built_in):
        return bound._compute_density(x, tolerance)


def evaluate_log_density_unguarded(bound: "Distribution", x: Point, tolerance: float) -> Value:
    with capture_constants(x, not bound._is_built_in), np.errstate(all="ignore"):
        method_name = None if bound._is_built_in else _find_user_density_method(type(bound))
        if method_name == "log_density":
            sample = x.normalized() if bound._has_unit_samples else x
            return getattr(bound, method_name)(sample if bound.event_shape else sample[0])
        if method_name in ("density", "profile"):  # An inherited logarithm is of another density.
            return np.log(bound._compute_density(x, tolerance))
        return bound._compute_log_density(x, tolerance)


def _find_user_density_method(cls: type) -> str | None:
    """Return the name of the most derived density method that a user's class defines."""
    user_classes = (x for x in cls.__mro__ if not x.__module__.startswith("gpusample."))
    names = ("log_density", "log_profile", "density", "profile")
    return next((name for x in user_classes for name in names if name in vars(x)), None)
