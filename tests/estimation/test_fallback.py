"""When an integrand runs in chunks, the reported reason, and errors in single samples."""

import math
import signal

import numpy as np
import pytest
from scipy import special

import gpusample as gs
from gpusample.compiler import numpy_functions
from tests.support.helpers import assert_within, start_python

SPHERE = gs.UniformSphere()


def iterate_sine(d, step_count=1000):
    x = d.z
    for _ in range(step_count):
        x = np.sin(x + d.x)
    return x


@pytest.mark.parametrize(
    ("f", "options", "reason"),
    [
        (lambda d: d.z, {}, None),
        (lambda d: d.z, {"host": True}, "host=True"),
        (lambda d: special.j0(d.z), {}, "the ufunc j0"),
        (lambda d: np.interp(d.z, [0, 1], [0, 1], period=2), {}, "np.interp with these arguments"),
        (lambda d: d.z.reshape(-1), {}, "AttributeError"),
        (iterate_sine, {}, "to compile for 1,000 samples"),
    ],
)
def test_fallback_reason(compiled, f, options, reason):
    estimate = gs.Sampler(1, device=compiled).mean(f, SPHERE, 1000, **options)
    assert estimate.fused == (reason is None)
    assert reason in estimate.fallback_reason if reason else estimate.fallback_reason is None


def test_compiler_bug_is_raised(monkeypatch):
    monkeypatch.setattr(numpy_functions, "apply_op", None)
    with pytest.raises(TypeError, match="not callable"):
        gs.Sampler(1, device="cpu").mean(lambda d: np.sinc(d.z), SPHERE, 10)


@pytest.mark.parametrize(("handler", "status"), [("pass", 0), ("raise", -signal.SIGINT)])
def test_ctrl_c_interrupts_a_long_compilation(handler, status):
    code = (
        "import gpusample as gs; from gpusample.backends.cpu import jit\n"
        "from tests.estimation.test_fallback import SPHERE, iterate_sine\n"
        "optimize = jit._optimize_module\n"
        "jit._optimize_module = lambda *args: (print(flush=True), optimize(*args))\n"
        "try: gs.Sampler(1, device='cpu').mean(lambda d: iterate_sine(d, 120), SPHERE, 10**11)\n"
        f"except KeyboardInterrupt: print('compiling:', jit._lock.locked()); {handler}"
    )
    with start_python("-c", code) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[0], process.returncode) == ("compiling: True\n", status)


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize(
    ("f", "advice"),
    [
        (lambda d: math.exp(d.z), "np.exp for math.exp"),
        (lambda d: math.acos(d.z) * math.pi, "Write np.acos for math.acos,"),
        (lambda d: float(d.z), r"np\.exp.*np\.vectorize\(function, otypes=\[float\]\)"),
    ],
)
def test_scalar_function_names_its_numpy_form(device, host, f, advice):
    with pytest.raises(TypeError, match=advice):
        gs.Sampler(1, device=device).mean(f, SPHERE, 100, host=host)


def test_result_that_turns_complex_names_the_complex_form():
    sampler = gs.Sampler(1, device="cpu")
    with pytest.raises(ValueError, match=r"np\.sqrt\(x \+ 0j\) for np\.emath\.sqrt"):
        sampler.mean(lambda d: np.emath.sqrt(d.z + 0.9999), SPHERE, 10**5)
    estimate = sampler.mean(lambda d: np.sqrt(d.z + 0.9999 + 0j), SPHERE, 10**5)
    assert_within(estimate, 1.9999**1.5 / 3)


@pytest.mark.parametrize(
    "f", [lambda d: np.array([[d.x, 0], [0, d.z]]), lambda d: np.stack([d.x, 0])]
)
def test_ragged_array_names_the_nested_list_form(device, f):
    with pytest.raises(ValueError, match=r"\[\[d\.x, 0\], \[0, d\.z\]\] without np\.array"):
        gs.Sampler(1, device=device).mean(f, SPHERE, 100)


@pytest.mark.parametrize("host", [False, True])
def test_nan_from_arccos_names_angle_to(device, host):
    with pytest.raises(ValueError, match=r"f is nan at sample.*angle_to"):
        gs.Sampler(1, device=device).mean(lambda d: np.arccos(d.dot(d)), SPHERE, 999, host=host)


@pytest.mark.parametrize("host", [False, True])
def test_invalid_parameter_raises_only_if_nan_reaches_output(device, host):
    def compute_mean(f):
        sampler = gs.Sampler(1, device=device)
        return sampler.mean(f, gs.UnitCube(2), 999, args=([0.3, 10.0],), host=host)

    with pytest.raises(ValueError, match=r"nan at sample 0 in row 1.*angle must be in.*not 10.0$"):
        compute_mean(lambda u, c: gs.ConedCosine(c).warp(u).z)
    guarded = compute_mean(lambda u, c: np.where(c < 1, gs.ConedCosine(c).warp(u).z, 7))
    assert guarded.value[1] == 7


def test_parameter_changed_after_construction_is_named():
    g = np.array([0.1, 0.2])
    distribution = gs.HenyeyGreenstein(g)
    g[1] = 3
    with pytest.raises(ValueError, match=r"g must be in \(-1, 1\), not 3.0 in row 1"):
        gs.Sampler(1, device="cpu").mean(lambda d: d.z > 0, distribution, 10)


class Cap(gs.DirectionLaw):
    """Uniform on z > 1 - height, with a density that claims z > 1 - height · `coverage`."""

    def __init__(self, height, coverage=1.0):
        self.height, self.coverage = height, coverage

    def transform(self, u):
        z = 1 - self.height * u[1]
        radius, phi = np.sqrt(1 - z * z), 2 * np.pi * u[0]
        return radius * np.cos(phi), radius * np.sin(phi), z

    def density(self, d):
        return np.where(d.z > 1 - self.height * self.coverage, 1 / (2 * np.pi * self.height), 0)


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize("coverage", [0.5, 0.999])
def test_sample_without_density_is_refused(device, dtype, host, coverage):
    sampler = gs.Sampler(1, device=device, dtype=dtype)
    with pytest.raises(ValueError, match=r"density is not positive at its own sample \d+, which"):
        sampler.integrate(lambda u, d: 1.0, (gs.UnitCube(1), Cap(2, coverage)), 20_000, host=host)


def test_sample_rounded_onto_the_edge_counts_as_zero(device):
    """In float32, 3% of this cap's samples round to the z of its edge."""
    height = 2.0**-20
    estimate = gs.Sampler(1, device=device, dtype="float32").integrate(
        lambda d: 1, Cap(height), 9999
    )
    assert_within(estimate, 2 * np.pi * height * 31 / 32)
