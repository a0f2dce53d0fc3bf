"""Distributions: each is a pure map from uniforms, and its density."""

import re

from gpusample.distributions.axial import Axial, AxialTable
from gpusample.distributions.base import Distribution
from gpusample.distributions.bingham import Bingham, MatrixFisher
from gpusample.distributions.cosine import ConedCosine, CosineHemisphere, PowerCosine
from gpusample.distributions.directions import AxialLaw, DirectionLaw
from gpusample.distributions.discrete import Discrete
from gpusample.distributions.environment_map import EnvironmentMap
from gpusample.distributions.ggx import GGX, GGXVisibleNormals
from gpusample.distributions.heat_kernel import IsotropicGaussianRotation
from gpusample.distributions.kent import Kent
from gpusample.distributions.lobes import HenyeyGreenstein, VonMisesFisher
from gpusample.distributions.mixture import Mixture
from gpusample.distributions.polar import Polar
from gpusample.distributions.positions import UniformBall, UniformDisk
from gpusample.distributions.rayleigh import Rayleigh
from gpusample.distributions.reflected import Reflected
from gpusample.distributions.rotation import RotationLaw, UniformRotation
from gpusample.distributions.scalars import Exponential, Normal, Uniform
from gpusample.distributions.spherical_polygons import SphericalRectangle, SphericalTriangle
from gpusample.distributions.surface import SurfacePoint, UniformSurface
from gpusample.distributions.tabulated import Tabulated
from gpusample.distributions.uniform import UniformCone, UniformHemisphere, UniformSphere, UnitCube

__all__ = [
    "DISTRIBUTIONS",
    "GGX",
    "Axial",
    "AxialLaw",
    "Bingham",
    "ConedCosine",
    "CosineHemisphere",
    "DirectionLaw",
    "Discrete",
    "Distribution",
    "EnvironmentMap",
    "Exponential",
    "GGXVisibleNormals",
    "HenyeyGreenstein",
    "IsotropicGaussianRotation",
    "Kent",
    "MatrixFisher",
    "Mixture",
    "Normal",
    "Polar",
    "PowerCosine",
    "Rayleigh",
    "Reflected",
    "RotationLaw",
    "SphericalRectangle",
    "SphericalTriangle",
    "SurfacePoint",
    "Tabulated",
    "Uniform",
    "UniformBall",
    "UniformCone",
    "UniformDisk",
    "UniformHemisphere",
    "UniformRotation",
    "UniformSphere",
    "UniformSurface",
    "UnitCube",
    "VonMisesFisher",
]

#: The built-in distribution classes, by name in kebab case.
DISTRIBUTIONS: dict[str, type[Distribution]] = {
    re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "-", cls.__name__).lower(): cls
    for cls in (
        UniformSphere,
        UniformHemisphere,
        CosineHemisphere,
        PowerCosine,
        ConedCosine,
        UniformCone,
        VonMisesFisher,
        HenyeyGreenstein,
        GGX,
        GGXVisibleNormals,
        SphericalRectangle,
        SphericalTriangle,
        Reflected,
        Rayleigh,
        Kent,
        Bingham,
        Axial,
        AxialTable,
        Mixture,
        UniformRotation,
        IsotropicGaussianRotation,
        MatrixFisher,
        UnitCube,
        Uniform,
        Exponential,
        Normal,
        Discrete,
        Tabulated,
        UniformDisk,
        UniformBall,
    )
}
