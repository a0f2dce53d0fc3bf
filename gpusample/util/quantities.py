"""Masks and physical units, which a conversion to a plain array would discard.

NumPy's masked arrays and the quantities of astropy and pint are recognised by their attributes,
so that none of them is imported.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

_PLAIN_TYPES = frozenset({float, int, bool, np.float64, np.float32, np.ndarray})
_NO_UNIT = ("", "dimensionless")


def _get_unit(value: object) -> str | None:
    """Return the name of a quantity's unit, or None if `value` is not a quantity."""
    unit = getattr(value, "unit", None)
    if unit is None:
        unit = getattr(value, "units", None)
    # A data frame exposes a column named "unit" as an attribute too.
    return None if unit is None or hasattr(unit, "shape") else str(unit)


def _get_magnitude(quantity: object) -> object:
    return getattr(quantity, "magnitude" if hasattr(quantity, "magnitude") else "value", quantity)


def _reject_mask(name: str, value: object) -> None:
    mask = getattr(value, "mask", None)
    if isinstance(mask, np.ndarray | np.bool_) and mask.dtype == bool and mask.any():
        raise ValueError(
            f"{name} has masked entries ({mask.sum()} of {mask.size}), and the mask would be "
            "ignored: pass .filled(...) or .compressed()"
        )


def _strip_quantities(
    name: str, value: object, convert: Callable[[str, Any, str], object]
) -> object:
    """Replace each quantity in nested lists by its magnitude, or by `convert` if it has a unit."""
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, tuple | list):
        if _PLAIN_TYPES.issuperset(map(type, value)):
            return value
        return [_strip_quantities(name, item, convert) for item in value]
    _reject_mask(name, value)
    if (unit := _get_unit(value)) is None:
        return value
    return _get_magnitude(value) if unit in _NO_UNIT else convert(name, value, unit)


def _reject_unit(name: str, quantity: object, unit: str) -> None:
    raise TypeError(
        f"{name} has the unit {unit!r}, which would be ignored: pass plain numbers, such as "
        "astropy's .to_value(unit) or pint's .m_as(unit)"
    )


def _convert_angle(name: str, quantity: Any, unit: str) -> object:
    try:
        if hasattr(quantity, "to_value"):
            return quantity.to_value("rad")
        return _get_magnitude(quantity.to("rad"))
    except (AttributeError, TypeError, ValueError) as error:
        raise TypeError(
            f"{name} has the unit {unit!r}, which cannot be converted to radians: pass an angle, "
            "or plain numbers in radians"
        ) from error


def strip_units(name: str, value: object) -> Any:
    """Return `value` as plain numbers. Raise if it has masked entries or a unit."""
    return _strip_quantities(name, value, _reject_unit)


def convert_to_radians(name: str, value: object) -> Any:
    """Return an angle as plain numbers in radians. Numbers with no unit are unchanged."""
    return _strip_quantities(name, value, _convert_angle)


def reject_mask_or_units(name: str, value: object) -> None:
    """Raise ValueError for masked entries and TypeError for a unit, in nested lists too.

    A scaled dimensionless unit, such as percent, is rejected as well: its scale would be lost.
    """
    strip_units(name, value)
