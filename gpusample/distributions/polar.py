"""The angle between a direction and a distribution's axis."""

from functools import cached_property

import numpy as np

from gpusample.compiler.numerics import sincos_turns
from gpusample.compiler.ops import Value


class Polar:
    """A polar angle θ, in whichever forms a formula needs.

    Pass at least one of `theta`, `cos`, `versine` (1 - cos θ) or `log_cos`, and any others that
    you know more precisely than they could be derived; also `sin` and `vercosine` (1 + cos θ).
    For a narrow lobe pass `versine` or `theta`: cos θ rounds to 1 near the axis.
    """

    _FORMS = frozenset({"theta", "cos", "sin", "versine", "vercosine", "log_cos"})

    def __init__(self, **forms: Value) -> None:
        if not forms.keys() <= self._FORMS or not forms.keys() - {"sin", "vercosine"}:
            raise TypeError(
                "Polar takes at least one of theta, cos, versine and log_cos, and may add sin and "
                f"vercosine, not {', '.join(forms) or 'nothing'}"
            )
        self._provided_forms = forms.keys()
        vars(self).update(forms)

    @cached_property
    def _half_angle_sincos(self) -> tuple[Value, Value]:
        return sincos_turns(self.theta * (1 / (4 * np.pi)))

    @cached_property
    def theta(self) -> Value:
        return np.arctan2(self.sin, self.cos)

    @cached_property
    def cos(self) -> Value:
        return np.exp(self.log_cos) if "log_cos" in self._provided_forms else 1 - self.versine

    @cached_property
    def sin(self) -> Value:
        if "theta" in self._provided_forms:
            return 2 * self._half_angle_sincos[0] * self._half_angle_sincos[1]
        return np.sqrt(np.maximum(self.versine * self.vercosine, 0))

    @cached_property
    def versine(self) -> Value:
        if "theta" in self._provided_forms:
            return 2 * self._half_angle_sincos[0] * self._half_angle_sincos[0]
        if "log_cos" in self._provided_forms:
            return -np.expm1(self.log_cos)
        return self._subtract_from_one(self.cos)

    @cached_property
    def vercosine(self) -> Value:
        if "theta" in self._provided_forms:
            return 2 * self._half_angle_sincos[1] * self._half_angle_sincos[1]
        return (
            self._subtract_from_one(-self.cos)
            if "cos" in self._provided_forms
            else 2 - self.versine
        )

    @cached_property
    def log_cos(self) -> Value:
        # Near the horizon, the rounding of 1 - cos θ would dominate cos θ.
        near_axis = np.log1p(-np.minimum(self.versine, 0.5))
        return np.where(self.versine < 0.5, near_axis, np.log(np.maximum(self.cos, 0)))

    def _subtract_from_one(self, cos: Value) -> Value:
        if "sin" not in self._provided_forms:
            return 1 - cos
        return np.where(cos > 0, self.sin * self.sin / (1 + abs(cos)), 1 - cos)
