"""Cases and reference values for the distributions that invert tables of quantiles."""

import itertools

import numpy as np
from scipy import integrate

import gpusample as gs

#: The documented bound on the error of each CDF.
CDF_TOLERANCES = {np.float32: 1e-6, np.float64: 1e-8}
#: It has no symmetry, and a negative determinant.
MATRIX = np.array([[1.0, 6, 2], [7, -2, 3], [-1, 2, 4]])
MEAN = np.array([0.1, -0.7, 0.5, 0.5])


def build_directional_distributions():
    """Return one instance of each, by name."""
    return {
        "Rayleigh": gs.Rayleigh(axis=(1, -2, 2)),
        "phase table": gs.Axial.from_table([3, 2, 2, 1, 0.2], [1, 2, 0, 0, 5]),
        "Kent": gs.Kent(20, 7, axis=(1, -2, 2), tangent=(0, 1, 0)),
        "Bingham": gs.Bingham(MATRIX + MATRIX.T),
        "isotropic Gaussian": gs.IsotropicGaussianRotation(0.9, mean=MEAN, scalar_first=False),
        "matrix Fisher": gs.MatrixFisher(MATRIX, form="matrix"),
    }


def build_probabilities(dtype):
    """Return uniforms that include both ends of the sampler's range."""
    ends = [2.0**-32, 1e-5, 0.007, 0.985, 0.9995, 1 - 1e-5, 1 - np.finfo(dtype).eps / 2]
    return np.sort([0, *ends, 0.13, 0.37, 0.5, 0.81, 1]).astype(dtype)


def compute_cdf(density, x, low, high, peak=0.0):
    """Return the CDF of an unnormalised density at each `x`, by SciPy's adaptive quadrature."""
    steps = np.outer([-1, 1], 3.0 ** -np.arange(16)).ravel()
    x = np.clip(x, low, high)
    edges = np.unique([low, high, *x, *np.clip(peak + steps, low, high)])
    masses = [
        integrate.quad(density, a, b, epsabs=0, epsrel=1e-10, full_output=True)[0]
        for a, b in itertools.pairwise(edges)
    ]
    cumulative = np.cumsum([0, *masses])
    return cumulative[np.searchsorted(edges, x)] / cumulative[-1]
