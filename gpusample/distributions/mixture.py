"""A weighted sum of distributions of directions, or of rotations."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import cast

import numpy as np

from gpusample.array_ops.constraints import WEIGHTS
from gpusample.compiler.numerics import clamp_below_one
from gpusample.compiler.ops import Value
from gpusample.compiler.tracer import Tracer
from gpusample.distributions.base import Distribution
from gpusample.distributions.columns import Entries, compute_cdf, stack_scaled_weights
from gpusample.distributions.directions import AxialLaw, orient_sample
from gpusample.distributions.evaluation import (
    draw_sample_unguarded,
    evaluate_density_unguarded,
    evaluate_log_density_unguarded,
    has_direction_samples,
    has_rotation_samples,
)
from gpusample.distributions.parameters import (
    declare_options,
    declare_parameter,
    get_operands,
    set_operands,
)
from gpusample.distributions.polar import Polar
from gpusample.distributions.rotation import UniformRotation
from gpusample.distributions.uniform import UniformSphere
from gpusample.geometry.vectors import Point
from gpusample.kernel.operands import Operand

_MAX_COMPONENTS = 32
_DOMAIN_ATTRIBUTES = ("event_shape", "_sample_class", "_sample_constraint")


def _validate_components(laws: Sequence[Distribution]) -> None:
    requirement = "laws must be a list of direction distributions, or of rotation distributions"
    if not isinstance(laws, Sequence):
        raise TypeError(f"{requirement}, not {laws!r}")
    if not 1 <= len(laws) <= _MAX_COMPONENTS:
        raise ValueError(f"laws must hold 1 to {_MAX_COMPONENTS} distributions, not {len(laws)}")
    is_rotation = isinstance(laws[0], Distribution) and has_rotation_samples(laws[0])
    has_domain = has_rotation_samples if is_rotation else has_direction_samples
    for index, component in enumerate(laws):
        if not (isinstance(component, Distribution) and has_domain(component)):
            first = f", after {laws[0]!r}" if index else ""
            raise TypeError(f"{requirement}, not {component!r} at index {index}{first}")


def _resolve_option(laws: Sequence[Distribution], name: str, value: Value) -> Value:
    """Return `value`, or if it is None, the components' common option `name`."""
    if value is not None:
        return value
    first, *others = (getattr(component, name) for component in laws)
    for index, other in enumerate(others, 1):
        if other != first:
            raise ValueError(
                f"laws must have one {name}, not {first!r} at index 0 and {other!r} at index "
                f"{index}: make them equal, or pass {name}= to Mixture"
            )
    return first


def _select_values(is_below: Sequence[Value], candidates: Sequence[Value]) -> Value:
    """Return the first of `candidates` whose condition holds. The last one has no condition."""
    value = candidates[-1]
    for condition, candidate in reversed(list(zip(is_below, candidates, strict=False))):
        value = np.where(condition, candidate, value)
    return value


def _get_axis_key(component: Distribution) -> Hashable:
    """Return a key that is equal for bound components that can share their rotation to an axis."""
    if isinstance(component, AxialLaw) and component._is_sampled_by_inverse():
        axis = () if component.axis is None else component.axis
        return tuple(x.node_id if isinstance(x, Tracer) else id(x) for x in axis)
    return component


class Mixture(Distribution):
    """The weighted sum of distributions: density Σ wᵢ pᵢ / Σ wᵢ. It has its components' shape.

    `draws` is 1 more than the maximum over the components; the last draw selects the component.
    Every component is evaluated for every sample, so there may be at most 32.

    Args:
        laws: The components, each with its own parameters: all of directions, or all of rotations.
        weights: Shape (len(laws),), or (..., len(laws)) for per-sample weights. At least 0, and
            not all 0. The default is equal weights.
        scalar_first, form: For rotations, as in `UniformRotation`. The defaults are those of the
            components, which must then agree.
    """

    laws: tuple[Distribution, ...]
    weights: Value
    scalar_first: bool
    form: str
    _has_unit_samples = True

    def __init__(
        self,
        laws: Sequence[Distribution],
        weights: object = None,
        *,
        scalar_first: bool | None = None,
        form: str | None = None,
    ) -> None:
        _validate_components(laws)
        layout = {"scalar_first": scalar_first, "form": form}
        if has_rotation_samples(laws[0]):
            resolved = {name: _resolve_option(laws, name, x) for name, x in layout.items()}
            domain: Distribution = UniformRotation(**resolved)
            declare_options(self, **resolved)
        else:
            for name in (name for name, value in layout.items() if value is not None):
                raise ValueError(
                    f"{name}={layout[name]!r} is for rotations: omit it for directions"
                )
            domain = UniformSphere()
        self._domain = domain  # It converts between samples and arrays.
        vars(self).update({name: getattr(domain, name) for name in _DOMAIN_ATTRIBUTES})
        weights = [1.0] * len(laws) if weights is None else weights
        declare_parameter(self, Operand("weights", weights, (len(laws),)), WEIGHTS)
        self._set_components(tuple(laws))
        set_operands(self, [*itertools.chain.from_iterable(map(get_operands, (self, *laws)))])
        vars(self)["draws"] = 1 + max(component.draws for component in laws)

    def _set_components(self, components: tuple[Distribution, ...]) -> None:
        super()._set_components(components)
        layout = (option for option in self._options if option[0] != "laws")
        vars(self).update(laws=components, _options=(("laws", components), *layout))

    def _pack_sample(self, sample: Point) -> Sequence[Value]:
        return self._domain._pack_sample(sample)

    def _unpack_sample(self, elements: tuple[Value, ...]) -> Point:
        return self._domain._unpack_sample(elements)

    def _validate_samples(self, samples: Operand, density: Value) -> None:
        self._domain._validate_samples(samples, density)

    def _compute_probabilities(self) -> tuple[Entries, Entries]:
        """Return the component probabilities and their cumulative sum, which ends at exactly 1."""
        weights = stack_scaled_weights(self.weights)
        cdf, total = compute_cdf(weights)
        return weights / total, cdf

    def _sum_densities(self, densities: Sequence[Value]) -> Value:
        pairs = zip(self._compute_probabilities()[0], densities, strict=True)
        # A component of width 0 has an infinite density, which a weight of 0 must not turn to NaN.
        return sum(np.where(p <= 0, 0.0, p * density) for p, density in pairs)

    def transform(self, u: Point) -> Point:
        return self._compute_sample(u, False)[0]

    def density(self, x: Point) -> Value:
        return self._compute_density(x, 0.0)

    def _draw_selected(
        self, u: Point, is_below: Sequence[Value], with_density: bool
    ) -> tuple[Point, Sequence[Value]]:
        """Return the selected sample, and each component's density at its own sample."""
        if len(self.laws) > 1 and len(set(map(_get_axis_key, self.laws))) == 1:
            lobes = cast(Sequence[AxialLaw], self.laws)
            angles = [lobe.inverse(u[1]) for lobe in lobes]
            sin = _select_values(is_below, [angle.sin for angle in angles])
            cos = _select_values(is_below, [angle.cos for angle in angles])
            pairs = zip(lobes, angles, strict=True)
            densities = [lobe.profile(angle) for lobe, angle in pairs if with_density]
            return orient_sample(Polar(cos=cos, sin=sin), u[0], lobes[0].axis), densities
        draws = [draw_sample_unguarded(x, u[: x.draws], with_density) for x in self.laws]
        columns = zip(*(sample for sample, _ in draws), strict=True)
        sample = self._sample_class(*(_select_values(is_below, column) for column in columns))
        return sample, [density for _, density in draws]

    def _compute_sample(self, u: Point, with_density: bool) -> tuple[Point, Value]:
        selector, cdf = clamp_below_one(u[-1]), self._compute_probabilities()[1]
        # Compared in the draw's precision, so that every device selects the same component.
        is_below = [selector < threshold.astype(selector.dtype) for threshold in cdf[:-1]]
        sample, own_densities = self._draw_selected(u, is_below, with_density)
        if not with_density:
            return sample, None
        densities = []
        for index, component in enumerate(self.laws):
            is_selected = is_below[index] if index < len(is_below) else selector < 1
            is_selected = is_selected & ~is_below[index - 1] if index else is_selected
            # The selected component's own density is exact, even on the boundary of its support.
            density = evaluate_density_unguarded(component, sample, 0.0)
            densities.append(np.where(is_selected, own_densities[index], density))
        return sample, self._sum_densities(densities)

    def _compute_density(self, x: Point, tolerance: float) -> Value:
        return self._sum_densities([evaluate_density_unguarded(c, x, tolerance) for c in self.laws])

    def _compute_log_density(self, x: Point, tolerance: float) -> Value:
        terms = [
            np.where(p <= 0, -np.inf, np.log(p) + evaluate_log_density_unguarded(c, x, tolerance))
            for p, c in zip(self._compute_probabilities()[0], self.laws, strict=True)
        ]
        max_term = functools.reduce(np.fmax, terms)
        shift = np.where(abs(max_term) < np.inf, max_term, 0.0)
        return shift + np.log(sum(np.exp(term - shift) for term in terms))
