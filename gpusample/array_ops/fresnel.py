"""Fresnel reflectance, for traced values and for arrays on any device."""

import numpy as np

from gpusample.array_ops.constraints import Interval, replace_invalid
from gpusample.array_ops.elementwise import apply_elementwise
from gpusample.compiler.ops import Value
from gpusample.geometry.interfaces import compute_reflectance
from gpusample.kernel.operands import Operand, choose_float_dtype

#: The ranges of `cos_incident`, with a margin for a dot product's rounding error, and of `eta`.
_INTERVALS = (Interval(-1.001, 1.001, True, True), Interval(0.0, np.inf, False, False))


@np.errstate(all="ignore")
def _compute_guarded(inputs: list[tuple[Value, ...]]) -> tuple[Value]:
    cos_incident, eta = inputs
    is_valid = _INTERVALS[0].contains(cos_incident) & _INTERVALS[1].contains(eta)
    return (replace_invalid(compute_reflectance(*cos_incident, *eta), is_valid),)


def fresnel_reflectance(cos_incident: object, eta: object) -> Value:
    """Return the fraction of unpolarized light that a boundary between dielectrics reflects.

    It is 1 under total internal reflection. The arguments broadcast, and the result is on their
    device. A value that is out of range raises a ValueError, and gives NaN if it is traced.

    Args:
        cos_incident: The cosine of the angle between the ray and the normal. Its sign is ignored.
        eta: The far side's refractive index over the near side's, above 0.
    """
    operands = [Operand("cos_incident", cos_incident), Operand("eta", eta)]
    for operand, interval in zip(operands, _INTERVALS, strict=True):
        if operand.needs_validation:
            interval.validate(operand)
    arrays = [x for x in operands if x.shape]
    if any(x.is_traced for x in operands):
        return _compute_guarded([x.get_traced_components() for x in operands])[0]
    if not arrays:
        return np.float64(_compute_guarded([x.components for x in operands])[0])
    dtype = choose_float_dtype(arrays)
    return apply_elementwise(_compute_guarded, _compute_guarded, operands, (), dtype, dtype)
