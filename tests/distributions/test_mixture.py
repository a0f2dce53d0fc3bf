"""`Mixture`: selection of a component, and the summed density."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import gpusample as gs
from gpusample.compiler.ops import Op
from tests.support.helpers import draw, get_epsilon
from tests.support.offline import capture_kernel


def test_mixture_selects_by_weight_and_sums_densities(device, dtype):
    up, down = gs.UniformCone(0.5), gs.GGX(0.1, axis=(0, 0, -1))
    distribution = gs.Mixture([up, gs.UniformSphere(), down, gs.UniformSphere()], [1, 0, 3, 0])
    samples = draw(distribution, 4000, device=device, dtype=dtype)
    u = draw(gs.UnitCube(3), 4000, dtype=dtype)
    expected = np.where(u[:, 2:] < 0.25, up.warp(u[:, :2]), down.warp(u[:, :2]))
    assert_allclose(samples, expected, atol=8 * get_epsilon(dtype))
    densities = 0.25 * up.pdf(samples) + 0.75 * down.pdf(samples)
    assert_allclose(distribution.pdf(samples), densities, rtol=8 * get_epsilon(dtype))


def test_nested_mixture_with_per_sample_weights(device):
    inner = gs.Mixture(
        [gs.UniformCone(1e-3, axis=(1, 0, 0)), gs.UniformCone(1e-3)], [[1, 0], [0, 2]] * 2
    )
    distribution = gs.Mixture(
        [inner, gs.UniformCone(1e-3, axis=(0, 1, 0))], [[1, 0], [1, 0], [0, 1], [0, 5]]
    )
    assert distribution.draws == 4
    assert_allclose(draw(distribution, device=device), np.eye(3)[[0, 2, 1, 1]], atol=1e-3)


def test_shared_axis_gives_component_samples():
    axes = draw(gs.UniformSphere(), 500, seed=2) * 3
    laws = [gs.CosineHemisphere(axis=axes), gs.GGX(0.2, axis=axes), gs.Rayleigh(axis=axes)]
    u = draw(gs.UnitCube(3), 500)
    expected = np.choose((3 * u[:, 2:]).astype(int), [x.warp(u[:, :2]) for x in laws])
    assert_allclose(draw(gs.Mixture(laws)), expected, atol=1e-15)


def test_shared_axis_is_normalized_and_applied_once():
    def count_divisions(distribution):
        program = capture_kernel(lambda sampler: sampler.sample(distribution))[1].program
        return sum(node.op is Op.DIVIDE for node in program.nodes)

    axes = np.ones((2, 3))
    laws = [gs.CosineHemisphere(axis=axes), gs.UniformCone(0.1, axis=axes)]
    assert count_divisions(gs.Mixture(laws)) == count_divisions(laws[0])


def test_logpdf_is_accurate_where_every_pdf_underflows():
    laws = [gs.VonMisesFisher(1e4), gs.UniformCone(0.1), gs.VonMisesFisher(1e4, axis=(1, 0, 0))]
    d = [(1, 0, 1), (0, 1, 0), (0, 0, 1), (-1, 0, 0)]
    expected = special.logsumexp([x.logpdf(d) for x in laws], axis=0, b=[[0.1], [0.2], [0.7]])
    assert_allclose(gs.Mixture(laws, [1, 2, 7]).logpdf(d), expected, rtol=1e-14)
    assert gs.Mixture(laws, [0, 1, 0]).logpdf((1, 0, 0)) == -np.inf


@pytest.mark.parametrize("layout", [{}, {"scalar_first": False}, {"form": "matrix"}])
def test_rotation_mixture_has_layout_of_components_or_arguments(layout):
    def build_components(**options):
        return [gs.UniformRotation(max_angle=0.5, **options), gs.UniformRotation(**options)]

    first, second = build_components(**layout)
    u = draw(gs.UnitCube(4), 200)
    expected = np.where(u[:, 3] < 0.25, first.warp(u[:, :3]).T, second.warp(u[:, :3]).T).T
    inherited = gs.Mixture([first, second], [1, 3])
    for mixture in (inherited, gs.Mixture(build_components(), [1, 3], **layout)):
        assert_allclose(draw(mixture, 200), expected, atol=1e-15)
        assert_allclose(mixture.pdf(expected), 0.25 * first.pdf(expected) + 0.75)


@pytest.mark.parametrize(
    ("laws", "options", "message"),
    [
        ([gs.UniformRotation(), gs.UniformSphere()], {}, r"not UniformSphere\(\) at index 1"),
        ([gs.UniformRotation(), gs.UniformRotation(form="matrix")], {}, "one form.* at index 1"),
        ([gs.UniformRotation()], {"form": "euler"}, "form must be"),
        ([gs.UniformSphere()], {"form": "matrix"}, "form='matrix' is for rotations"),
    ],
)
def test_incompatible_components_raise(laws, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gs.Mixture(laws, **options)
