"""Deterministic, evenly spread directions and rotations: Fibonacci and super-Fibonacci points.

Each point is a formula of its index. An angle is a multiple of an irrational number modulo one
turn, which is computed in fixed point: in floating point, late indices would lose every digit.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpusample.array_ops.rotations import ROTATION_FORMS
from gpusample.backends.registry import open_backend, validate_device
from gpusample.compiler.dtypes import IR_DTYPES, DType
from gpusample.compiler.numerics import sincos_uniform
from gpusample.compiler.ops import Value
from gpusample.geometry.quaternions import convert_to_matrix, pack_quaternion
from gpusample.geometry.vectors import Quat
from gpusample.kernel.formula import Formula, Inputs, SampleContext, get_cached_formula
from gpusample.kernel.signature import InputRole, InputSpec, SampleRange
from gpusample.util.validation import (
    Count,
    validate_bool,
    validate_choice,
    validate_float_dtype,
    validate_integer,
)

#: Takes a uint64 index, the uint64 point count, the float dtype, then any options.
type _PointFunction = Callable[..., Sequence[Value]]

#: 2 - φ, for the golden ratio φ.
_GOLDEN_ANGLE_TURNS = Fraction("0.3819660112501051517954131656343618822797")
_SQRT_2 = Fraction("1.4142135623730950488016887242096980785697")
#: The positive root of ψ⁴ = ψ + 4 (Alexa, "Super-Fibonacci Spirals", 2022).
_PSI = Fraction("1.5337511687552042881180414132822268367097")
#: The bits of a fixed-point constant beyond the first 64.
_EXTRA_BITS = 28
#: An odd number below 2n, times the extra bits, must fit in 64 bits.
_MAX_POINT_COUNT = 2 ** (63 - _EXTRA_BITS)


def _compute_sincos(multiple: Value, turns: Fraction, dtype: np.dtype[Any]) -> tuple[Value, Value]:
    """Return sin and cos of 2π · `multiple` · `turns`. uint64 wraps at exactly one turn."""
    high, low = divmod(round(turns * 2 ** (64 + _EXTRA_BITS)), 2**_EXTRA_BITS)
    phase = multiple * high + (multiple * low >> _EXTRA_BITS)
    if dtype == np.float32:  # A GPU converts 32-bit integers faster.
        return sincos_uniform((phase >> 32).astype(np.uint32).astype(dtype) * 2.0**-32)
    return sincos_uniform(phase.astype(dtype) * 2.0**-64)


def _compute_fractions(index: Value, count: Value, dtype: np.dtype[Any]) -> tuple[Value, Value]:
    """Return t = (index + 1/2) / count, and 1 - t without cancellation."""
    odd, total = index * 2 + 1, count * 2
    step = (1 / total.astype(np.float64)).astype(dtype)
    return odd.astype(dtype) * step, (total - odd).astype(dtype) * step


def _compute_sphere_point(index: Value, count: Value, dtype: np.dtype[Any]) -> Sequence[Value]:
    t, complement = _compute_fractions(index, count, dtype)
    radius = np.fmin(2 * np.sqrt(t * complement), 1)
    sin, cos = _compute_sincos(index, _GOLDEN_ANGLE_TURNS, dtype)
    return radius * cos, radius * sin, np.fmax(np.fmin(complement - t, 1), -1)


def _compute_rotation_point(
    index: Value, count: Value, dtype: np.dtype[Any], form: str, scalar_first: bool
) -> Sequence[Value]:
    first, second = (np.sqrt(np.fmin(x, 1)) for x in _compute_fractions(index, count, dtype))
    (sin_alpha, cos_alpha), (sin_beta, cos_beta) = (
        _compute_sincos(index * 2 + 1, 1 / (2 * period), dtype) for period in (_SQRT_2, _PSI)
    )
    q = Quat(first * sin_alpha, first * cos_alpha, second * sin_beta, second * cos_beta)
    return convert_to_matrix(q) if form == "matrix" else pack_quaternion(q, scalar_first)


def _fill_grid(
    compute_point: _PointFunction,
    options: tuple[object, ...],
    event_shape: tuple[int, ...],
    n: Count,
    device: str,
    dtype: DTypeLike,
    first_index: int = 0,
) -> Any:
    """Return the points from `first_index` to the end of a grid of `n`."""
    count, float_dtype = validate_integer("n", n), validate_float_dtype(dtype)
    if count > _MAX_POINT_COUNT:
        raise ValueError(f"n must be at most {_MAX_POINT_COUNT:,}, not {n!r}")
    backend, ir_dtype = open_backend(validate_device(device)), IR_DTYPES[float_dtype]

    def compute_outputs(context: SampleContext, inputs: Inputs) -> Sequence[Value]:
        return compute_point(context.index, inputs[0][0], float_dtype, *options)

    count_spec = InputSpec(InputRole.SCALAR, DType.UINT64, 1)
    formula = get_cached_formula(
        (compute_point, options, ir_dtype),
        lambda: Formula(compute_outputs, (count_spec,), ir_dtype, ir_dtype),
    )
    with backend.use_device(()):
        out = backend.empty((count - first_index, *event_shape), float_dtype)
        if out.size:
            sample_range = SampleRange(0, 0, first_index, count - first_index)
            backend.bind(formula, [(np.uint64(count),)]).fill(sample_range, out)
    return out


def make_sphere_grid(n: Count, *, device: str = "auto", dtype: DTypeLike = "float64") -> Any:
    """Return `n` evenly spread directions, the Fibonacci points: an array of shape (n, 3).

    Point i has z = 1 - (2i + 1) / n, and its azimuth is i times the golden angle. Each stands for
    a solid angle of 4π / n, and no direction is farther than about 2.7 / √n rad from a point.

    Args:
        n: The number of points.
        device, dtype: As in `Sampler`.
    """
    return _fill_grid(_compute_sphere_point, (), (3,), n, device, dtype)


def make_rotation_grid(
    n: Count,
    *,
    form: str = "quaternion",
    scalar_first: bool = True,
    device: str = "auto",
    dtype: DTypeLike = "float64",
) -> Any:
    """Return `n` evenly spread rotations, the super-Fibonacci points: shape (n, 4) or (n, 3, 3).

    With s = i + 1/2, t = s / n, α = 2π s / √2, β = 2π s / ψ and ψ⁴ = ψ + 4, point i is
    (w, x, y, z) = (√t sin α, √t cos α, √(1-t) sin β, √(1-t) cos β).

    Args:
        n: The number of rotations.
        form: "quaternion", or "matrix" for the R that rotates v to R @ v.
        scalar_first: Quaternions hold (w, x, y, z). If False, they hold (x, y, z, w).
        device, dtype: As in `Sampler`.
    """
    form = validate_choice("form", form, ROTATION_FORMS)
    options = (form, validate_bool("scalar_first", scalar_first))
    event_shape = (3, 3) if form == "matrix" else (4,)
    return _fill_grid(_compute_rotation_point, options, event_shape, n, device, dtype)
