"""The boxes that a tree is built from: one for each face, or several for a long, oblique face.

Such faces are common in CAD exports, and their whole boxes would overlap almost completely.
"""

from typing import NamedTuple

import numpy as np

from gpusample.meshes.surface import Surface
from gpusample.util.arrays import Floats, Indices

#: One more box must save this fraction of a face test for the average ray.
_MIN_GAIN = 5e-5
#: The additional boxes are at most this many, plus half the number of faces.
_BASE_BUDGET = 2**15


class FaceBoxes(NamedTuple):
    """Boxes, with corners of shape (boxes, 3). Those of a face together contain it."""

    faces: Indices
    lower: Floats
    upper: Floats


def compute_half_area(extents: Floats) -> Floats:
    """Return half the surface area of boxes, whose `extents` lie along the last axis."""
    x, y, z = extents.T
    half_area: Floats = x * (y + z) + y * z
    return half_area


def _count_boxes(surface: Surface, boxes: FaceBoxes) -> Floats:
    """Return about how many boxes each face should have.

    k boxes have 1/k of the whole box's area in all, down to about the face's projected areas.
    """
    box_areas = compute_half_area(boxes.upper - boxes.lower)
    projected_areas = (surface.areas * abs(surface.normals).sum(axis=1))[boxes.faces]
    with np.errstate(divide="ignore", invalid="ignore"):
        useful_counts = box_areas / (4 * projected_areas)
    min_gain = _MIN_GAIN * compute_half_area(np.ptp(surface.vertices, axis=0))
    while True:
        counts: Floats = np.floor(np.fmin(useful_counts, np.sqrt(box_areas / min_gain)))
        if counts.sum(where=counts > 1) <= _BASE_BUDGET + len(counts) // 2:
            return counts
        min_gain *= 2


def _clip_triangles(
    corners: Floats, axes: Indices, start: Floats, stop: Floats
) -> tuple[Floats, Floats]:
    """Return the bounds of each triangle (3, n, 3) between two planes across its axis."""
    edges = np.roll(corners, -1, axis=0) - corners
    first = corners[:, np.arange(len(axes)), axes]
    last = np.roll(first, -1, axis=0)
    # The ends of an edge that is parallel to the planes belong to the other two edges.
    is_used = (
        (np.maximum(first, last) >= start) & (np.minimum(first, last) <= stop) & (first != last)
    )
    lengths = np.where(is_used, last - first, np.nan)
    fractions = np.clip([(start - first) / lengths, (stop - first) / lengths], 0, 1)
    points = (corners + fractions[..., None] * edges).reshape(6, -1, 3)
    return np.fmin.reduce(points), np.fmax.reduce(points)


def _split_boxes(surface: Surface, boxes: FaceBoxes, counts: Floats) -> FaceBoxes:
    """Cut across each box's longest axis, at multiples of a power of two, so that cuts align."""
    indices, axes = np.arange(len(counts)), (boxes.upper - boxes.lower).argmax(axis=1)
    lower, upper = boxes.lower[indices, axes], boxes.upper[indices, axes]
    spacings = np.exp2(np.ceil(np.log2((upper - lower) / counts)))
    first_cells = np.floor(lower / spacings)
    cell_counts = (np.ceil(upper / spacings) - first_cells).astype(np.intp)
    owners = np.repeat(indices, cell_counts)
    cells = np.arange(len(owners)) + (first_cells - np.cumsum(cell_counts) + cell_counts)[owners]
    faces, spacings = boxes.faces[owners], spacings[owners]
    corners = surface.vertices[surface.faces[faces].T]
    bounds = _clip_triangles(corners, axes[owners], cells * spacings, (cells + 1) * spacings)
    return FaceBoxes(faces, *bounds)


def build_face_boxes(surface: Surface, faces: Indices) -> FaceBoxes:
    """Return boxes that contain `faces`, up to float64 rounding."""
    corners = surface.vertices.take(surface.faces[faces].T, axis=0)
    boxes = FaceBoxes(faces, corners.min(axis=0), corners.max(axis=0))
    del corners
    counts = _count_boxes(surface, boxes)
    if not (is_split := counts > 1).any():
        return boxes
    split_boxes = _split_boxes(
        surface, FaceBoxes._make(x[is_split] for x in boxes), counts[is_split]
    )
    pairs = zip(boxes, split_boxes, strict=True)
    return FaceBoxes._make(np.concatenate([whole[~is_split], split]) for whole, split in pairs)
