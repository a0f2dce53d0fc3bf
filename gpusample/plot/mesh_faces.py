"""A mesh with a colour for each face, drawn by casting a ray through each pixel.

Matplotlib's 3D axes sort whole polygons by depth, which hides the wrong faces when their sizes
differ as they do in CAD meshes, and takes minutes for a million faces.
"""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from gpusample.estimate import Estimate
from gpusample.meshes.inputs import validate_face_selection
from gpusample.meshes.mesh import Mesh, validate_mesh
from gpusample.plot.globe import DEFAULT_VIEW, project
from gpusample.plot.inputs import Array, ArrayInput, get_or_create_axes, validate_real_array
from gpusample.plot.style import choose_color_scale, mask_empty_bins
from gpusample.util.arrays import asnumpy
from gpusample.util.validation import Count, validate_bool, validate_integer

_FIGURE_SIZE = (5.2, 4.2)
_MARGIN = 0.02  # of the picture's longer side
_CREASE_ANGLE = np.radians(25)
_OUTLINE_OPACITY = 0.7


class _Image(NamedTuple):
    """Arrays of shape (rows, columns, ...), with the bottom row first. A miss has face -1."""

    faces: Array
    normals: Array
    points: Array
    extent: tuple[float, float, float, float]


def _load_face_values(estimate: Estimate | ArrayInput, face_count: int) -> Array:
    value = estimate.value if isinstance(estimate, Estimate) else estimate
    values = asnumpy(validate_real_array("estimate", value)).astype(float)
    if values.shape != (face_count,):
        raise ValueError(
            f"estimate must have a value for each face, shape ({face_count},), not {values.shape}: "
            "score with at=hit.face in a Tally(mesh.face_count), and select one row of a batch"
        )
    return values


def _cast_rays(mesh: Mesh, view: tuple[float, float], resolution: int) -> _Image:
    projected = project(mesh.vertices[np.unique(mesh.faces[mesh.areas > 0])], view)
    lower, upper = projected.min(axis=0), projected.max(axis=0)
    margin = _MARGIN * (upper - lower)[:2].max()
    lower, upper = lower - margin, upper + margin
    pixel_size = (upper - lower)[:2].max() / resolution
    counts = np.maximum(np.round((upper - lower)[:2] / pixel_size), 1)
    x, y = (lower[i] + (np.arange(counts[i]) + 0.5) * pixel_size for i in range(2))
    right, up, forward = project(np.eye(3), view).T
    hit = mesh.intersect(x[:, None] * right + y[:, None, None] * up + upper[2] * forward, -forward)
    x_stop, y_stop = lower[:2] + counts * pixel_size
    extent = lower[0], x_stop, lower[1], y_stop
    return _Image(hit.face, np.asarray(hit.normal), np.asarray(hit.point), extent)


def _find_outlines(image: _Image) -> Array:
    """Return whether each pixel lies beside a silhouette or a crease."""
    is_outline = np.zeros(image.faces.shape, bool)
    for first, second in [(np.s_[:-1, :], np.s_[1:, :]), (np.s_[:, :-1], np.s_[:, 1:])]:
        normals, offsets = image.normals[first], image.points[second] - image.points[first]
        is_crease = abs(np.vecdot(normals, image.normals[second])) < np.cos(_CREASE_ANGLE)
        max_height = np.sin(_CREASE_ANGLE) * np.linalg.norm(offsets, axis=-1)
        is_silhouette = (image.faces[first] < 0) != (image.faces[second] < 0)
        is_outline[first] |= (
            is_crease | is_silhouette | (abs(np.vecdot(normals, offsets)) > max_height)
        )
    return is_outline


def _draw_layer(ax: Axes, image: _Image, brightness: Array | float, opacity: Array) -> None:
    rgba = np.stack(np.broadcast_arrays(*[brightness] * 3, opacity), axis=-1)
    ax.imshow(np.nan_to_num(rgba), origin="lower", extent=image.extent)


def mesh(
    mesh: Mesh,
    estimate: Estimate | ArrayInput | None = None,
    *,
    ax: Axes | None = None,
    per_area: bool = False,
    log: bool = False,
    faces: ArrayInput | None = None,
    view: tuple[float, float] = DEFAULT_VIEW,
    label: str | None = None,
    resolution: Count = 700,
) -> Axes:
    """Draw a mesh in orthographic projection, with each face coloured by its value.

    Colours are not shaded, so that they match the colour bar. Silhouettes and creases are outlined.
    A face with no finite value is grey. The axes' coordinates are those of `project`, so `paths`
    draws over the picture if it gets the same `ax` and `view`.

    Args:
        mesh: A `Mesh`.
        estimate: An `Estimate` or an array, of shape (face_count,). None draws only the shape.
        ax: Plain 2D axes.
        per_area: Whether to divide each value by its face's area, which turns hits into a flux.
        log: Whether the colour scale is logarithmic. A face whose value is 0 is then grey.
        faces: The faces to draw, as indices or a Boolean mask. Omit some to see inside.
        view: The viewer's elevation above the xy-plane and azimuth from +x, in radians.
        label: The colour bar's label.
        resolution: The number of pixels along the picture's longer side.
    """
    face_count = validate_mesh("mesh", mesh).face_count
    selection = (
        np.arange(face_count) if faces is None else validate_face_selection(faces, face_count)
    )
    if not (selection := selection[mesh.areas[selection] > 0]).size:
        raise ValueError("faces must select at least one face that has an area")
    per_area, log = validate_bool("per_area", per_area), validate_bool("log", log)
    values = None if estimate is None else _load_face_values(estimate, face_count)[selection]
    if values is not None:
        values = values / mesh.areas[selection] if per_area else values
        values = mask_empty_bins(values) if log else values
    visible = mesh if len(selection) == face_count else Mesh(mesh.vertices, mesh.faces[selection])
    image = _cast_rays(visible, view, validate_integer("resolution", resolution, 16))

    ax = get_or_create_axes(ax, _FIGURE_SIZE)
    light = project(np.eye(3), view) @ (-0.36, 0.48, 0.8)
    _draw_layer(ax, image, 0.62 + 0.33 * (image.normals @ light), image.faces >= 0)
    if values is not None:
        norm, colormap = choose_color_scale(values, log)
        norm.autoscale_None(np.ma.masked_invalid(values))  # Hidden faces count too.
        colors = ax.imshow(
            np.append(values, np.nan)[image.faces],
            cmap=colormap.with_extremes(bad="none"),
            norm=norm,
            origin="lower",
            extent=image.extent,
            interpolation_stage="rgba",
        )
        ax.figure.colorbar(colors, ax=ax, label=label or "")
    _draw_layer(ax, image, 0.0, _OUTLINE_OPACITY * _find_outlines(image))
    ax.set_axis_off()
    return ax
