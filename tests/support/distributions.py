"""Distributions that many tests and benchmarks use."""

import numpy as np

import gpusample as gs


class WideCube(gs.UnitCube):
    """Its samples are k wide in the kernel too. `UnitCube` itself is drawn as one long row."""


def build_distributions(axis=None):
    """Return one instance of each built-in distribution and form, by name."""
    options = {"axis": axis}
    directions = {
        "hemisphere": gs.UniformHemisphere(**options),
        "cosine": gs.CosineHemisphere(**options),
        "cosine by sum": gs.CosineHemisphere(method="sum", **options),
        "power cosine": gs.PowerCosine(17.3, **options),
        "coned cosine": gs.ConedCosine(0.7, **options),
        "cone": gs.UniformCone(0.37, **options),
        "von Mises-Fisher": gs.VonMisesFisher(11.0, **options),
        "Henyey-Greenstein": gs.HenyeyGreenstein(0.63, **options),
        "GGX": gs.GGX(0.27, **options),
        "axial": gs.Axial(lambda theta: 1 + np.cos(theta) ** 2, **options),
        "mixture": gs.Mixture(
            [gs.CosineHemisphere(**options), gs.UniformCone(0.1, **options)], [3, 1]
        ),
    }
    if axis is not None:
        return directions
    return {"sphere": gs.UniformSphere(), **directions} | {
        "rotation": gs.UniformRotation(),
        "rotation matrix": gs.UniformRotation(form="matrix"),
        "small rotation": gs.UniformRotation(max_angle=0.6),
        "unit cube": gs.UnitCube(5),
    }


def build_rendering_distributions():
    """Return those of docs/rendering.md, by name. They are too slow to compile for every suite."""
    view = (0.3, -1, 0.5)
    visible_normals = gs.GGXVisibleNormals(0.2, view, alpha_y=0.5, axis=(0, -1, 1))
    return {
        "environment map": gs.EnvironmentMap(np.arange(45, dtype=np.float32).reshape(3, 5, 3)),
        "anisotropic GGX": gs.GGX(0.2, alpha_y=0.5, tangent=(1, 1, 0)),
        "reflected visible normals": gs.Reflected(visible_normals, view),
        "rectangle": gs.SphericalRectangle((-1, 0, 1), (2, 0, 0), (0, 1, 1)),
    }


def build_walk_distributions():
    """Return the distributions of scalars and positions, with each storage of entries, by name."""
    x = np.geomspace(0.5, 3, 100)
    return {
        "uniform": gs.Uniform(-0.3, 1.7),
        "exponential": gs.Exponential(0.3),
        "normal": gs.Normal(0.5, 0.7),
        "discrete": gs.Discrete([0, 1, 0, 3, 2, 0]),
        "discrete table": gs.Discrete(np.arange(40) % 3),
        "tabulated": gs.Tabulated([-1, 0, 0, 0.5, 1, 2], [0, 2, 1, 0, 0, 3]),
        "tabulated table": gs.Tabulated(x, 1 / x),
        "disk": gs.UniformDisk(1.5),
        "ball": gs.UniformBall(1.5),
    }


class IgnoresNaN(gs.AxialLaw):
    """A user's distribution whose formulas turn any parameter value into a plausible number."""

    def __init__(self, height):
        self.parameter("height", height, above=0, at_most=2)
        super().__init__()

    def inverse(self, u):
        return gs.Polar(versine=u * np.fmin(np.fmax(self.height, 0.1), 2))

    def profile(self, angle):
        return 1 / (2 * np.pi * np.fmin(np.fmax(self.height, 0.1), 2))


class Linear(gs.AxialLaw):
    """Density (1 + b cos θ) / 4π."""

    def __init__(self, b, axis=None):
        self.parameter("b", b, at_least=-1, at_most=1)
        super().__init__(axis=axis)

    def inverse(self, u):
        root = np.sqrt((1 + self.b) ** 2 - 4 * self.b * u)
        return gs.Polar(versine=4 * u / (1 + self.b + root))

    def profile(self, angle):
        return (1 + self.b * angle.cos) / (4 * np.pi)
