"""The partial derivatives of NumPy's smooth ufuncs, as functions of the result z and the inputs."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

type Derivative = Callable[..., ArrayLike]

_LN2, _LN10 = math.log(2), math.log(10)
_POWER: tuple[Derivative, ...] = (
    lambda z, x, y: np.where(y == 0, 0, y * x ** (y - 1.0)),
    lambda z, x, y: np.where(z == 0, 0, z * np.log(x + 0 * z)),
)

#: A real result of complex inputs changes by the real part of derivative · change.
DERIVATIVES: dict[np.ufunc, tuple[Derivative, ...]] = {
    np.add: (lambda z, x, y: 1, lambda z, x, y: 1),
    np.subtract: (lambda z, x, y: 1, lambda z, x, y: -1),
    np.multiply: (lambda z, x, y: y, lambda z, x, y: x),
    np.divide: (lambda z, x, y: 1 / y, lambda z, x, y: -z / y),
    np.power: _POWER,
    np.float_power: _POWER,
    np.hypot: (lambda z, x, y: np.where(z, x / z, 1), lambda z, x, y: np.where(z, y / z, 1)),
    np.arctan2: (
        lambda z, y, x: np.cos(z) / np.hypot(x, y),
        lambda z, y, x: -np.sin(z) / np.hypot(x, y),
    ),
    np.logaddexp: (lambda z, x, y: np.exp(x - z), lambda z, x, y: np.exp(y - z)),
    np.logaddexp2: (lambda z, x, y: np.exp2(x - z), lambda z, x, y: np.exp2(y - z)),
    np.positive: (lambda z, x: 1,),
    np.negative: (lambda z, x: -1,),
    np.conjugate: (lambda z, x: 1,),
    np.absolute: (lambda z, x: np.where(z, np.conj(x) / z, 1),),
    np.fabs: (lambda z, x: np.copysign(1, x),),
    np.reciprocal: (lambda z, x: -z * z,),
    np.square: (lambda z, x: 2 * x,),
    np.sqrt: (lambda z, x: 0.5 / z,),
    np.cbrt: (lambda z, x: 1 / (3 * z * z),),
    np.exp: (lambda z, x: z,),
    np.exp2: (lambda z, x: z * _LN2,),
    np.expm1: (lambda z, x: np.exp(x),),
    np.log: (lambda z, x: 1 / x,),
    np.log2: (lambda z, x: 1 / (x * _LN2),),
    np.log10: (lambda z, x: 1 / (x * _LN10),),
    np.log1p: (lambda z, x: 1 / (1 + x),),
    np.sin: (lambda z, x: np.cos(x),),
    np.cos: (lambda z, x: -np.sin(x),),
    np.tan: (lambda z, x: 1 + z * z,),
    np.arcsin: (lambda z, x: 1 / np.cos(z),),
    np.arccos: (lambda z, x: -1 / np.sin(z),),
    np.arctan: (lambda z, x: 1 / (1 + x * x),),
    np.sinh: (lambda z, x: np.cosh(x),),
    np.cosh: (lambda z, x: np.sinh(x),),
    np.tanh: (lambda z, x: np.cosh(x) ** -2,),
    np.arcsinh: (lambda z, x: 1 / np.cosh(z),),
    np.arccosh: (lambda z, x: 1 / np.sinh(z),),
    np.arctanh: (lambda z, x: 1 / (1 - x * x),),
    **dict.fromkeys((np.deg2rad, np.radians), (lambda z, x: math.pi / 180,)),
    **dict.fromkeys((np.rad2deg, np.degrees), (lambda z, x: 180 / math.pi,)),
}
