"""What an integrand may do, fused or in chunks. The reference is NumPy on the same samples."""

import gc
import math
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import gpusample as gs
from tests.support.helpers import assert_within, draw, get_epsilon
from tests.support.integrands import TRACED

PI = np.pi
SPHERE, COSINE = gs.UniformSphere(), gs.CosineHemisphere()


def mutate_aliased_value(d):
    start = position = d.x * 2
    position += d.y
    return position - start


@pytest.mark.parametrize("name", TRACED)
def test_traced_integrands(compiled, dtype, name):
    f, options = TRACED[name], {"device": compiled, "dtype": dtype}
    estimate = gs.Sampler(1, **options).mean(f, SPHERE, 2001)
    with np.errstate(all="ignore"):
        values = f(gs.Vec3(draw(SPHERE, 2001, **options))).astype(float)
    assert estimate.fused
    assert estimate.value == pytest.approx(
        values.mean(), abs=8 * get_epsilon(dtype) * abs(values).max()
    )
    assert estimate.stderr == pytest.approx(
        values.std(ddof=1) / math.sqrt(2001), rel=200 * get_epsilon(dtype)
    )


@pytest.mark.parametrize(
    "distribution", [SPHERE, gs.GGX(0.5, axis=(1, 0, 1))], ids=["constant_pdf", "weighted"]
)
def test_chunked_result_matches_fused(device, dtype, distribution):
    def compute_estimate(f, **options):
        sampler = gs.Sampler(1, device=device, dtype=dtype)
        return sampler.integrate(f, distribution, 150_001, **options), sampler.position

    fused, position = compute_estimate(lambda d: (d.x + d.z) ** 2)
    for f, options in (
        (lambda d: (d.array[:, 0] + d.array[:, 2]) ** 2, {}),
        (lambda d: np.sum((d * (1, 0, 1)).array, axis=-1) ** 2, {}),
        (lambda d: (np.asarray(d) @ [1, 0, 1]) ** 2, {"host": True}),
    ):
        chunked, end = compute_estimate(f, **options)
        assert not chunked.fused
        assert end == position
        assert chunked.value == pytest.approx(fused.value, rel=4 * get_epsilon(dtype))
        assert chunked.stderr == pytest.approx(fused.stderr, rel=1000 * get_epsilon(dtype))


@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_chunk_length_equal_to_vector_width(device, n):
    def f(d, u, a):
        return (d * np.array([1, 2, 3]) + d * d.z * a).x + (u * np.array([1, 5]))[1]

    distributions = (SPHERE, gs.UnitCube(2))
    fused, chunked = (
        gs.Sampler(1, device=name).mean(f, distributions, n, args=([2],), host=host)
        for name, host in (("cpu", False), (device, True))
    )
    assert_allclose(chunked.value, fused.value, rtol=1e-14)


def test_chunks_are_bounded_flat_arrays(device, dtype):
    sampler, chunk_lengths = gs.Sampler(1, device=device, dtype=dtype), []

    def f(d, k, v):
        array = d.array
        assert isinstance(array, sampler.xp.ndarray)
        assert (array.dtype, k.dtype) == (dtype, np.float64)
        assert array.shape == v.array.shape == (len(k), 3)
        chunk_lengths.append(len(k))
        return k + v.z

    args = (np.array([[1], [2]]), gs.Vec3(np.arange(9.0).reshape(3, 3)))
    estimate = sampler.mean(f, SPHERE, 70_000, args=args)
    assert estimate.value.tolist() == [[3, 6, 9], [4, 7, 10]]
    assert 6 * 70_000 <= sum(chunk_lengths) < 6 * 71_000
    assert max(chunk_lengths) <= sampler._backend.max_chunk_size


def test_scipy_function(device):
    estimate = gs.Sampler(1, device=device).mean(
        lambda d: special.j0(3 * d.z), SPHERE, 10**5, host=True
    )
    assert_within(estimate, special.itj0y0(3)[0] / 3)


@pytest.mark.parametrize(
    "f", [lambda d: 1 if d.z > 0 else 0, lambda d: max(d.z, 0), lambda d: d.x > 0 and d.y]
)
def test_python_branch_error_suggests_np_where(device, f):
    sampler = gs.Sampler(1, device=device)
    with pytest.raises(TypeError, match=r"np\.where\(d\.z > 0, a, b\)"):
        sampler.mean(f, SPHERE, 1)
    assert sampler.position == 0


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda d: d.z * np.arange(10), "captured array.*args="),
        (lambda d: gs.GGX(np.ones(10)).pdf(d), "alpha is a captured array"),
        (lambda d: d.array[:5], r"must return shape \(m,\).*not \(5, 3\)"),
        (lambda d: d.z - np.mean(d.z), "mean would combine different samples"),
        (lambda d: d.z / np.linalg.norm([d.x, d.y]), "f mixes different samples"),
        (lambda d: np.interp(d.z, [1, 0], [2, 3]), "needs xp to ascend"),
        (mutate_aliased_value, r"write `x = x \+ y`"),
        (lambda d: (d.z, d), "parts of one shape"),
        (lambda d: d.array.astype(str), "real or complex numbers"),
        (lambda d: None, "f must return a number"),
        (lambda d: (), "f must return a number"),
        (lambda: 1, "takes 0 positional"),
        (3, "f must be a function"),
    ],
)
def test_invalid_integrands_are_rejected(f, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gs.Sampler(1, device="cpu").mean(f, SPHERE, 10)


def test_reentrant_sampler_call_is_rejected():
    sampler = gs.Sampler(1, device="cpu")
    with pytest.raises(RuntimeError, match="cannot draw"):
        sampler.mean(lambda d: sampler.sample(SPHERE, len(d.array))[:, 0], SPHERE, 10)


def test_captured_values_are_read_on_each_call(device):
    sampler, entries, scale = gs.Sampler(1, device=device), np.array([1.0, 1.0]), [2.0]
    table = gs.Table(entries)

    def f(d):
        return scale[0] * table[d.z + 1]

    assert sampler.mean(f, SPHERE, 100).value == 2
    entries[:], scale[0] = 5, 3
    assert sampler.mean(f, SPHERE, 100).value == 15


@pytest.mark.parametrize("storage_dtype", [np.uint8, np.float32, np.float64])
def test_tables_round_down_and_clamp(device, dtype, storage_dtype):
    image = np.random.default_rng(0).integers(0, 255, (5, 7, 3)).astype(storage_dtype)[::-1]
    options = {"device": device, "dtype": dtype}
    d = draw(SPHERE, 3000, **options)
    i, j = (
        np.clip(np.floor(9 * d[:, 0]), 0, 4).astype(int),
        np.clip(np.floor(1e30 * d[:, 1]), 0, 6).astype(int),
    )
    table = gs.Table(image)
    color = gs.Sampler(1, **options).mean(lambda d: table[9 * d.x, 1e30 * d.y], SPHERE, 3000)
    assert color.fused == (device != "numpy")
    assert_allclose(color.value, image[i, j].mean(axis=0, dtype=float), rtol=2 * get_epsilon(dtype))
    rows = gs.Sampler(1, **options).mean(
        lambda d, k: table[k, 2, 1], SPHERE, 9, args=(np.arange(5),)
    )
    assert rows.value.tolist() == image[:, 2, 1].tolist()
    with pytest.raises(ValueError, match="f is nan"):
        gs.Sampler(1, **options).mean(lambda d: table[np.sqrt(d.x), 0, 0], SPHERE, 100)


def test_joint_distributions_consume_draws_in_order(device):
    distributions = (gs.UnitCube(2), COSINE, gs.UniformRotation())
    sampler = gs.Sampler(1, device=device)
    estimate = sampler.integrate(
        lambda u, d, q: u[0] * q.apply(d).z ** 2 + u[1], distributions, 500
    )
    u = draw(gs.UnitCube(7), 500)
    d, q = COSINE.warp(u[:, 2:4]), distributions[2].warp(u[:, 4:])
    values = (u[:, 0] * gs.rotate(q, d)[:, 2] ** 2 + u[:, 1]) / COSINE.pdf(d)
    assert estimate.value == pytest.approx(values.mean(), rel=1e-13)
    assert sampler.position == 3500


def test_warp_inside_integrand(device, dtype):
    """Two Henyey-Greenstein scatterings multiply their mean cosines."""

    def f(first, u, g):
        distribution = gs.HenyeyGreenstein(g, axis=first)
        second = distribution.warp(u)
        return second.z, 1 / distribution.pdf(second)

    distributions, g = (gs.HenyeyGreenstein(0.6), gs.UnitCube(2)), np.array([0.5, -0.3])
    estimate = gs.Sampler(1, device=device, dtype=dtype).mean(f, distributions, 40_000, args=(g,))
    assert estimate.fused == (device != "numpy")
    assert_within(estimate, np.stack([0.6 * g, [4 * PI] * 2], axis=1))


@pytest.mark.parametrize("count", [1, 3, 40])
def test_several_outputs_equal_separate_calls(device, count):
    def compute_estimate(f):
        return gs.Sampler(1, device=device).integrate(f, gs.VonMisesFisher(2), 3000)

    first, last = compute_estimate(lambda d: d.z + 0), compute_estimate(lambda d: d.z + (count - 1))
    for f in (
        lambda d: tuple(d.z + k for k in range(count)),
        lambda d: np.stack([d.z + k for k in range(count)], axis=-1),
    ):
        combined = compute_estimate(f)
        assert combined.value.shape == combined.stderr.shape == (count,)
        assert_allclose(combined.value[[0, -1]], [first.value, last.value], rtol=1e-14)
        assert_allclose(combined.stderr[[0, -1]], [first.stderr, last.stderr], rtol=1e-12)


def test_long_formula_falls_back_to_chunks():
    estimate = gs.Sampler(1, device="cpu").mean(
        lambda d: sum(d.z * 0 + k for k in range(9000)), SPHERE, 9
    )
    assert (estimate.value, estimate.fused) == (8999 * 4500, False)


def test_weight_is_finite_on_support_boundary(device, dtype):
    """This state's second draw is the maximum, which maps to the boundary."""
    before = gs.Sampler.from_state(2**64 - 1).skip(2**64 - 4).bits(1)
    for distribution in (
        COSINE,
        gs.ConedCosine(0.3),
        gs.PowerCosine(40),
        gs.GGX(0.01),
        gs.UniformCone(0.2),
    ):
        sampler = gs.Sampler.from_state(int(gs.asnumpy(before)[0]), device=device, dtype=dtype)
        assert math.isfinite(sampler.integrate(lambda d: d.z, distribution, 1).value)
    assert gs.asnumpy(sampler.from_state(int(gs.asnumpy(before)[0])).bits(2))[1] == 2**64 - 1


def test_view_factors_of_a_cube(device, dtype):
    def find_face_hits(u, d):
        x, y = u[0] + d.x / d.z, u[1] + d.y / d.z
        top = (abs(x - 0.5) < 0.5) & (abs(y - 0.5) < 0.5)
        side = (x > 1) & (abs(u[1] + d.y * (1 - u[0]) / d.x - 0.5) < 0.5)
        return top, side

    sampler = gs.Sampler(1, device=device, dtype=dtype, sequence="sobol")
    estimate = sampler.mean(find_face_hits, (gs.UnitCube(2), COSINE), 2**19)
    assert_within(estimate, [0.1998248957, (1 - 0.1998248957) / 4])
    assert estimate.stderr.max() < 2e-4


def test_ggx_albedo_table(device):
    def compute_smith_g1(cos, alpha):
        return 2 * cos / (cos + np.sqrt(alpha**2 + (1 - alpha**2) * cos**2))

    def compute_albedo(h, alpha, cos):
        view = gs.Vec3(np.sqrt(1 - cos**2), 0, cos)
        light = 2 * h.dot(view) * h - view
        weight = (
            compute_smith_g1(cos, alpha)
            * compute_smith_g1(light.z, alpha)
            * h.dot(view)
            / (cos * h.z)
        )
        return np.where(light.z > 0, weight, 0)

    alpha, cos = np.array([[1e-4], [0.5], [1.0]]), np.array([0.3, 1.0])
    table = gs.Sampler(1, device=device).mean(
        compute_albedo, gs.GGX(alpha), 60_000, args=(alpha, cos)
    )
    assert table.value.shape == (3, 2)
    assert_allclose(table.value[0], 1, atol=1e-4)
    # At α = 1, D is constant, and the albedo is 2 (1 - ln 2) / (1 + cos).
    assert (abs(table.value[2] - 2 * (1 - math.log(2)) / (1 + cos)) < 4 * table.stderr[2]).all()


def test_orientation_average_of_a_scatterer(device):
    """Debye's formula: cos(k · R r) averages to sin(kr) / kr."""
    k = np.array([0.5, 2.0, 7.0])
    estimate = gs.Sampler(1, device=device).integrate(
        lambda q, k: np.cos(k * q.apply((0.6, 0, 0.8)).y), gs.UniformRotation(), 50_000, args=k
    )
    assert_within(estimate, np.sin(k) / k)


def test_vectors_in_args(device):
    sampler = gs.Sampler(1, device=device)
    assert sampler.mean(lambda d, p: p[2] + 0 * d.dot(p), SPHERE, 9, args=((0, 0, 5),)).value == 5
    for f in (lambda d, p: p[2], lambda d, p: d.dot(p), lambda d, p: np.linalg.norm(p)):
        with pytest.raises(TypeError, match=r"gpusample\.Vec3"):
            sampler.mean(f, SPHERE, 9, args=([0, 0, 5],))
    rotated = sampler.mean(
        lambda d, q: q.apply((0, 1, 0)), SPHERE, 9, args=(gs.Quat([3, 3, 0, 0]),)
    )
    assert_allclose(rotated.value, [0, 0, 1], atol=1e-15)


def test_cached_distribution_trace_has_no_stale_state(compiled):
    def compute_estimates(device):
        return [
            getattr(gs.Sampler(seed, device=device, sequence=sequence), method)(
                f, distribution, 4096
            ).value
            for seed, sequence in ((1, "xorshift64*"), (2, "xorshift64"), (3, "philox"))
            for method in ("mean", "integrate")
            for f in (lambda d: d.z, lambda d: 2 + d.x * d.z)
            for distribution in (gs.PowerCosine(0.2), gs.PowerCosine(0.5), gs.UniformCone(0.5))
        ]

    assert_allclose(compute_estimates(compiled), compute_estimates("numpy"), rtol=1e-12)


def test_constant_pdf_follows_the_parameters_between_calls():
    for angle in (0.1, 1.0):
        estimate = gs.Sampler(1, device="numpy").integrate(lambda d: 1, gs.UniformCone(angle), 100)
        assert estimate.value == pytest.approx(2 * np.pi * (1 - np.cos(angle)))


def test_repeated_calls_see_every_change():
    """Programs are cached by the integrand's nodes, which follow the distribution's cached ones."""
    sampler, state = gs.Sampler(1, device="cpu", sequence="sobol"), {}
    distributions = gs.CosineHemisphere(), gs.PowerCosine(2.0), gs.PowerCosine(3.0)

    def f(d):
        return state["scale"] * d.z ** state["power"]

    for power, scale in ((3, 1.0), (3, 2.0), (4, 2.0), (3, 1.0)):
        state.update(power=power, scale=scale)
        for exponent, distribution in enumerate(distributions, 1):
            integral, mean = (x(f, distribution, 2**14) for x in (sampler.integrate, sampler.mean))
            expected_mean = scale * (exponent + 1) / (exponent + 1 + power)
            assert integral.value == pytest.approx(scale * 2 * np.pi / (power + 1), rel=1e-3)
            assert mean.value == pytest.approx(expected_mean, rel=1e-3)


def test_integrand_is_released_without_garbage_collection():
    def f(d):
        return d.z**3

    sampler, reference = gs.Sampler(1, device="cpu"), weakref.ref(f)
    gc.disable()
    try:
        sampler.integrate(f, gs.CosineHemisphere(), 1000)
        del f
        assert reference() is None
    finally:
        gc.enable()
