"""The result of `np.outer`, against NumPy on one sample's matrix."""

import numpy as np
import pytest

import gpusample as gs
from tests.support.paths import assert_paths_match, compute_mean

OFFSET = np.array([[5, 2, 0], [0, 6, -1], [1, 0, 7.0]])


def build_integrand(expression):
    """M is square and R has 3 rows and 2 columns. Neither is symmetric."""
    function = eval(f"lambda d, M, R: {expression}", {"np": np})
    return lambda d: function(d, np.outer(d * d, (1, 2, 4)) + OFFSET, np.outer(d + 1, [3, -1]))


@pytest.mark.parametrize(
    "expression",
    [
        "(M[:, 1], M[1], M[2, :], M[..., 0], M[-1, ...])",
        "(M[0, 1], M[0][1], M[..., 2, 0], M[np.int64(1), -1])",
        "(R[1:], M[:2, 1:], M[::-2, :2])",
        "(R.T, np.transpose(R), R.mT, np.transpose(R, (1, 0)), R.transpose())",
        "(np.sum(R, axis=1), R.max(-1), np.mean(M, 0), np.prod(M, axis=-2), np.any(R > 1, 1))",
        "(np.sum(R), R.min(), np.mean(R, axis=(0, 1)), np.count_nonzero(R > 0))",
        "(np.trace(M), M.trace(), np.trace(M, 1), np.trace(R, offset=-1))",
        "(np.diag(M), M.diagonal())",
        "[np.linalg.norm(R, order) for order in (None, 'fro', 1, -1, np.inf, -np.inf)]",
        "(np.linalg.norm(R, axis=1), np.linalg.norm(M, 1, axis=0))",
        "(np.linalg.vector_norm(R, ord=1), np.linalg.norm(R, 1, axis=(1, 0)))",
        "(M.dot(d), d.dot(M), M.T @ d, np.dot(d, M), [1, 2, 3] @ M)",
        "R.T @ M @ R",
        "np.where(M == M.T, M * d, -M / d[2])",
        "np.ravel(R)",
    ],
)
def test_matrix_expression_is_fused(expression):
    f = build_integrand(expression)
    assert_paths_match(f, f)


@pytest.mark.parametrize(
    "expression",
    [
        "(np.linalg.det(M), np.linalg.norm(R, 2), np.linalg.norm(R, 'nuc'))",
        "(np.linalg.inv(M)[:, 1], np.linalg.eigvalsh(M + M.T))",
        "np.linalg.pinv(R)",
    ],
)
def test_linear_algebra_runs_in_chunks(expression):
    f = build_integrand(expression)
    assert_paths_match(f, f, is_fused=False)


def test_quaternion_outer_product_multiplies_elementwise():
    def f(q):
        return np.outer(q, q) * np.outer(q, q) + q * np.outer(q, q)

    assert_paths_match(f, f, gs.UniformRotation(scalar_first=True))


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize(
    "expression",
    [
        *("M[:, 0, 1]", "M[[0, 1]]", "M[None]", "np.sum(M, axis=2)", "np.sum(M, axis=(1, 2))"),
        *("np.sum(M, 1, keepdims=True)", "np.transpose(M, (0, 2, 1))", "np.cumsum(M, axis=1)"),
        *("np.trace(M, axis1=1, axis2=2)", "np.stack([M, M])", "np.add.reduce(M)", "M + R.T"),
        *("np.einsum('ii', M)", "np.cross(d, M)", "d.cross(M)", "np.inner(M, d)"),
    ],
)
def test_ambiguous_matrix_expression_is_rejected(expression, host):
    with pytest.raises(TypeError, match="matrix"):
        compute_mean(build_integrand(expression), host=host)


def test_array_form_has_sample_axis():
    assert_paths_match(
        lambda d: np.outer(d, (3, -1)).array[:, 2, 0], lambda d: 3 * d[2], is_fused=False
    )


@pytest.mark.parametrize("device_name", ["cpu", "numpy"])
def test_matrix_from_rows_of_samples(device_name):
    sampler = gs.Sampler(1, device=device_name)
    estimate = sampler.mean(lambda d: gs.Matrix([d, [0, 0, 2]]) @ d, gs.UniformSphere(), 9)
    mean_z = gs.Sampler(1, device="numpy").sample(gs.UniformSphere(), 9)[:, 2].mean()
    assert estimate.value == pytest.approx([1, 2 * mean_z])


@pytest.mark.parametrize("entries", [[], [[]], [[1, 2], [3]], np.ones(3), gs.Vec3(1, 2, 3)])
def test_matrix_rejects_other_shapes(entries):
    with pytest.raises((TypeError, ValueError), match="Matrix needs"):
        gs.Matrix(entries)
