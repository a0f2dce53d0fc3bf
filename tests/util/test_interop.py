"""PyTorch, JAX, SciPy and Mitsuba, with the real libraries."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpusample as gs
from tests.support.devices import EMULATED
from tests.support.helpers import draw, import_or_skip

pytestmark = pytest.mark.xdist_group("interop")
SPHERE = gs.UniformSphere()
NORMALS = np.random.default_rng(0).normal(size=(300, 3))
requires_gpu = pytest.mark.skipif(EMULATED, reason="it needs a real GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=requires_gpu)])
def torch_device(request):
    return request.param


def test_torch_parameters_and_out_are_not_copied(torch_device, dtype):
    torch, sampler = import_or_skip("torch"), gs.Sampler(1, device=torch_device, dtype=dtype)
    normals = torch.tensor(NORMALS.astype(dtype), device=torch_device)
    distribution, out = gs.CosineHemisphere(axis=normals), torch.zeros_like(normals)
    normals.neg_()  # The distribution holds no copy, so this affects it.
    assert sampler.sample(distribution, out=out) is out
    expected = draw(
        gs.CosineHemisphere(axis=-NORMALS.astype(dtype)), device=torch_device, dtype=dtype
    )
    assert_array_equal(out.cpu().numpy(), expected)
    result = sampler.sample(SPHERE, 5)
    torch.from_dlpack(result).zero_()
    assert not gs.asnumpy(result).any()


def test_torch_args_and_network_integrand(torch_device):
    torch, sampler = import_or_skip("torch"), gs.Sampler(1, device=torch_device, dtype="float32")
    scales, vectors = (
        torch.tensor([1, 2, 3], device=torch_device),
        gs.Vec3(torch.eye(3, device=torch_device)),
    )
    estimate = sampler.mean(lambda d, a, v: a * v.z, SPHERE, 10, args=(scales, vectors))
    assert (estimate.value.tolist(), estimate.fused) == ([0, 0, 3], True)
    network = torch.nn.Linear(3, 2, device=torch_device)
    estimate = sampler.mean(lambda d: network(torch.from_dlpack(d.array)), SPHERE, 10**5)
    assert (abs(estimate.value - gs.asnumpy(network.bias)) < 5 * estimate.stderr).all()


def test_unsupported_tensors_raise():
    torch, sampler = import_or_skip("torch"), gs.Sampler(1, device="cpu", dtype="float32")
    for call, message in (
        (
            lambda: sampler.sample(SPHERE, out=torch.zeros(2, 3, requires_grad=True)),
            "out requires grad",
        ),
        (lambda: sampler.sample(SPHERE, out=torch.zeros(3, 2).T), "out must be C-contiguous"),
        (
            lambda: sampler.sample(SPHERE, out=torch.zeros(1, 3).expand(4, 3)),
            "out must be C-contiguous",
        ),
        (lambda: gs.GGX(1, axis=torch.ones(2, 3, requires_grad=True)), "axis requires grad"),
        (lambda: gs.GGX(torch.ones(2, dtype=torch.bfloat16)), "alpha must be real numbers"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@requires_gpu
def test_kernels_are_ordered_with_torch_stream():
    torch, sampler = import_or_skip("torch"), gs.Sampler(1, device="cuda", dtype="float32")
    with torch.cuda.stream(torch.cuda.Stream()):
        out = torch.empty(10**8, 3, device="cuda")
        sampler.sample(SPHERE, out=out)
        torch.cuda._sleep(10**8)
        out.zero_()
        sampler.sample(SPHERE, out=out)
        assert out[-1000:].norm(dim=1).min().item() > 0.999


def test_jax_arrays_are_inputs_but_never_outputs():
    jax = import_or_skip("jax")
    normals = jax.numpy.asarray(NORMALS, np.float32)
    sampler = gs.Sampler(1, dtype="float32")
    result = sampler.sample(gs.GGX(jax.numpy.float32(0.5), axis=normals))
    expected = draw(gs.GGX(0.5, axis=NORMALS.astype(np.float32)), dtype="float32")
    assert_array_equal(np.asarray(jax.dlpack.from_dlpack(result)), expected)
    assert (
        sampler.mean(lambda d, a: a, SPHERE, 2, args=normals[:2, 0]).value.tolist()
        == normals[:2, 0].tolist()
    )
    with pytest.raises(TypeError, match="out cannot be a JAX array"):
        sampler.sample(SPHERE, out=normals)


@pytest.fixture(scope="module")
def mi():
    mitsuba = import_or_skip("mitsuba")
    mitsuba.set_variant("scalar_rgb")
    return mitsuba


def test_warp_and_pdf_match_mitsuba(mi):
    """Mitsuba works in float32, and some of its maps reverse the direction of u2."""
    warp = mi.warp
    ggx = mi.MicrofacetDistribution(mi.MicrofacetType.GGX, 0.3, False)
    phase = mi.load_dict({"type": "hg", "g": -0.6})
    medium, context = mi.MediumInteraction3f(), mi.PhaseFunctionContext(None)
    medium.wi = [0, 0, -1]
    cases = [
        (SPHERE, warp.square_to_uniform_sphere_pdf),
        (gs.UniformHemisphere(), warp.square_to_uniform_hemisphere_pdf),
        (gs.CosineHemisphere(), warp.square_to_cosine_hemisphere_pdf),
        (gs.UniformCone(0.7), lambda d: warp.square_to_uniform_cone_pdf(d, np.cos(0.7))),
        (gs.VonMisesFisher(9), lambda d: warp.square_to_von_mises_fisher_pdf(d, 9)),
        (gs.GGX(0.3), lambda d: ggx.pdf([0, 0, 1], d)),
        (gs.HenyeyGreenstein(-0.6), lambda d: phase.eval_pdf(context, medium, d)[1]),
    ]
    for distribution, pdf in cases:
        points = draw(distribution, 200)
        assert_allclose(
            distribution.pdf(points), [pdf(mi.Vector3f(*d)) for d in points.tolist()], rtol=2e-5
        )
    u = draw(gs.UnitCube(2), 200)
    for distribution, reference_warp in (
        (SPHERE, warp.square_to_uniform_sphere),
        (gs.GGX(0.3), lambda u: ggx.sample([0, 0, 1], [u[1], u[0]])[0]),
    ):
        assert_allclose(
            distribution.warp(u), [list(reference_warp(x)) for x in u.tolist()], atol=2e-5
        )
