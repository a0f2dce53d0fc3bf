"""NumPy and SciPy."""

import math

import numpy as np
from scipy import stats
from scipy.spatial.transform import Rotation
from scipy.stats import sampling

from benchmarks.peers.formulas import compute_components, count_draws

_CHUNK_SIZE = 2**15


def make_numpy_sampler(name, n, dtype):
    rng = np.random.Generator(np.random.SFC64(1))
    if name == "unit cube":
        return lambda: rng.random((n, 5), dtype)
    return lambda: np.stack(
        compute_components(np, name, rng.random((count_draws(name), n), dtype)), -1
    )


def make_scipy_sampler(name, n, dtype):
    if dtype != "float64":
        return None
    rng = np.random.default_rng(1)
    sphere = stats.uniform_direction(3, seed=rng)
    if name == "small rotation":

        class Angle:
            def pdf(self, angle):
                return 1 - math.cos(angle)

        angles = sampling.NumericalInversePolynomial(Angle(), domain=(0, 0.6), center=0.5)
        return lambda: Rotation.from_rotvec(sphere.rvs(n) * angles.rvs(n, rng)[:, None]).as_quat(
            scalar_first=True
        )
    fisher = stats.vonmises_fisher([0, 0, 1], 11, rng)
    return {
        "sphere": lambda: sphere.rvs(n),
        "von Mises-Fisher": lambda: fisher.rvs(n),
        "rotation": lambda: Rotation.random(n, rng=rng).as_quat(),
        "rotation matrix": lambda: Rotation.random(n, rng=rng).as_matrix(),
    }.get(name)


class _LazyUniforms(dict):
    def __init__(self, rng, count, dtype):
        self.draw = lambda: rng.random(count, dtype)

    def __missing__(self, index):
        return self.setdefault(index, self.draw())


def make_numpy_integrator(f, name, n, dtype):
    """Integrate in cache-sized chunks, drawing only the uniforms that `f(xp, name, u)` reads."""
    rng = np.random.Generator(np.random.SFC64(1))

    def compute_mean():
        total = 0.0
        for offset in range(0, n, _CHUNK_SIZE):
            uniforms = _LazyUniforms(rng, min(_CHUNK_SIZE, n - offset), dtype)
            total += float(f(np, name, uniforms).sum())
        return total / n

    return compute_mean
