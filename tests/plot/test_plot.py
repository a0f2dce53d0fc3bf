"""The values that the plots display."""

import re
import tracemalloc

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import LogNorm
from scipy.spatial.transform import Rotation

import gpusample as gs
from gpusample import plot
from tests.support.helpers import draw, import_or_skip, run_python

FROM_X = (0.0, 0.0)  # a view in which +y is right and +z is up
FROM_Z = (np.pi / 2, -np.pi / 2)  # +x is right and +y is up


def get_dot_positions(ax):
    return np.asarray(ax.collections[-1].get_offsets())


def get_cells(ax):
    """Return a density map's values, and the drawn area and centre of each cell."""
    (mesh,) = ax.collections
    corners = np.asarray(mesh.get_coordinates()) @ (1, 1j)
    diagonal, antidiagonal = (
        corners[1:, 1:] - corners[:-1, :-1],
        corners[1:, :-1] - corners[:-1, 1:],
    )
    centers = (corners[1:, 1:] + corners[:-1, :-1] + corners[1:, :-1] + corners[:-1, 1:]) / 4
    return np.asarray(mesh.get_array()), abs((diagonal.conj() * antidiagonal).imag) / 2, centers


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def compute_estimates(sequence="xorshift64*"):
    sampler = gs.Sampler(1, sequence=sequence, device="numpy")
    return [sampler.integrate(lambda d: d.z**3, gs.UniformHemisphere(), 4**k) for k in range(4, 9)]


def test_projection_is_right_handed():
    np.testing.assert_allclose(plot.project([1, 2, 3], FROM_X), [2, 3, 1])
    np.testing.assert_allclose(plot.project([1, 2, 3], FROM_Z), [1, 2, 3])
    frame = plot.project(np.eye(3))
    np.testing.assert_allclose(frame @ frame.T, np.eye(3), atol=1e-15)
    assert np.linalg.det(frame) > 0


def test_sphere_normalizes_and_fades_far_side():
    ax = plot.sphere([[4, 3, 0], [-8, 0, 6]], view=FROM_X)
    np.testing.assert_allclose(get_dot_positions(ax), [[0.6, 0], [0, 0.6]])
    near, far = ax.collections[-1].get_facecolors()[:, 3]
    assert near == 1 > 4 * far


def test_calls_share_one_globe():
    ax = plt.subplots()[1]
    assert plot.sphere([0, 0, 1], ax=ax) is plot.rotations([1, 0, 0, 0], ax=ax) is ax
    assert len(ax.patches) == 1
    assert len(plt.get_fignums()) == 1


def test_subsampling_is_unbiased_for_sobol_points_and_batches():
    sobol = draw(gs.UniformSphere(), 2**16, sequence="sobol")
    positions = get_dot_positions(plot.sphere(sobol, view=FROM_Z, max_points=2**10))
    assert len(positions) == 2**10
    assert abs(positions.mean(axis=0)).max() < 0.08
    rows = np.broadcast_to(np.eye(3)[:, None], (3, 5000, 3))
    positions = get_dot_positions(plot.sphere(rows, view=FROM_Z, max_points=300))
    np.testing.assert_allclose(positions.sum(axis=0), [100, 100])


def test_large_input_is_not_copied():
    huge = np.broadcast_to(draw(gs.UniformSphere(), 1000), (10**6, 1000, 3))
    ax = plt.subplots()[1]
    tracemalloc.start()
    try:
        plot.sphere(huge, ax=ax)
        assert tracemalloc.get_traced_memory()[1] < 2e7
    finally:
        tracemalloc.stop()


def test_plot_is_independent_of_device(device):
    samples = gs.Sampler(1, device=device, dtype="float32").sample(gs.UniformSphere(), (20, 50))
    for variant in samples, gs.Vec3(samples):
        np.testing.assert_array_equal(
            get_dot_positions(plot.sphere(variant, max_points=99)),
            get_dot_positions(plot.sphere(gs.asnumpy(samples), max_points=99)),
        )


def test_torch_tensors():
    samples = draw(gs.UniformSphere(), 100)
    tensor = import_or_skip("torch").from_numpy(samples)
    np.testing.assert_array_equal(
        get_dot_positions(plot.sphere(tensor)), get_dot_positions(plot.sphere(samples))
    )


@pytest.mark.parametrize(
    "distribution",
    [
        gs.UniformSphere(),
        gs.CosineHemisphere(axis=(1, 0, 0)),
        gs.HenyeyGreenstein(-0.4, axis=(0, 0, -2)),
        gs.VonMisesFisher(1e8, axis=(1, 2, -3)),
        gs.Mixture([gs.UniformSphere(), gs.VonMisesFisher(8, axis=(-1, 2, 0))]),
    ],
    ids=lambda distribution: type(distribution).__name__,
)
def test_density_is_normalized_and_matches_pdf(distribution):
    n, bins = 200_000, 32
    left, right = plot.density(draw(distribution, n), distribution, bins=bins)
    (sampled, areas, _), (pdf, _, _) = get_cells(left), get_cells(right)
    assert sampled.shape == (bins, bins)
    assert (sampled * areas).sum() == pytest.approx(1, abs=0.01)
    assert (pdf * areas).sum() == pytest.approx(1, abs=0.01)
    observed, expected = (n * values / values.sum() for values in (sampled, pdf))
    is_populated = expected > 20
    assert np.mean(
        (observed - expected)[is_populated] ** 2 / expected[is_populated]
    ) == pytest.approx(1, abs=0.3)
    assert left.collections[0].norm is right.collections[0].norm


def test_density_shows_distribution_mismatch():
    panels = plot.density(draw(gs.UniformHemisphere(), 100_000), gs.CosineHemisphere())
    sampled, pdf = (get_cells(ax)[0] for ax in panels)
    assert pdf.max() == pytest.approx(1 / np.pi, rel=0.02)
    assert sampled.max() < 0.7 * pdf.max()


@pytest.mark.parametrize("azimuth", np.linspace(-np.pi, np.pi, 12))
def test_density_maps_direction_to_chord_and_azimuth(azimuth):
    theta = 2.0
    d = (np.sin(theta) * np.cos(azimuth), np.sin(theta) * np.sin(azimuth), np.cos(theta))
    values, _, centers = get_cells(*plot.density(d, max_angle=np.pi, bins=64))
    assert abs(centers.flat[values.argmax()] - 2 * np.sin(theta / 2) * np.exp(1j * azimuth)) < 0.06


def test_max_angle_preserves_density_scale():
    samples = draw(gs.UniformSphere(), 200_000)
    values, areas, _ = get_cells(*plot.density(samples, axis=(0, 1, 0), max_angle=1.0, bins=32))
    assert values.mean() == pytest.approx(1 / (4 * np.pi), rel=0.02)
    assert areas.sum() == pytest.approx(2 * np.pi * (1 - np.cos(1)), rel=0.01)


@pytest.mark.parametrize("d", [(0, 0, 1), (0, 0, -1)])
def test_density_at_poles(d):
    axes = plt.subplots(1, 2)[1]
    assert plot.density(d, gs.UniformSphere(), ax=axes) == tuple(axes)
    assert np.count_nonzero(get_cells(axes[0])[0]) == 1
    axes[0].figure.canvas.draw()


def get_texts(ax):
    return [text.get_text() for text in ax.texts]


@pytest.mark.parametrize("sun_axis", [(0, 0, 1), (0.6, 0, 0.8)])
@pytest.mark.parametrize("radius", [0.00465, 1e-6])
def test_pdf_panel_keeps_the_mass_of_a_sun_that_no_sample_hits(sun_axis, radius):
    mixture = gs.Mixture([gs.UniformCone(radius, axis=sun_axis), gs.UniformSphere()])
    _, ax = plot.density(draw(gs.UniformSphere(), 100), mixture, bins=16, max_angle=np.pi)
    masses = get_cells(ax)[0] * (4 * np.pi / 16**2)
    assert masses.sum() == pytest.approx(1, abs=0.003)
    assert np.median(masses) == pytest.approx(0.5 / 16**2)


def test_faulty_sampler_does_not_bias_the_pdf_panel():
    class Faulty(gs.CosineHemisphere):
        def inverse(self, u):
            return gs.Polar(versine=0.1 * u)

    actual, expected = (
        get_cells(plot.density(UP, x, max_angle=2, bins=8)[1])[0]
        for x in (Faulty(), gs.CosineHemisphere())
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_high_dynamic_range_map_shows_sky_and_sun():
    image = np.ones((64, 128))
    image[32:], image[20, 30] = 0.1, 1e7
    environment = gs.EnvironmentMap(image)
    _, ax = plot.density(draw(environment, 1000), environment)
    (values, areas, _), norm = get_cells(ax), ax.collections[0].norm
    assert areas.sum() == pytest.approx(4 * np.pi, rel=0.01)
    assert values.mean() * 4 * np.pi == pytest.approx(1, abs=0.003)
    ground, sky = norm(environment.pdf([(0, 0, -1), UP]))
    assert 0 < ground < sky - 0.3 < sky < 1 < norm(values.max())
    assert f"peak {values.max():.3g}/sr" in get_texts(ax)


def test_narrow_lobe_with_a_wide_tail_is_cropped_and_logarithmic():
    samples = draw(gs.GGX(0.05, axis=(0, -1, 0)), 20_000)
    (ax,) = plot.density(samples)
    assert get_cells(ax)[1].sum() < 2 * np.pi * (1 - np.cos(np.radians(40)))
    assert isinstance(ax.collections[0].norm, LogNorm)
    assert re.fullmatch(r"centre \(\S+, -1, \S+\), 99\.\d% shown", get_texts(ax)[-1])
    assert not isinstance(plot.density(samples, log=False)[0].collections[0].norm, LogNorm)


def test_smooth_density_has_a_linear_scale_and_azimuth_labels():
    (ax,) = plot.density(draw(gs.CosineHemisphere(), 20_000))
    assert not isinstance(ax.collections[0].norm, LogNorm)
    positions = {text.get_text(): complex(*text.get_position()) for text in ax.texts}
    assert np.angle([positions["0°\n+x"], positions["270°"]]) == pytest.approx([0, -np.pi / 2])


@pytest.mark.parametrize("draw_plot", [plot.sphere, plot.rotations])
def test_colors_follow_their_samples_through_subsampling(draw_plot):
    q = draw(gs.UniformRotation(), 600).reshape(20, 30, 4)
    heads = gs.rotate(q, UP)
    samples = heads if draw_plot is plot.sphere else q

    def get_x_and_colors(color, **options):
        ax = draw_plot(samples, color=color, view=FROM_Z, max_points=50, **options)
        return get_dot_positions(ax)[:, 0], ax.collections[-1].get_facecolors(), ax.figure

    x, colors, _ = get_x_and_colors((heads + 1) / 2)
    np.testing.assert_allclose(colors[:, 0], (x + 1) / 2)
    x, colors, _ = get_x_and_colors(np.where(heads[..., 0] > 0, "red", "blue").tolist())
    np.testing.assert_array_equal(colors[:, 0], x > 0)
    x, colors, figure = get_x_and_colors(heads[..., 0], cmap="gray")
    np.testing.assert_allclose(colors[:, 0], (x - x.min()) / np.ptp(x), atol=0.01)
    assert figure.axes[1].get_ylim() == pytest.approx((x.min(), x.max()))


@pytest.mark.parametrize("color", [(1, 0, 0), ("red", 0.5)])
def test_tuple_is_one_color_for_three_samples(color):
    colors = plot.sphere(np.eye(3), color=color).collections[-1].get_facecolors()
    assert (colors[:, :3] == (1, 0, 0)).all()


@pytest.mark.parametrize("max_angle", [0.05, 1e-9])
def test_angles_from_the_mean_fill_the_bins(max_angle):
    means = draw(gs.UniformRotation(), 40_000)
    q = gs.compose(means, draw(gs.UniformRotation(max_angle=max_angle), 40_000)[::-1])
    matrices = Rotation.from_quat(means, scalar_first=True).as_matrix()
    ax = plot.rotation_angles(q, mean=matrices, bins=21, max_points=20_000)
    heights, edges, _ = ax.patches[0].get_data()
    expected = np.diff(np.minimum(edges / max_angle, 1) ** 3)
    np.testing.assert_allclose(heights * np.diff(edges), expected, atol=0.01)
    assert ax.get_xlim() == pytest.approx((0, 1.05 * max_angle), rel=0.01, abs=0)


def test_small_angles_with_outliers_get_log_scales():
    q = np.concatenate(
        [draw(gs.UniformRotation(max_angle=x), n) for x, n in ((0.05, 950), (3, 50))]
    )
    ax = plot.rotation_angles(q)
    heights, edges, _ = ax.patches[0].get_data()
    assert ax.get_xscale() == ax.get_yscale() == "log"
    assert np.count_nonzero(heights[edges[1:] < 0.05]) > 10
    assert heights @ np.diff(edges) == pytest.approx(1, abs=0.003)


@pytest.mark.parametrize("options", [{}, {"scalar_first": False}, {"form": "matrix"}], ids=str)
def test_pins_show_rotated_z_and_x_axes(options):
    rotations = Rotation.from_quat(draw(gs.UniformRotation(), 50), scalar_first=True)
    q = draw(gs.UniformRotation(**options), 50)
    ax = plot.rotations(q, scalar_first=options.get("scalar_first", True), view=FROM_Z)
    heads, tails = np.swapaxes(ax.collections[-2].get_segments(), 0, 1)
    np.testing.assert_allclose(get_dot_positions(ax), rotations.apply([0, 0, 1])[:, :2], atol=1e-12)
    np.testing.assert_allclose(tails - heads, 0.2 * rotations.apply([1, 0, 0])[:, :2], atol=1e-12)


def test_rotation_angle_histograms_match_distributions():
    ax = plot.rotation_angles(draw(gs.UniformRotation(), 100_000), bins=20, label="all")
    plot.rotation_angles(draw(gs.UniformRotation(max_angle=0.5), 1000), ax=ax, label="small")
    (heights, edges, _), (small, small_edges, _) = (patch.get_data() for patch in ax.patches)
    (line,) = ax.lines
    uniform = np.interp((edges[1:] + edges[:-1]) / 2, *line.get_data())
    np.testing.assert_allclose(heights, uniform, atol=0.025)
    assert not small[small_edges[:-1] > 0.5].any()
    assert ax.get_ylim()[0] == 0 < small.max() <= ax.get_ylim()[1]
    assert get_legend_labels(ax) == ["uniform distribution", "all", "small"]


def test_convergence_band_equals_confidence_interval():
    estimates = compute_estimates()
    ax = plot.convergence(reversed(estimates), np.pi / 2, confidence=0.99, label="first")
    exact, line = ax.lines
    assert exact.get_ydata()[0] == np.pi / 2
    np.testing.assert_array_equal(
        line.get_xydata(), [(estimate.n, estimate.value) for estimate in estimates]
    )
    band = {tuple(corner) for corner in ax.collections[0].get_paths()[0].vertices}
    assert band == {
        (estimate.n, bound) for estimate in estimates for bound in estimate.interval(0.99)
    }
    plot.convergence(estimates, np.pi / 2, ax=ax, label="second")
    assert get_legend_labels(ax) == ["exact", "first", "second"]


def test_error_shows_stderr_actual_error_and_rate():
    estimates = compute_estimates()
    ax = plot.error(estimates, np.pi / 2)
    line, actual = ax.lines
    np.testing.assert_array_equal(line.get_ydata(), [estimate.stderr for estimate in estimates])
    np.testing.assert_array_equal(
        actual.get_ydata(), [abs(estimate.value - np.pi / 2) for estimate in estimates]
    )
    plot.error(compute_estimates("sobol"), ax=ax)
    plain, sobol = (float(re.search(r"\{(.*)\}", text)[1]) for text in get_legend_labels(ax))
    assert plain == pytest.approx(-0.5, abs=0.03)
    assert sobol < -0.9


@pytest.mark.parametrize("draw_plot", [plot.convergence, plot.error])
@pytest.mark.parametrize("errors", [(0.1, np.inf, 0.01, 0.003), (np.inf,) * 4])
def test_unbounded_errors_are_marked(draw_plot, errors):
    estimates = [gs.Estimate(1.0, x, 10**i, True, True, 9) for i, x in enumerate(errors, 1)]
    ax = draw_plot(estimates)
    ax.figure.canvas.draw()
    marked = [line.get_xdata()[0] for line in ax.lines if line.get_linestyle() == ":"]
    assert marked == [estimate.n for estimate in estimates if estimate.stderr == np.inf]
    assert get_legend_labels(ax).count("unbounded error") == 1
    assert np.isfinite(ax.get_ylim()).all()


UP, IDENTITY = (0, 0, 1), (1, 0, 0, 0)
SCALAR = gs.Estimate(1.0, 0.1, 10, True, True, 9)
BATCH = gs.Estimate(np.ones(3), np.ones(3), 10, True, True, 9)


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (lambda: plot.sphere(np.ones((5, 4))), ValueError, r"samples .* \(5, 4\); plot.rotations"),
        (lambda: plot.sphere(np.ones((0, 3))), ValueError, "samples must hold at least one"),
        (lambda: plot.sphere([UP, (0, 0, 0)]), ValueError, r"not zero, not \(0.0, 0.0, 0.0\)"),
        (lambda: plot.sphere([np.nan, 0, 1]), ValueError, "samples must be finite"),
        (lambda: plot.sphere([UP, (1, 2)]), TypeError, "samples must be an array"),
        (lambda: plot.sphere(gs.UniformSphere()), TypeError, "array .* not UniformSphere"),
        (lambda: plot.sphere(UP, view=(30, 45)), ValueError, r"view .* radians.* \(30, 45\)"),
        (lambda: plot.sphere(UP, color="bleu"), ValueError, "color .* 'bleu'"),
        (lambda: plot.sphere([UP, UP], color=np.ones(5)), ValueError, r"\(2,\), not shape \(5,\)"),
        (lambda: plot.sphere([UP], color=[(0, 0, 255)]), ValueError, r"color .* in \[0, 1\]"),
        (lambda: plot.sphere([UP, UP], color=[1, 2], cmap="x"), ValueError, "cmap .* not 'x'"),
        (lambda: plot.density(UP, log="yes"), TypeError, "log must be True or False"),
        (lambda: plot.rotation_angles(IDENTITY, log=True), ValueError, "log=True needs"),
        (lambda: plot.rotations(IDENTITY, mean=np.ones((2, 4))), ValueError, "mean must be one"),
        (lambda: plot.sphere(UP, max_points=0), ValueError, "max_points .* not 0"),
        (lambda: plot.sphere(UP, ax="left"), TypeError, "ax must be plain 2D axes.* 'left'"),
        (lambda: plot.project([1, 2]), ValueError, r"points .* not \(2,\)"),
        (lambda: plot.density(UP, gs.UniformSphere), TypeError, "dist is the class"),
        (
            lambda: plot.density(UP, gs.UnitCube(3)),
            TypeError,
            "dist must be a distribution of directions",
        ),
        (lambda: plot.density(UP, gs.GGX([0.1, 0.2])), ValueError, r"dist .* shape \(2,\)"),
        (lambda: plot.density(UP, axis=(0, 0, 0)), ValueError, "axis must be finite and not zero"),
        (lambda: plot.density(UP, axis=np.eye(3)), ValueError, "axis must be one vector"),
        (lambda: plot.density(UP, max_angle=90), ValueError, "max_angle .* radians, not 90"),
        (lambda: plot.density(UP, bins=999), ValueError, "bins must be at most 256, not 999"),
        (lambda: plot.rotations(np.ones((5, 3))), ValueError, r"q must have shape .* \(5, 3\)"),
        (lambda: plot.rotations(-np.eye(3)), ValueError, "q must hold rotation matrices"),
        (lambda: plot.rotations(2 * np.eye(3)), ValueError, "q must hold rotation matrices"),
        (lambda: plot.rotation_angles(IDENTITY, bins=0), ValueError, "bins .* not 0"),
        (lambda: plot.convergence(SCALAR), TypeError, "estimates .* not the single Estimate"),
        (lambda: plot.convergence([SCALAR]), ValueError, "estimates must be two or more"),
        (lambda: plot.convergence([1.0, 2.0]), TypeError, "estimates .* holds 1.0"),
        (
            lambda: plot.convergence([SCALAR, SCALAR], confidence=95),
            ValueError,
            "confidence .* not 95",
        ),
        (lambda: plot.error([BATCH, BATCH]), ValueError, r"one value, not shape \(3,\)"),
        (
            lambda: plot.error([gs.Estimate.from_parts(SCALAR, SCALAR)] * 2),
            ValueError,
            "must be real",
        ),
        (lambda: plot.error([SCALAR, SCALAR], "pi"), TypeError, "exact .* not 'pi'"),
    ],
)
def test_invalid_input_raises_and_opens_no_figure(call, error_type, message):
    with pytest.raises(error_type, match=message):
        call()
    assert not plt.get_fignums()


def test_invalid_axes_are_rejected():
    with pytest.raises(ValueError, match="ax must be two axes when dist is given"):
        plot.density(UP, gs.UniformSphere(), ax=plt.subplots()[1])
    with pytest.raises(TypeError, match="ax must be plain 2D axes"):
        plot.sphere(UP, ax=plt.figure().add_subplot(projection="3d"))


def test_only_plot_requires_matplotlib():
    code = "import sys; sys.modules['matplotlib'] = None; import gpusample; import gpusample.plot"
    assert "gpusample.plot needs matplotlib: run pip install" in run_python("-c", code).stderr
