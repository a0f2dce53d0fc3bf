"""The values that `plot.tally` displays."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import LogNorm
from scipy import stats

import gpusample as gs
from gpusample import plot

EDGES = np.array([0.0, 1.0, 3.0, 4.0])
GRID_EDGES = (np.array([5.0, 6.0, 8.0]), EDGES)


def build_estimate(values, stderr=0.1, edges=EDGES):
    values = np.asarray(values) + 0.0
    return gs.Estimate(values, np.zeros(values.shape) + stderr, 1000, True, True, 31, edges=edges)


def get_band_corners(band):
    return {tuple(corner) for path in band.get_paths() for corner in path.vertices.round(9)}


def get_pixel(ax, x, y):
    """Return the rendered RGB at the data coordinates (x, y)."""
    ax.figure.canvas.draw()
    column, row = ax.transData.transform((x, y)).astype(int)
    return tuple(np.asarray(ax.figure.canvas.buffer_rgba())[-1 - row, column, :3].tolist())


def test_steps_and_band_span_the_edges():
    ax = plot.tally(build_estimate([2, 5, 3], [0.1, 0.2, 0.3]), confidence=0.99, label="first")
    (line,), (band,) = ax.lines, ax.collections
    assert line.get_xydata().tolist() == [[0, 2], [1, 2], [1, 5], [3, 5], [3, 3], [4, 3]]
    half_widths = stats.t.ppf(0.995, 31) * np.repeat([0.1, 0.2, 0.3], 2)
    assert get_band_corners(band) == {
        (x, round(y + sign * half_width, 9))
        for (x, y), half_width in zip(line.get_xydata(), half_widths, strict=True)
        for sign in (-1, 1)
    }
    assert ax.get_xlim() == (0, 4)
    assert plot.tally(build_estimate([1, 1, 1]), ax=ax, label="second") is ax
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["first", "second"]


@pytest.mark.parametrize("row_count", [1, 3, 12])
def test_batch_has_one_curve_for_each_row(row_count):
    scales = np.arange(1.0, row_count + 1)
    histogram = gs.Sampler(1, device="numpy").histogram(
        lambda x, scale: x * scale, gs.Exponential(), 4000, bins=EDGES, args=(scales,)
    )
    ax = plot.tally(histogram, label=scales)
    heights = [line.get_ydata()[::2] for line in ax.lines]
    np.testing.assert_allclose(heights, -np.diff(np.exp(-EDGES / scales[:, None])), atol=0.035)
    assert [line.get_label() for line in ax.lines] == list(map(str, scales))
    assert len({line.get_color() for line in ax.lines}) == len(ax.collections) == row_count


def test_log_scale_omits_empty_bins_and_extends_bands_that_include_zero():
    ax = plot.tally(build_estimate([100, 1, 0], [1, 1, 1]), log=True)
    np.testing.assert_array_equal(ax.lines[0].get_ydata()[::2], [100, 1, np.nan])
    bottom = ax.get_ylim()[0]
    assert (ax.get_yscale(), ax.get_xlim()) == ("log", (0, 4))
    assert 0.1 < bottom < 1
    assert get_pixel(ax, 2.2, 1.1 * bottom) != (255, 255, 255) == get_pixel(ax, 3.7, 1.1 * bottom)


@pytest.mark.parametrize("log", [False, True])
def test_unbounded_bins_are_hatched(log):
    ax = plot.tally(build_estimate([[2, 5, 3]] * 2, [0.1, np.inf, 0.1]), log=log)
    ax.figure.canvas.draw()
    hatched = [band for band in ax.collections if band.get_hatch()]
    assert [get_band_corners(band) for band in hatched] == [{(1, 0), (1, 1), (3, 0), (3, 1)}] * 2
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["unbounded error"]
    assert 1 < ax.get_ylim()[0] < ax.get_ylim()[1] < 6


def test_mesh_has_first_axis_horizontal():
    ax = plot.tally(build_estimate([[1, 2, 3], [4, 5, 6]], edges=GRID_EDGES), label="dose")
    (mesh,) = ax.collections
    assert mesh.get_array().tolist() == [[1, 4], [2, 5], [3, 6]]
    np.testing.assert_array_equal(mesh.get_coordinates(), np.dstack(np.meshgrid(*GRID_EDGES)))
    assert (mesh.get_clim(), mesh.colorbar.ax.get_ylabel()) == ((0, 6), "dose")


def test_mesh_of_signed_values_is_centered_on_zero():
    ax = plot.tally(build_estimate([[1, -2, 3], [4, 5, 6]], edges=GRID_EDGES))
    assert ax.collections[0].get_clim() == (-6, 6)


def test_log_mesh_is_grey_in_empty_bins():
    ax = plot.tally(build_estimate([[0, 1e-9, 3], [4, 5, 6]], edges=GRID_EDGES), log=True)
    (mesh,) = ax.collections
    assert isinstance(mesh.norm, LogNorm)
    assert mesh.get_clim() == (1e-9, 6)
    assert len(set(get_pixel(ax, 5.5, 0.5))) == 1 < len(set(get_pixel(ax, 5.5, 2)))


@pytest.mark.parametrize(
    ("estimate", "options", "error_type", "message"),
    [
        ({"absorbed": 1}, {}, TypeError, r"such as result\['absorbed'\].* not the dict"),
        (build_estimate([1, 2], edges=None), {}, ValueError, r"shape \(2,\) and edges=None"),
        (build_estimate([1j, 2, 3]), {}, ValueError, "estimate must be real"),
        (build_estimate(np.ones((3, 3, 3)), edges=(EDGES,) * 3), {}, ValueError, "axes, not 3"),
        (build_estimate(np.ones((4, 2, 3))), {}, ValueError, r"batch of shape \(4, 2\)"),
        (build_estimate(np.ones((4, 2, 3)), edges=GRID_EDGES), {}, ValueError, r"shape \(4,\)"),
        (build_estimate(np.ones((0, 3))), {}, ValueError, "at least one value"),
        (build_estimate(np.ones((101, 3))), {}, ValueError, "at most 100 rows, not 101"),
        (build_estimate([1], edges=np.array([0, np.inf])), {}, ValueError, "edges, not 0.0 to inf"),
        (build_estimate([1, -2, 3]), {"log": True}, ValueError, "log=True .* from -2 to 3"),
        (build_estimate([0, 0, 0]), {"log": True}, ValueError, "log=True .* from 0 to 0"),
        (build_estimate([1, 2, 3]), {"log": "y"}, TypeError, "log must be True or False"),
        (build_estimate([1, 2, 3]), {"confidence": 95}, ValueError, "confidence .* not 95"),
        (build_estimate(np.ones((2, 3))), {"label": "ab"}, ValueError, "label .* 2 rows, not 'ab'"),
        (build_estimate([1, 2, 3]), {"ax": "left"}, TypeError, "ax must be plain 2D axes"),
    ],
)
def test_invalid_input_raises_and_opens_no_figure(estimate, options, error_type, message):
    with pytest.raises(error_type, match=message):
        plot.tally(estimate, **options)
    assert not plt.get_fignums()
