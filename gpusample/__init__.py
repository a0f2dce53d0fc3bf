"""Random 3D directions and rotations, Monte Carlo integrals and random walks, on GPUs and CPUs."""

from gpusample.array_ops.fresnel import fresnel_reflectance
from gpusample.array_ops.grids import make_rotation_grid, make_sphere_grid
from gpusample.array_ops.rotations import compose, rotate, slerp
from gpusample.backends.base import DeviceError
from gpusample.distributions import (
    GGX,
    Axial,
    AxialLaw,
    Bingham,
    ConedCosine,
    CosineHemisphere,
    DirectionLaw,
    Discrete,
    Distribution,
    EnvironmentMap,
    Exponential,
    GGXVisibleNormals,
    HenyeyGreenstein,
    IsotropicGaussianRotation,
    Kent,
    MatrixFisher,
    Mixture,
    Normal,
    Polar,
    PowerCosine,
    Rayleigh,
    Reflected,
    RotationLaw,
    SphericalRectangle,
    SphericalTriangle,
    SurfacePoint,
    Tabulated,
    Uniform,
    UniformBall,
    UniformCone,
    UniformDisk,
    UniformHemisphere,
    UniformRotation,
    UniformSphere,
    UniformSurface,
    UnitCube,
    VonMisesFisher,
)
from gpusample.estimate import Estimate
from gpusample.geometry.matrices import Matrix
from gpusample.geometry.vectors import Point, Quat, Vec3
from gpusample.kernel.table import Table
from gpusample.meshes.mesh import Mesh
from gpusample.sampler import Sampler
from gpusample.tools.cuda_export import cuda_source
from gpusample.tools.goodness_of_fit import CheckResult, check
from gpusample.util.arrays import asnumpy
from gpusample.walks.tally import Tally

__version__ = "0.1.0"

__all__ = [
    "GGX",
    "Axial",
    "AxialLaw",
    "Bingham",
    "CheckResult",
    "ConedCosine",
    "CosineHemisphere",
    "DeviceError",
    "DirectionLaw",
    "Discrete",
    "Distribution",
    "EnvironmentMap",
    "Estimate",
    "Exponential",
    "GGXVisibleNormals",
    "HenyeyGreenstein",
    "IsotropicGaussianRotation",
    "Kent",
    "Matrix",
    "MatrixFisher",
    "Mesh",
    "Mixture",
    "Normal",
    "Point",
    "Polar",
    "PowerCosine",
    "Quat",
    "Rayleigh",
    "Reflected",
    "RotationLaw",
    "Sampler",
    "SphericalRectangle",
    "SphericalTriangle",
    "SurfacePoint",
    "Table",
    "Tabulated",
    "Tally",
    "Uniform",
    "UniformBall",
    "UniformCone",
    "UniformDisk",
    "UniformHemisphere",
    "UniformRotation",
    "UniformSphere",
    "UniformSurface",
    "UnitCube",
    "Vec3",
    "VonMisesFisher",
    "asnumpy",
    "check",
    "compose",
    "cuda_source",
    "fresnel_reflectance",
    "make_rotation_grid",
    "make_sphere_grid",
    "rotate",
    "slerp",
]
