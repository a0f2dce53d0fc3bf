"""The centre, range, cells and colour scale of an equal-area map, chosen from its data."""

import numpy as np
from matplotlib.colors import LogNorm, Normalize

from gpusample.plot.cell_means import CellGrid, compute_chords, count_samples
from gpusample.plot.inputs import Array
from gpusample.util.validation import Count

_SAMPLES_PER_CELL = 400  # for a relative noise of 5%
_SPARSE_BINS = 64  # the default if most cells would hold few samples, or none
_BULK_FRACTION = 0.99  # of the samples, which a map always includes
_MAX_LOG_RANGE = 1e8
PLUS_Z = np.array([0.0, 0.0, 1.0])


def choose_center(directions: Array) -> Array:
    """Return +z, or the mean direction if the map is then less than half as wide."""
    total = directions.sum(axis=0)
    mean = total / (np.linalg.norm(total) or 1)
    mean_radius, z_radius = (
        np.quantile(compute_chords(directions, x), _BULK_FRACTION) for x in (mean, PLUS_Z)
    )
    return np.asarray(mean if total.any() and 0 < mean_radius < z_radius / 2 else PLUS_Z)


def get_reference_index(center: Array) -> int:
    """Return the index of the coordinate axis towards which the azimuth is 0."""
    return 0 if abs(center[0]) < 0.9 else 1


def _build_frame(center: Array) -> Array:
    """Return a matrix whose rows are the map's right, its up and `center`: the identity for +z."""
    up = np.cross(center, np.eye(3)[get_reference_index(center)])
    up /= np.linalg.norm(up)
    return np.stack([np.cross(up, center), up, center])


def _choose_rim_radius(chords: Array) -> float:
    """Return the largest chord, unless a sparse tail would shrink a lobe about the centre."""
    median, bulk, largest = np.quantile(chords, [0.5, _BULK_FRACTION, 1])
    is_small_lobe = median < 0.15 * largest and median < 0.5 * bulk
    return float(min(1.25 * bulk, largest) if is_small_lobe else largest) or 2.0


def _choose_bin_count(radii: Array) -> int:
    """Choose the cells per side to suit the densest region of these `radii` in the unit disc."""
    # Samples that cover a fraction s of the disc evenly have a median r² of s / 2.
    coverage = np.clip(2 * np.median(radii) ** 2, 0.01, 1) if len(radii) else 1
    return 2 * int(np.clip(np.sqrt(len(radii) / coverage / _SAMPLES_PER_CELL), 20, 128) / 2)


def choose_grid(
    directions: Array, center: Array, max_angle: float | None, bins: Count | None
) -> CellGrid:
    chords = compute_chords(directions, center)
    radius = _choose_rim_radius(chords) if max_angle is None else 2 * np.sin(float(max_angle) / 2)
    count = int(bins or _choose_bin_count(chords[chords <= radius] / radius))
    grid = CellGrid(_build_frame(center), radius, count)
    if bins is None and (counts := count_samples(grid, directions)).any():
        is_noisy = count > _SPARSE_BINS and np.median(counts[counts > 0]) < 20
        is_coarse = count < _SPARSE_BINS and np.count_nonzero(counts) < 0.1 * counts.size
        count = _SPARSE_BINS if is_noisy or is_coarse else count
    if max_angle is None:  # Add a ring of cells, to show the edge of the support.
        radius = min(radius * count / (count - 2), 2.0)
    return CellGrid(grid.frame, radius, count)


def choose_norm(maps: list[Array], log: bool | None) -> Normalize:
    """Return the colour scale of all `maps`. The last, which is the least noisy, sets its floor."""
    peak = max(values.max(initial=0, where=np.isfinite(values)) for values in maps) or 1
    reference = maps[-1] if (maps[-1] > 0).any() else maps[0]
    positive = reference[reference > 0]
    if log is None:  # A linear scale shows the cells above about 5% of the peak.
        log = int(np.count_nonzero(positive > 0.05 * peak)) < 0.1 * positive.size
    if not log:
        return Normalize(0, peak)
    low, high = np.quantile(positive if positive.size else [peak], [0.1, 0.98], method="lower")
    # A sun in a few cells would leave the sky a small part of the scale, so it is clipped.
    is_isolated = peak / 300 > high and high < 1e3 * low
    top = 4 * high if is_isolated else peak
    return LogNorm(np.clip(low / 4, top / _MAX_LOG_RANGE, top / 10), top)
