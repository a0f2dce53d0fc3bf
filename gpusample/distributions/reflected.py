"""The mirror direction about a random normal."""

from collections.abc import Callable

import numpy as np

from gpusample.array_ops.constraints import NONZERO
from gpusample.compiler.ops import Value
from gpusample.distributions.base import Distribution, validate_distribution
from gpusample.distributions.directions import BuiltInDirectionLaw, clamp_direction
from gpusample.distributions.evaluation import (
    draw_sample,
    evaluate_density_unguarded,
    evaluate_log_density_unguarded,
    has_direction_samples,
)
from gpusample.distributions.ggx import GGXVisibleNormals
from gpusample.distributions.parameters import (
    declare_options,
    declare_parameter,
    get_operands,
    get_own_operands,
    set_operands,
)
from gpusample.geometry.vectors import Point, Vec3
from gpusample.kernel.operands import Operand

_MAX_TOLERANCE_FACTOR = 1e3


class Reflected(BuiltInDirectionLaw):
    """The mirror direction 2 (v · m) m - v of `view` about a random normal m. Shape (3,).

    m and -m give the same direction, so the density is (p(m) + p(-m)) / (4 |v · m|). Samples may
    lie below the horizon of `normals`, where a BRDF is 0.

    Args:
        normals: Any distribution of directions, with density p.
        view: The direction v from the surface towards the viewer: shape (3,), or (..., 3). Any
            non-zero length.
    """

    normals: Distribution
    view: Value
    _shares_view: bool  # whether `normals.view` is the same array, which a kernel then reads once
    _is_self_guarding = True  # An invalid view or normal makes every component NaN.

    def __init__(self, normals: Distribution, view: object) -> None:
        if not has_direction_samples(validate_distribution("normals", normals)):
            raise TypeError(
                f"normals must be a direction distribution, such as GGX(0.1), not {normals!r}"
            )
        operand = Operand("view", view, (3,))
        declare_parameter(self, operand, NONZERO)
        shares_view = isinstance(normals, GGXVisibleNormals) and any(
            x.name == "view" and x.shape and x.source is operand.source
            for x in get_own_operands(normals)
        )
        declare_options(self, _shares_view=shares_view and normals._is_built_in)
        self._set_components((normals,))
        set_operands(self, [*get_operands(self), *get_operands(normals)])
        vars(self)["draws"] = normals.draws

    def _set_components(self, components: tuple[Distribution, ...]) -> None:
        super()._set_components(components)
        options = (("normals", components[0]), ("_shares_view", self._shares_view))
        vars(self).update(normals=components[0], _options=options)

    def _get_unit_view(self) -> Vec3:
        owner: Value = self.normals if self._shares_view else self
        return Vec3(*owner.view.normalized())

    def _compute_sample(self, u: Point, with_density: bool) -> tuple[Point, Value]:
        view = self._get_unit_view()
        normal, density = draw_sample(self.normals, u.components, with_density)
        cos = normal.dot(view)
        mirror = normal * (2 * cos) - view
        # The reflection quadruples the error in the normal's length. A Newton step removes it.
        sample = clamp_direction(mirror * (1.5 - 0.5 * mirror.dot(mirror)))
        if not with_density:
            return sample, None
        opposite_density = evaluate_density_unguarded(self.normals, -normal, 0.0)
        return sample, (density + opposite_density) / (4 * abs(cos))

    def _evaluate_at_normals(
        self, evaluate: Callable[[Distribution, Point, float], Value], x: Point, tolerance: float
    ) -> tuple[Value, Value, Value]:
        """Return `evaluate` at the two normals that reflect `view` to `x`, and 4 |v · m|."""
        view = self._get_unit_view()
        total = Vec3(*(x.normalized() + view))
        # total · view is |total|² / 2 exactly. At grazing angles, rounding errors dominate it.
        squared_norm = total.dot(total)
        normal = total + view * (0.5 * squared_norm - total.dot(view))
        norm = np.sqrt(squared_norm)
        amplified = tolerance * np.fmin(4 / norm, _MAX_TOLERANCE_FACTOR)
        front, back = (evaluate(self.normals, m, amplified) for m in (normal, -normal))
        return front, back, 2 * norm

    def _compute_density(self, x: Point, tolerance: float) -> Value:
        front, back, jacobian = self._evaluate_at_normals(evaluate_density_unguarded, x, tolerance)
        return np.where(jacobian == 0, 0.0, (front + back) / jacobian)  # -view has no one normal.

    def _compute_log_density(self, x: Point, tolerance: float) -> Value:
        front, back, jacobian = self._evaluate_at_normals(
            evaluate_log_density_unguarded, x, tolerance
        )
        return np.where(jacobian == 0, -np.inf, np.logaddexp(front, back) - np.log(jacobian))
