"""Plots of samples and estimates. They require matplotlib, which the `plot` extra installs.

Each function draws on `ax`, or on a new figure, and returns the axes. Arrays may come from any
library and device. Only the samples that are plotted are copied to the host.
"""

from importlib.util import find_spec

if find_spec("matplotlib") is None:
    raise ModuleNotFoundError(
        "gpusample.plot needs matplotlib: run pip install matplotlib, "
        'or pip install ".[plot]" in a clone of gpusample',
        name="matplotlib",
    )

from gpusample.plot.equal_area import density
from gpusample.plot.estimates import convergence, error
from gpusample.plot.globe import project, rotations, sphere
from gpusample.plot.mesh_faces import mesh
from gpusample.plot.rotation_histogram import rotation_angles
from gpusample.plot.tallies import tally
from gpusample.plot.walk_paths import paths

__all__ = [
    "convergence",
    "density",
    "error",
    "mesh",
    "paths",
    "project",
    "rotation_angles",
    "rotations",
    "sphere",
    "tally",
]
