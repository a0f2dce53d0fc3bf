"""The pixels of `plot.mesh`."""

import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose, assert_array_equal

import gpusample as gs
from gpusample import plot

#: A large floor, and a small face above one of its corners that hides part of it.
MESH = gs.Mesh(
    [(0, 0, 0), (8, 0, 0), (0, 8, 0), (0, 0, 0.01), (2, 0, 0.01), (0, 2, 0.01)],
    [(0, 0, 1), (0, 1, 2), (3, 4, 5)],
)
PROBES = [(0.5, 0.5, 0.01), (3, 3, 0), (5, 5, 0)]


def read_values(ax, view):
    """Return the values that are drawn at `PROBES`, with NaN where there is none."""
    image = ax.images[1]
    left, right, bottom, top = image.get_extent()
    x, y, _ = plot.project(PROBES, view).T
    row_count, column_count = image.get_array().shape
    rows = np.clip((y - bottom) / (top - bottom) * row_count, 0, row_count - 1)
    columns = (x - left) / (right - left) * column_count
    return image.get_array().filled(np.nan)[rows.astype(int), columns.astype(int)]


@pytest.mark.parametrize(
    ("view", "options", "expected"),
    [
        ((0.9, 0.6), {}, [6, 16, np.nan]),
        ((0.9, 3.5), {}, [6, 16, np.nan]),
        ((-0.9, 0.6), {}, [16, 16, np.nan]),
        ((0.9, 0.6), {"faces": [0, 1]}, [16, 16, np.nan]),
        ((0.9, 0.6), {"per_area": True, "log": True}, [3, 0.5, np.nan]),
    ],
)
def test_nearest_face_has_its_value(view, options, expected):
    ax = plot.mesh(MESH, [99, 16, 6], view=view, resolution=100, **options)
    assert_array_equal(read_values(ax, view), expected)
    assert ax.images[1].norm.vmax == np.nanmax(expected)
    ax.figure.canvas.draw()


def test_estimate_of_a_tiny_distant_mesh():
    mesh = gs.Mesh(
        np.array(trimesh.creation.box().vertices) * 1e-7 + 0.1, trimesh.creation.box().faces
    )
    estimate = gs.Sampler(1, device="cpu").histogram(
        lambda s: s.face, gs.UniformSurface(mesh), 10**4, bins=12
    )
    ax = plot.mesh(mesh, estimate, per_area=True, label="flux", resolution=60)
    values = ax.images[1].get_array()
    assert_allclose(values.compressed(), 1 / 6e-14, rtol=0.2)
    assert len(np.unique(values.compressed())) == 6
    assert ax.figure.axes[1].get_ylabel() == "flux"


def test_shape_alone_has_no_colour_bar():
    assert len(plot.mesh(MESH, resolution=20).figure.axes) == 1


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((trimesh.creation.box(),), {}, TypeError, "must be a gpusample.Mesh"),
        ((MESH, np.ones((2, 3))), {}, ValueError, r"shape \(3,\), not \(2, 3\)"),
        ((MESH, {"hits": 1}), {}, TypeError, "estimate must be an array"),
        ((MESH, [1, 1, -1]), {"log": True}, ValueError, "pass log=False"),
        ((MESH,), {"faces": [0]}, ValueError, "at least one face that has an area"),
    ],
)
def test_invalid_arguments_raise(arguments, options, error, message):
    with pytest.raises(error, match=message):
        plot.mesh(*arguments, **options)
