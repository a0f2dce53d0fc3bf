"""`rotate`, `compose` and `slerp`, against SciPy, and with invalid quaternions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation, Slerp

import gpusample as gs
from gpusample.kernel.operands import defer_validation
from tests.support.helpers import draw, get_epsilon


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize("scalar_first", [True, False])
def test_rotate_compose_and_slerp_match_scipy(dtype, scalar_first):
    order, tolerance = {"scalar_first": scalar_first}, {"rtol": 0, "atol": 16 * get_epsilon(dtype)}
    a, b = Rotation.random(30, rng=2), Rotation.random(30, rng=3)
    p, q = (r.as_quat(**order).astype(dtype) for r in (a, b))
    v = np.random.default_rng(4).uniform(-1, 1, (30, 3)).astype(dtype)

    def convert_to_matrices(quaternions):
        assert quaternions.dtype == dtype
        return Rotation.from_quat(gs.asnumpy(quaternions).astype(float), **order).as_matrix()

    assert_allclose(gs.asnumpy(gs.rotate(3 * p, v, **order)), a.apply(v), **tolerance)
    assert_allclose(gs.asnumpy(gs.rotate(p, [0, 0, 1], **order)), a.apply([0, 0, 1]), **tolerance)
    assert_allclose(
        convert_to_matrices(gs.compose(p, q, **order)), (a * b).as_matrix(), **tolerance
    )
    times = np.linspace(0, 1, 7, dtype=dtype)
    paths = gs.slerp(p[:, None], q[:, None], times, **order)
    for i in range(30):
        expected = Slerp([0, 1], Rotation.concatenate([a[i], b[i]]))(times).as_matrix()
        assert_allclose(convert_to_matrices(paths[i]), expected, **tolerance)


def test_slerp_between_equal_or_opposite_quaternions():
    p = np.array([0.5, 0.5, -0.5, 0.5])
    for q in (p, -p, p + 1e-17, p + np.array([0, 1e-9, 1e-9, 0])):
        assert_allclose(gs.slerp(p, q, 0.3), p + 0.3 * (q * np.sign(p @ q) - p), rtol=0, atol=1e-15)


def test_rotate_compose_and_slerp_are_traceable(device):
    fixed = np.array([0.5, 0.5, 0.5, 0.5])

    def f(q):
        return gs.rotate(gs.slerp(gs.compose(fixed, q), q.inverse(), 0.25), (1, 2, 3)).z

    estimate = gs.Sampler(1, device=device).mean(f, gs.UniformRotation(scalar_first=False), 999)
    q = draw(gs.UniformRotation(), 999)
    expected = gs.rotate(gs.slerp(gs.compose(fixed, q), q * [1, -1, -1, -1], 0.25), (1, 2, 3))
    assert estimate.value == pytest.approx(expected[:, 2].mean(), abs=1e-14)
    assert estimate.fused == (device != "numpy")


def test_compose_keeps_unit_length_over_a_long_chain(dtype):
    options = {"device": "cpu", "dtype": dtype}
    start = draw(gs.UniformRotation(), 20, **options)
    q, step = start, draw(gs.UniformRotation(max_angle=0.01), 20, **options)
    for _ in range(1000):
        q = gs.compose(step, q)
    assert_allclose(np.linalg.norm(q.astype(float), axis=1), 1, rtol=4 * get_epsilon(dtype))
    first, increment, last = (Rotation.from_quat(x, scalar_first=True) for x in (start, step, q))
    assert (increment**1000 * first * last.inv()).magnitude().max() < 2000 * get_epsilon(dtype)


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize("length", [1e-60, 1e-200, 1e60])
def test_length_of_a_single_quaternion_may_be_out_of_float32_range(length):
    half_turn = np.array([0, 0, 0, length])
    assert_allclose(gs.asnumpy(gs.rotate(half_turn, np.float32([[1, 2, 3]]))), [[-1, -2, 3]])
    assert_allclose(gs.asnumpy(gs.compose(half_turn, np.float32([[0, 1, 0, 0]]))), [[0, 0, 1, 0]])


@pytest.mark.usefixtures("on_device")
def test_compose_accepts_any_finite_length(dtype):
    info = np.finfo(dtype)
    min_length = info.tiny if dtype is np.float32 else info.smallest_subnormal
    lengths = np.array([min_length, info.tiny, 1e-20, 1, 1e20, info.max], dtype)[:, None]
    p, q = lengths * np.array([1, 1, 0, 0], dtype), lengths * np.array([1, 1, -1, 1], dtype)
    actual = gs.asnumpy(gs.compose(p[:, None], q))
    expected = np.broadcast_to(np.sqrt([0, 0.5, 0.5, 0]) * [1, 1, -1, 1], actual.shape)
    assert_allclose(actual, expected, rtol=0, atol=2 * get_epsilon(dtype))


IDENTITY = (1, 0, 0, 0)
INVALID_QUATERNIONS = [(0, 0, 0, 0), (1, np.nan, 0, 0), (np.inf, 0, 0, 0), (1, 0, 0, -np.inf)]
QUATERNION_CALLS = [
    ("q", lambda q: gs.rotate(q, (0, 0, 1))),
    ("p", lambda q: gs.compose(q, IDENTITY)),
    ("q", lambda q: gs.compose(IDENTITY, q)),
    ("p", lambda q: gs.slerp(q, IDENTITY, 1)),
    ("q", lambda q: gs.slerp(IDENTITY, q, 0)),
    ("x", gs.UniformRotation().pdf),
    ("x", gs.UniformRotation(max_angle=1).pdf),
]


@pytest.mark.parametrize(("name", "call"), QUATERNION_CALLS)
def test_invalid_quaternion_raises(compiled, name, call):
    xp = gs.Sampler(device=compiled).xp
    for invalid in INVALID_QUATERNIONS:
        batch = xp.asarray(np.float32([IDENTITY, invalid]))
        with pytest.raises(ValueError, match=f"{name} must be finite and not zero.* in row 1"):
            call(batch)
        with pytest.raises(ValueError, match=f"{name} must be finite and not zero"):
            call(invalid)
        with defer_validation():
            valid_row, invalid_row = gs.asnumpy(call(batch))
        assert np.isfinite(valid_row).all()
        assert np.isnan(invalid_row).all()


@pytest.mark.parametrize(("name", "call"), QUATERNION_CALLS)
def test_traced_invalid_quaternion_gives_nan(name, call):
    def find_nan(u, q):
        result = call(q)
        return [x != x for x in (result if isinstance(result, gs.Point) else [result])]

    args = (gs.Quat(np.array([IDENTITY, *INVALID_QUATERNIONS])),)
    fractions = gs.Sampler(1, device="cpu").mean(find_nan, gs.UnitCube(1), 9, args=args).value
    assert (fractions[0] == 0).all()
    assert (fractions[1:] == 1).all()


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_matrices_match_scipy(on_device):
    a, b = Rotation.random(20, rng=1), Rotation.random(20, rng=2)
    p, q = a.as_matrix().astype(np.float32), b.as_matrix().astype(np.float32)
    v = np.float32(np.random.default_rng(3).normal(size=(20, 3)))
    assert_allclose(gs.rotate(p, v), a.apply(v), atol=1e-6)
    assert_allclose(gs.compose(p, q), (a * b).as_matrix(), atol=1e-6)
    mixed = gs.compose(a.as_quat(), q[0].tolist(), scalar_first=False)
    assert_allclose(mixed, (a * b[0]).as_matrix(), atol=1e-6)
    assert gs.compose(p, q).dtype == gs.rotate(p, v).dtype == np.float32


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_matrices_in_an_integrand(device):
    fixed = Rotation.random(rng=1).as_matrix()

    def compute_error(q, d):
        columns = [q.apply(axis) for axis in np.eye(3)]
        rows = [list(row) for row in zip(*columns, strict=True)]
        composed = gs.rotate(gs.compose(fixed, q), d)
        return (composed - gs.rotate(fixed, gs.rotate(rows, d))).norm()

    distributions = (gs.UniformRotation(), gs.UniformSphere())
    assert gs.Sampler(1, device=device).mean(compute_error, distributions, 50).value < 1e-14


@pytest.mark.parametrize("diagonal", [(1, 1, -1), (2, 2, 2), (0, 0, 0), (1, np.nan, 1)])
def test_matrix_that_is_not_a_rotation_raises(diagonal):
    matrices = np.array([np.eye(3), np.diag(diagonal)])
    with pytest.raises(ValueError, match=r"q must be a rotation matrix .* in row 1"):
        gs.rotate(matrices, (0, 0, 1))
    with pytest.raises(ValueError, match="p must be a rotation matrix"):
        gs.compose(matrices[1], IDENTITY)


def test_shape_errors_name_argument():
    with pytest.raises(ValueError, match=r"q must be real numbers of shape \(\.\.\., 4\) or"):
        gs.rotate(np.ones((5, 3)), np.ones((5, 3)))
    with pytest.raises(ValueError, match="do not broadcast"):
        gs.compose(np.ones((5, 4)), np.ones((6, 4)))


def test_plain_vectors_and_quaternions_work_in_float64():
    for vector in (gs.Vec3(1, 2, 2), gs.Vec3(np.array([[1, 2, 2]]))):
        assert_allclose(np.ravel(vector.normalized().array), np.array([1, 2, 2]) / 3, rtol=2e-16)
    assert tuple(gs.Quat(0, 1, 0, 0) * gs.Quat(0, 0, 1, 0) * 2) == (0, 0, 0, 2)  # i j = k
