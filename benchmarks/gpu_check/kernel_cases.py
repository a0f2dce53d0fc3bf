"""A call for each type of kernel, compared between the GPU and the NumPy reference."""

import numpy as np

import gpusample as gs
from benchmarks.workload import scale_count, select_cases
from tests.support.directional import build_directional_distributions
from tests.support.distributions import WideCube, build_distributions

# Odd, and large enough for several grid strides on the largest GPU.
STRIDED_COUNT = scale_count(4_000_037, 20_011)
SAMPLE_COUNT = scale_count(50_021)
#: Absolute and relative. A wrong draw or index is an error of order 1.
TOLERANCES = {"float32": 1e-4, "float64": 1e-10}


def _create_input(sampler, distribution):
    """Return samples that are identical for both devices, on the device of `sampler`."""
    source = gs.Sampler(2, device="numpy", dtype=sampler.dtype)
    return sampler.xp.asarray(source.sample(distribution, SAMPLE_COUNT))


def _make_sample_call(distribution, count=SAMPLE_COUNT):
    return lambda sampler: sampler.sample(distribution, count)


def _make_axes_call(name, scale=1.0):
    def call(sampler):
        axes = gs.asnumpy(_create_input(sampler, gs.UniformSphere())) * scale
        return sampler.sample(build_distributions(sampler.xp.asarray(axes))[name])

    return call


def _sample_unaligned(sampler):
    out = sampler.xp.zeros((SAMPLE_COUNT + 2, 3), sampler.dtype)
    sampler.sample(gs.UniformSphere(), out=out[1:-1])
    return out


def _make_integrate_call(f, distribution, count=SAMPLE_COUNT, **options):
    def call(sampler):
        estimate = sampler.integrate(f, distribution, count, progress=False, **options)
        return np.array([estimate.value, estimate.stderr])

    return call


def _make_array_call(function, *distributions):
    return lambda sampler: function(*(_create_input(sampler, x) for x in distributions))


def _apply_elementary_functions(d):
    return np.exp(d.x) * np.cos(5 * d.y), np.log(2 + d.x) * (d.z + 2) ** 2.3, np.arctan(d.x)


def list_cases():
    """Yield (name, function of a sampler, sampler options) for each case."""
    sphere, rotation, cosine = gs.UniformSphere(), gs.UniformRotation(), gs.CosineHemisphere()
    fisher, table = gs.VonMisesFisher(3, axis=(1, 2, 2)), gs.Table([1.0, 3.0, 2.0])
    for sequence in select_cases(("xorshift64*", "xorshift64", "philox", "sobol")):
        options = {"sequence": sequence}
        yield f"uniforms, {sequence}", _make_sample_call(gs.UnitCube(2), STRIDED_COUNT), options
        yield (
            f"reduce, {sequence}",
            _make_integrate_call(lambda d: d.z**3, cosine, STRIDED_COUNT),
            options,
        )
    for name, distribution in select_cases(build_distributions().items()):
        yield f"fill, {name}", _make_sample_call(distribution), {}
    for name, distribution in select_cases(build_directional_distributions().items()):
        yield f"fill, {name}", _make_sample_call(distribution), {}
    for name in select_cases(build_distributions((0, 0, 1))):
        yield f"fill, {name} with axes", _make_axes_call(name), {}
    batch = {"args": (np.linspace(0, 1, 7),)}
    calls = {
        "fill, strided": _make_sample_call(sphere, STRIDED_COUNT),
        "fill, short axes": _make_axes_call("hemisphere", 1e-37),
        "fill, unaligned": _sample_unaligned,
        "fill, unstaged": _make_sample_call(WideCube(25)),
        "bits": lambda sampler: sampler.bits(SAMPLE_COUNT),
        "reduce, elementary functions": _make_integrate_call(_apply_elementary_functions, sphere),
        "reduce, batch and table": _make_integrate_call(
            lambda d, a: a + table[d.z**2], sphere, **batch
        ),
        "reduce, host": _make_integrate_call(lambda d: d.z**2, sphere, host=True),
        "warp": _make_array_call(fisher.warp, gs.UnitCube(2)),
        "pdf": _make_array_call(fisher.pdf, sphere),
        "rotate": _make_array_call(gs.rotate, rotation, sphere),
        "compose": _make_array_call(gs.compose, rotation, rotation),
    }
    yield from ((name, call, {}) for name, call in calls.items())


def compare_with_reference(name, call, dtype, options):
    actual, expected = (
        gs.asnumpy(call(gs.Sampler(1, device=device, dtype=dtype, **options)))
        for device in ("cuda", "numpy")
    )
    if name.startswith(("bits", "uniforms")):
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        tolerance = TOLERANCES[dtype]
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, False, strict=True)
        print(f"{name}, {dtype}: maximum error {abs(actual - expected).max():.1e}")
