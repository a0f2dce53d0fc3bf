"""One function gives one result, fused or in chunks, on every device."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

import gpusample as gs
from tests.support.helpers import assert_within, draw

SPHERE = gs.UniformSphere()
PATHS = [("cpu", False), ("cpu", True), ("numpy", False), ("cuda", False), ("cuda", "chunks")]


def compute_mean(path, f, n=101, args=(), dtype="float64"):
    """The path "chunks" makes f untraceable, so that it runs on the device's arrays."""
    device, host = path
    function = (lambda d, *rest: (d.array, f(d, *rest))[1]) if host == "chunks" else f
    sampler = gs.Sampler(1, device=device, dtype=dtype)
    return sampler.mean(function, SPHERE, n, args=args, host=host is True, shared=True)


def combine(templates, *operands):
    return st.builds(str.format, st.sampled_from(templates), *operands)


def build_expressions():
    """Discontinuous operations get operands that every path computes exactly."""
    booleans = st.recursive(
        st.sampled_from(["(d.x > 0)", "(d.y < 0.3)", "flag", "(k > 1)", "np.isfinite(d.z // 0)"]),
        lambda x: combine(
            [
                *("({} + {})", "({} * {})", "({} ^ {})", "(~{} | {})", "(abs({}) + {})"),
                *("np.fmax({}, {})", "np.minimum({}, {})", "(np.zeros_like({}) + {})"),
                *("np.where(d.z > 0, {}, {})", "(np.floor({}) + {})", "({} < {})"),
            ],
            x,
            x,
        ),
        max_leaves=3,
    )
    integers = st.sampled_from(["k", "byte", "half", "np.floor(4 * d.x)", "(k - k)", "(k * 0 - 3)"])
    exact = st.one_of(
        integers,
        combine(["({} // {})", "({} % {})", "({} * {})", "({} - {})"], integers, integers),
        combine(
            ["({} ** 2 + {} ** 2 + 0.0)", "({} + {} + 0.0)", "({} * 1.0 - {})"], booleans, booleans
        ),
        combine(["({} * {})", "({} + {})"], booleans, integers),
        combine(["10.0 ** -abs({})", "(10**k + {})", "np.sign({})", "2 ** ({} % 5 - 9)"], integers),
        st.sampled_from(
            [
                *("d.x", "d.y", "d.z", "(d.x // 0)", "(d.y // np.inf)", "(d.z % -0.25)"),
                "np.interp(d.z, [-1, 0, 0.5, 1], [-np.inf, 0, np.inf, np.inf])",
                "np.interp(d.x, [-np.inf, -0.5, 0.5, np.inf], [1, 2, 2, 5])",
                *("np.linalg.norm(d, 1)", "np.amax(np.abs(d))", "np.sum(d > 0)"),
            ]
        ),
    )
    # arctan keeps infinities finite, and every operand near 1, where rounding errors stay small.
    bounded = combine(["np.where(np.isnan({0}), 2.0, np.arctan({0} + 0.0))"], exact)
    return st.recursive(
        bounded,
        lambda x: combine(
            [
                *("({} + {})", "({} - {})", "({} * {})", "np.maximum({}, {})"),
                *("np.where(d.x < 0, {}, {})", "({} / (2 + np.cos({})))", "np.hypot({}, {})"),
                *("(np.exp(1j * {}) / (3j + {})).imag", "abs(np.sqrt({} + 2j) * {})"),
            ],
            x,
            x,
        ),
        max_leaves=5,
    )


@settings(max_examples=30)
@given(expression=build_expressions())
def test_random_expressions_agree_on_all_paths(expression):
    f = eval(f"lambda d, flag, k, byte, half: {expression}", {"np": np})
    flag, k = np.array([True, False, True]), np.array([0, 2, 20])
    byte, half = np.array([200, 3, 255], np.uint8), np.array([300, 0.5, -2], np.float16)
    d = gs.Vec3(draw(SPHERE, 101, device="numpy"))
    with np.errstate(all="ignore"):
        rows = zip(flag, *(x.astype(float) for x in (k, byte, half)), strict=True)
        expected = [np.mean(f(d, *row)) for row in rows]
    for path in PATHS[:4]:
        estimate = compute_mean(path, f, args=(flag, k, byte, half))
        assert estimate.fused == (path in (("cpu", False), ("cuda", False))), (
            estimate.fallback_reason
        )
        assert_allclose(estimate.value, expected, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("path", PATHS, ids=str)
@pytest.mark.parametrize(
    ("f", "argument", "expected"),
    [
        (lambda d, a: a + a, np.array([200], np.uint8), [400]),
        (lambda d, a: a * a, np.array([300], np.float16), [90_000]),
        (lambda d, k: 10**k, [20, -1], [1e20, 0.1]),
        (lambda d, k: k & 6, np.array([3, 12], np.int8), [2, 4]),
        (lambda d, k: np.array([5.0, 7.0])[k], np.array([1, 0], np.uint8), [7, 5]),
        (lambda d, on: ~on, [True, False], [0, 1]),
        (lambda d, on: on + (d.z > -2), [True, False], [1, 1]),
        (lambda d, a: (d.z > -2) ** 2 + (d.x > -2) ** 2, 0, 2),
        (lambda d, a: np.arctan(abs(d.z) // a), 0.0, np.pi / 2),
        (lambda d, a: np.exp(np.interp(d.z - 2, [-4, -1, 1], [-np.inf, 0, 0])), 0, 0),
        (lambda d, v: v.dot(v), gs.Vec3(np.array([[200, 200, 100]], np.int16)), [90_000]),
        (lambda d, c: c * c, [1 + 2j, 3], [-3 + 4j, 9]),
        (lambda d, v: np.linalg.norm(v), gs.Vec3(np.array([[3j, 4, 0]])), [5]),
    ],
)
def test_argument_dtypes_have_same_semantics_on_all_paths(path, f, argument, expected):
    assert_allclose(compute_mean(path, f, args=(argument,)).value, expected, rtol=1e-14)


def test_integer_that_float64_would_round_is_refused():
    with pytest.raises(ValueError, match=r"args\[0\] holds 9007199254740993"):
        compute_mean(PATHS[0], lambda d, k: k % 2, args=([2**53 + 1],))


@pytest.mark.parametrize("path", PATHS, ids=str)
@pytest.mark.parametrize(
    ("f", "args", "scale"),
    [
        (lambda d: 1e-50 * d.z**2, (), 1e-50),
        (lambda d: 1e-50 * d.z**2 * 1e50, (), 1),
        (lambda d: d.z**2 / 1e-60, (), 1e60),
        (lambda d, h: h * h * d.z**2, ([1, 6.6e-34],), np.array([1, 6.6e-34]) ** 2),
        (lambda d: np.interp(d.z**2, [0, 1], [0, 1e-45]), (), 1e-45),
        (lambda d: gs.Table(np.full(2, 1e-70))[d.z] * d.z**2, (), 1e-70),
    ],
)
def test_constants_outside_the_range_of_float32(path, f, args, scale):
    expected = scale * np.mean(
        draw(SPHERE, 101, device="numpy", dtype="float32")[:, 2] ** 2.0, dtype=float
    )
    assert_allclose(compute_mean(path, f, args=args, dtype="float32").value, expected, rtol=1e-5)


@pytest.mark.parametrize("path", PATHS, ids=str)
def test_masked_result_is_refused(path):
    with pytest.raises(ValueError, match="result of f has masked entries"):
        compute_mean(path, lambda d: np.ma.sqrt(d.z))


MATRIX = np.array([[1, 2, 0], [0, 3, -1], [4, 0, 0.5]])
#: A spelling on a Vec3, and the same function of an array (m, 3).
VECTOR_SPELLINGS = [
    (lambda d: np.abs(np.dot(MATRIX, d)), lambda a: abs(a @ MATRIX.T)),
    (lambda d: np.dot(d, MATRIX) + np.matmul(MATRIX, d), lambda a: a @ (MATRIX + MATRIX.T)),
    (lambda d: np.linalg.norm(d - (0, 0, 2), 2), lambda a: np.linalg.norm(a - (0, 0, 2), axis=1)),
    (
        lambda d: [np.linalg.norm(d, order) for order in (0, 1, 3, np.inf, -np.inf)],
        lambda a: np.transpose([np.linalg.norm(a, x, 1) for x in (0, 1, 3, np.inf, -np.inf)]),
    ),
    (lambda d: np.amax(d) - np.amin(d, axis=1) + d.sum(), lambda a: np.ptp(a, 1) + a.sum(1)),
    (
        lambda d: (np.all(d > -0.5), (d > 0.5).any()),
        lambda a: np.c_[a.min(1) > -0.5, a.max(1) > 0.5],
    ),
    (lambda d: np.maximum(d, 0) * np.exp(d) + np.clip(d, 0, 0.5), None),
    (lambda d: np.where(d > 0, d, np.array([1, 2, 3]) * d), None),
    (lambda d: np.vecdot(d, (1, 2, 3)) + np.inner(d, d), lambda a: a @ (1, 2, 3) + 1),
    (
        lambda d: d.dot((d.z, 0, 1)) + (d * [d.x, d.y, 2]).cross((0, d.x, 0)).z,
        lambda a: a[:, 2] * (a[:, 0] + 1) + a[:, 0] ** 3,
    ),
    (
        lambda d: [[d.x, 0, 0], [0, 1, d.y], [0, 0, 1]] @ d,
        lambda a: a * np.c_[a[:, 0], 1 + a[:, 2], a[:, 0] ** 0],
    ),
    (
        lambda d: gs.VonMisesFisher(0.5, axis=(d.x, d.y, 0)).pdf(d),
        lambda a: np.exp(0.5 * np.hypot(a[:, 0], a[:, 1])) / (8 * np.pi * np.sinh(0.5)),
    ),
    (lambda d: d.angle_to((0, 0, 5)), lambda a: np.arccos(a[:, 2])),
    (
        lambda d: MATRIX @ (np.outer(d, d) * d.z - np.eye(3) / 3) @ MATRIX + d,
        lambda a: (
            MATRIX @ (np.einsum("mi,mj,m->mij", a, a, a[:, 2]) - np.eye(3) / 3) @ MATRIX
            + a[:, None]
        ),
    ),
]


@pytest.mark.parametrize("path", PATHS, ids=str)
@pytest.mark.parametrize(("f", "on_array"), VECTOR_SPELLINGS)
def test_numpy_functions_of_vectors(path, f, on_array):
    estimate = compute_mean(path, f)
    assert estimate.fused == (path in (("cpu", False), ("cuda", False))), estimate.fallback_reason
    expected = np.mean((on_array or f)(draw(SPHERE, 101, device="numpy")), axis=0)
    assert_allclose(estimate.value, expected, rtol=1e-12, atol=1e-14)


def test_angle_to_is_accurate_at_both_poles():
    a = gs.Vec3(np.array([[1, 1e-12, 0], [-1e200, 1e188, 0], [0, 3, 0]]))
    assert_allclose(a.angle_to((1e-200, 0, 0)), [1e-12, np.pi - 1e-12, np.pi / 2], rtol=1e-15)


COMPLEX_FUNCTIONS = [
    lambda z: np.exp(2j * z.real) + (1 - z) / (z + 3j) - z.conj() * z.imag,
    lambda z: np.sqrt(z) + np.log(z) + np.sqrt(z.real + 0j) + z**0.3 + 2**z + z**-3 + z**z,
    lambda z: np.sin(z) * np.cos(z) + np.sinh(z) / np.cosh(z) + 1e200 / (z * 1e200),
    lambda z: np.where(z.real > 0, z, 1j) * abs(z) + np.angle(z) + np.polyval([1j, 2, 3], z),
    lambda z: np.interp(z.real, [-1, 1], [1j, 2]) + np.polyval([1, 2j], z.imag) + (z == z) * 1j,
]


@pytest.mark.parametrize("function", COMPLEX_FUNCTIONS)
def test_complex_functions_are_fused(compiled, function):
    estimate = compute_mean((compiled, False), lambda d: function(d.x + 1j * d.y))
    x, y, _ = draw(SPHERE, 101, device="numpy").T
    assert estimate.fused, estimate.fallback_reason
    assert estimate.value == pytest.approx(function(x + 1j * y).mean(), rel=1e-12)


@pytest.mark.parametrize("path", PATHS, ids=str)
@pytest.mark.parametrize("n", [1, 3, 7, 50])
@pytest.mark.parametrize(
    "f",
    [
        lambda d: [[a * b * 1j for b in d] for a in (*d, *d, d.x)],
        lambda d: np.array([[a * b * 1j for b in d] for a in (*d, *d, d.x)]),
        lambda d: 1j * d.array[:, [0, 1, 2, 0, 1, 2, 0], None] * d.array[:, None],
        lambda d: tuple(1j * d.array * a[:, None] for a in (*d, *d, d.x)),
    ],
)
def test_nested_results_keep_their_shape(path, n, f):
    d = draw(SPHERE, n, device="numpy")
    expected = 1j * (d.T @ d / n)[[0, 1, 2, 0, 1, 2, 0]]
    assert_allclose(compute_mean(path, f, n).value, expected, atol=1e-15)


@pytest.mark.parametrize(("compiled", "dtype"), [("cpu", "f4"), ("cpu", "f8"), ("cuda", "f4")])
def test_243_outputs_are_fused(compiled, dtype):
    def f(d):
        powers = [d.z**k if k < 17 else d.z**16 * k for k in range(1, 82)]
        return [[x * scale for scale in (1, 1e-25, -3)] for x in powers]

    fused, reference = (
        gs.Sampler(1, device=device, dtype=dtype).mean(f, SPHERE, 17_001)
        for device in (compiled, "numpy")
    )
    assert (fused.fused, fused.value.shape) == (True, (81, 3))
    assert (abs(fused.value - reference.value) < 1e-3 * reference.stderr).all()
    assert_allclose(fused.stderr, reference.stderr, rtol=1e-4)


def test_many_captured_constants_are_fused(compiled):
    def f(d):
        x = d.z
        for _ in range(600):
            x = x * 0.999 + 0.25
        return x

    estimate = compute_mean((compiled, False), f)
    assert estimate.fused
    assert estimate.value == pytest.approx(f(gs.Vec3(draw(SPHERE, 101, device="cpu"))).mean())


def test_host_function_runs_unchanged_on_a_gpu():
    lengths = []

    def f(d):
        values = special.j0(3 * np.asarray(d)[:, 2])
        lengths.append(len(values))
        return values

    estimate = gs.Sampler(1, device="cuda").mean(f, SPHERE, 200_000)
    assert_within(estimate, special.itj0y0(3)[0] / 3)
    assert max(lengths) <= 65_536


QUARTER_TURN, IDENTITY = np.array([1.0, 0, 0, 1]), np.array([1.0, 0, 0, 0])


def test_components_give_points_on_every_path():
    def f(u):
        a, b = u
        vectors = (
            gs.rotate(QUARTER_TURN, (a, b, 0)),
            gs.rotate([1, 0, 0, a], (1, 0, 0)),
            gs.rotate(
                [[np.cos(a), -np.sin(a), 0], [np.sin(a), np.cos(a), 0], [0, 0, 1]], (1, 0, 0)
            ),
            gs.CosineHemisphere().warp([a, b]),
            gs.UniformCone(a).warp((0.3, 0.5)),
        )
        rotations = gs.compose((1, a, b, 0), IDENTITY), gs.slerp(IDENTITY, QUARTER_TURN, a)
        assert {type(x) for x in vectors} == {gs.Vec3}
        assert {type(x) for x in rotations} == {gs.Quat}
        return [x.x for x in (*vectors, *rotations)]

    assert type(gs.slerp(IDENTITY, QUARTER_TURN, np.linspace(0, 1, 9))) is np.ndarray
    fused, chunked = (
        gs.Sampler(1, device="cpu").mean(f, gs.UnitCube(2), 100, host=host)
        for host in (False, True)
    )
    assert fused.fused
    np.testing.assert_allclose(chunked.value, fused.value, atol=1e-14)
