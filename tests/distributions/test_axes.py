"""Distributions about an arbitrary axis: a single one, or one per sample."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpusample as gs
from gpusample.backends.cpu import backend
from tests.support.distributions import build_distributions
from tests.support.helpers import draw, get_epsilon


def build_edge_case_axes(dtype):
    info = np.finfo(dtype)
    near_poles = [
        (s * x, y, z)
        for x in (1.5e-3, 1e-8, 1e-20)
        for y in (0, 2e-4)
        for z in (1, -1)
        for s in (1, -1)
    ]
    equatorial = [(1, 1, 0.0), (1, 1, -0.0), (0.6, -0.8, -1e-30)]
    scaled = [np.array([0.3, -1, 0.7]) * size for size in (info.tiny * 2, 1e-25, 1e25, info.max)]
    random = np.random.default_rng(0).normal(size=(200, 3))
    return np.concatenate([np.eye(3), -np.eye(3), near_poles, equatorial, scaled, random]).astype(
        dtype
    )


def normalize(vectors):
    vectors = vectors.astype(float) / abs(vectors).max(axis=-1, keepdims=True)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.mark.usefixtures("on_device")
def test_frame_is_orthonormal_and_right_handed(dtype):
    axes = build_edge_case_axes(dtype)
    basis_uniforms = np.array([[0, 1], [0.25, 1], [0, 0]], dtype)
    frames = gs.asnumpy(gs.UniformHemisphere(axis=axes[:, None]).warp(basis_uniforms)).astype(float)
    assert abs(frames @ frames.mT - np.eye(3)).max() < 6 * get_epsilon(dtype)
    assert_allclose(np.linalg.det(frames), 1, atol=8 * get_epsilon(dtype))
    assert_allclose(frames[:, 2], normalize(axes), rtol=0, atol=2 * get_epsilon(dtype))


@pytest.mark.parametrize(
    "name", [name for name in build_distributions((0, 0, 1)) if name != "cosine by sum"]
)
def test_polar_angle_is_independent_of_axis(device, dtype, name):
    axes = build_edge_case_axes(dtype)
    options = {"device": device, "dtype": dtype}
    tilted = draw(build_distributions(axes)[name], **options)
    about_z = draw(build_distributions()[name], len(axes), **options)
    assert_allclose(
        (tilted * normalize(axes)).sum(axis=1), about_z[:, 2], rtol=0, atol=6 * get_epsilon(dtype)
    )
    assert_allclose(np.linalg.norm(tilted.astype(float), axis=1), 1, rtol=5 * get_epsilon(dtype))


def test_float32_axes_are_widened_by_float64_sampler(device):
    axes = build_edge_case_axes(np.float32)
    from_float32, from_float64 = (
        draw(gs.GGX(0.3, axis=x), device=device) for x in (axes, axes.astype(float))
    )
    assert_array_equal(from_float32, from_float64)


def test_single_axis_matches_per_sample_axis(device, dtype):
    options = {"device": device, "dtype": dtype}
    for axis in [*build_edge_case_axes(np.float64)[:40:3], (5e-324, 0, 0), (1e308, 1e308, 0)]:
        single_axis = draw(gs.CosineHemisphere(axis=axis), 50, **options)
        per_sample_axis = draw(gs.CosineHemisphere(axis=np.tile(axis, (50, 1))), **options)
        assert_allclose(single_axis, per_sample_axis, rtol=0, atol=2 * get_epsilon(dtype))


@pytest.mark.usefixtures("on_device")
def test_sum_method_is_stable_under_cancellation(dtype):
    rng = np.random.default_rng(1)
    u = np.concatenate([[[0, 0], [0, 1], [0.25, 0.5]], rng.random((3000, 2))]).astype(dtype)
    opposite = -gs.asnumpy(gs.UniformSphere().warp(u)).astype(float)
    for perturbation in (0, *np.geomspace(get_epsilon(dtype) / 4, 1e-2, 12)):
        axes = (opposite + perturbation * rng.normal(size=opposite.shape)).astype(dtype)
        d = gs.asnumpy(gs.CosineHemisphere(axis=axes, method="sum").warp(u)).astype(float)
        assert_allclose(np.linalg.norm(d, axis=1), 1, rtol=3 * get_epsilon(dtype))
        assert ((d * normalize(axes)).sum(axis=1) >= 0).all()


class Tilted(gs.DirectionLaw):
    """A user's distribution with the rounding error of its own change of frame."""

    def transform(self, u):
        return gs.Quat(1, 1, 1, 1).apply(gs.UniformSphere().warp(u))

    def density(self, d):
        return 1 / (4 * np.pi)


def draw_uniforms_near(values, dtype, count):
    """Return uniforms so near `values` that a component is within rounding of its maximum."""
    offsets = np.random.default_rng(0).normal(size=count) * 0.05 * np.sqrt(get_epsilon(dtype))
    return np.clip(np.resize(values, count) + offsets, 0, 1).astype(dtype)


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize("name", [*build_distributions((0, 0, 1)), "user"])
def test_no_component_exceeds_one(dtype, name):
    count = 6000
    azimuths = draw_uniforms_near([0, 0.25, 0.5, 0.75, 1], dtype, count)
    about_z = Tilted() if name == "user" else build_distributions()[name]

    def stack_uniforms(first, second):
        return np.stack([first, second, *[0 * first] * (about_z.draws - 2)], axis=-1)

    heights = np.linspace(0, 1, 2**14 + 1)
    for _ in range(3):  # Find the second uniform at which the samples cross the equator.
        index = abs(gs.asnumpy(about_z.warp(stack_uniforms(0 * heights, heights)))[:, 2]).argmin()
        equator, spacing = heights[index], heights[1] - heights[0]
        heights = np.clip(equator + np.linspace(-1, 1, 2001) * abs(spacing), 0, 1)
    u = stack_uniforms(azimuths, draw_uniforms_near([0, equator, 0.5, 1], dtype, count))
    assert abs(gs.asnumpy(about_z.warp(u))).max() <= 1
    if name != "user":
        # Tilt each axis by its sample's polar angle, so that the sample lands on +z or -z.
        u = stack_uniforms(*np.random.default_rng(1).random((2, count)).astype(dtype))
        samples = gs.asnumpy(about_z.warp(u))
        axes = samples * np.array([-1, -1, 1], dtype)
        assert abs(gs.asnumpy(build_distributions(axes)[name].warp(u))).max() <= 1


def test_sum_method_matches_normalised_sum(device):
    axes = build_edge_case_axes(np.float64)
    expected = normalize(normalize(axes) + draw(gs.UniformSphere(), len(axes)))
    actual = draw(gs.CosineHemisphere(axis=axes, method="sum"), device=device)
    assert_allclose(actual, expected, rtol=0, atol=1e-14)


def test_axis_accepts_any_container_dtype_and_layout(device, dtype):
    integer_axes = np.random.default_rng(2).integers(1, 9, (6, 3))
    options = {"device": device, "dtype": dtype}
    expected = draw(gs.GGX(0.4, axis=integer_axes.astype(float)), **options)
    for axes in (
        integer_axes.tolist(),
        integer_axes,
        integer_axes.astype(np.uint8),
        integer_axes.astype(np.float16),
        integer_axes.astype(np.float32),
        integer_axes.astype(">f8"),
        np.asfortranarray(integer_axes, float),
        np.repeat(integer_axes.astype(float), 2, axis=0)[::2],
        np.frombuffer(b"." + integer_axes.astype(float).tobytes(), offset=1).reshape(6, 3),
        gs.Vec3(*integer_axes.T),
        gs.Sampler(device=device).xp.asarray(integer_axes)[::-1][::-1],
    ):
        actual = draw(gs.GGX(0.4, axis=axes), **options)
        assert_allclose(actual, expected, rtol=0, atol=4 * get_epsilon(dtype))


def test_mixture_components_with_same_axis_array(device):
    axes = build_edge_case_axes(np.float64)

    def build_mixture(*component_axes):
        return gs.Mixture([gs.GGX(0.1 * (i + 1), axis=x) for i, x in enumerate(component_axes)])

    for component_axes in ((axes, axes, axes), (axes, -axes, axes), (-axes, axes, axes)):
        expected = draw(build_mixture(*(x.copy() for x in component_axes)), device=device)
        assert_allclose(
            draw(build_mixture(*component_axes), device=device),
            expected,
            rtol=0,
            atol=2 * get_epsilon(float),
        )


def test_parameters_broadcast_to_size(device):
    axes, kappas = build_edge_case_axes(np.float64)[:4, None], np.array([1.0, 30.0])
    actual = draw(gs.VonMisesFisher(kappas, axis=axes), (3, 4, 2), device=device)
    expanded = gs.VonMisesFisher(
        np.tile(kappas, 12), axis=np.tile(axes.repeat(2, 1).reshape(8, 3), (3, 1))
    )
    assert_array_equal(actual.reshape(-1, 3), draw(expanded, device=device))
    assert draw(gs.GGX(1, axis=np.ones((0, 3))), device=device).shape == (0, 3)


@pytest.mark.parametrize("row_count", [9, 40_000])
@pytest.mark.parametrize("invalid_axis", [(0, 0, 0), (1, np.nan, 0), (np.inf, 0, 1)])
def test_invalid_axis_error_names_row(compiled, dtype, row_count, invalid_axis):
    axes = np.ones((row_count, 3), dtype)
    axes[[-3, -1]] = invalid_axis
    with pytest.raises(
        ValueError, match=rf"axis must be finite and not zero.* in row {row_count - 3}$"
    ):
        gs.CosineHemisphere(axis=gs.Sampler(device=compiled).xp.asarray(axes))
    with pytest.raises(ValueError, match=r"axis must be finite and not zero, not \(.*\)$"):
        gs.CosineHemisphere(axis=invalid_axis)


@pytest.mark.parametrize("axis", [(0, 1), np.ones((3, 4)), 1.0, [[0, 0, 1], [0, 1]]])
def test_axis_requires_three_components(axis):
    with pytest.raises(ValueError, match=r"axis must be real numbers of shape \(\.\.\., 3\)"):
        gs.CosineHemisphere(axis=axis)


def test_parameter_sweep_compiles_once():
    sampler = gs.Sampler(1, device="cpu")

    def run_with_parameter(x):
        lobe = gs.VonMisesFisher(x, axis=(x, 1, 0))
        for distribution in (
            lobe,
            gs.Axial(lambda t: 1 + x * t),
            gs.Mixture([lobe, gs.GGX(x)], [x, 1]),
        ):
            sampler.sample(distribution, 10)
            sampler.integrate(
                lambda d: x * abs(d.z) ** (x + 0.1) + lobe.pdf(d), distribution, 10, progress=False
            )

    run_with_parameter(0.37)
    compile_count = backend._compile_kernel.cache_info().misses
    for x in (1.0, 2.0, 0.5, 3):
        run_with_parameter(x)
    assert backend._compile_kernel.cache_info().misses == compile_count
