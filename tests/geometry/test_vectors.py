"""Operators and slices of vectors, against NumPy on one sample's array."""

import numpy as np
import pytest

import gpusample as gs
from tests.support.paths import assert_paths_match, compute_mean

CUBE = gs.UnitCube(4)


def parametrize_expressions(*expressions):
    functions = [eval(f"lambda v: {expression}", {"np": np}) for expression in expressions]
    return pytest.mark.parametrize("f", functions, ids=expressions)


@parametrize_expressions(
    "np.sum(np.sign(v) == 1)",
    "np.sum(1 != np.sign(v))",
    "np.all(np.round(v) == (0, 0, 1))",
    "np.array([0, 0, 1]) != np.round(v)",
    "(v[0] == v) * 1.0 + (v == v[1])",
    "np.where(~(v > 0), v, 0)",
    "((v > 0) ^ (v < 0.5)) | (True & (v > 0.9)) | (True ^ (v > -0.9))",
    "(v * (2 + 1j)).real + 3 * (v * 1j).imag + v.imag",
    "(v * 1j).conj() + v.conjugate()",
    "+v + 2 // (v + 2) + 2 % (v + 2)",
    "(3 * v).astype(int) + v.clip(0, 0.5)",
)
def test_operators_are_componentwise(f):
    assert_paths_match(f, f)


@parametrize_expressions(
    "v[:2] + v[2:]",
    "2 * v[:2]",
    "np.sum(v[:2] * np.array([1, 3])) + v[:2] @ np.array([2, 5])",
    "np.linalg.norm(v[:2])",
    "v[::-1] - v",
    "v[1:].dot(v[:3])",
    "np.hypot(*v[:2])",
    "np.all(v[:1]) + np.sum(v[4:]) + sum(v[4:])",
    "np.polyval(v[:3], v[3])",
    "(v[:2], v[2:])",
)
def test_slices_are_vectors(f):
    assert_paths_match(f, f, CUBE)


def test_slice_classes():
    q = gs.Quat(1, 2, 3, 4)
    assert [type(x) for x in (q[1:], q[:2], q[::-1])] == [gs.Vec3, gs.Point, gs.Point]
    assert type(gs.Point(1, 2, 3, 4)[1:]) is gs.Point
    assert type(gs.Point(1, 2, 3, 4)[1:] - gs.Vec3(1, 1, 1)) is gs.Vec3


def test_slice_as_warp_input():
    lobe = gs.GGX(0.5)
    assert_paths_match(lambda u: lobe.warp(u[:2]), lambda u: lobe.warp(u[:2]), CUBE)


def test_slice_as_table_index():
    entries = np.arange(16.0).reshape(4, 4)
    table = gs.Table(entries)
    assert_paths_match(
        lambda u: table[4 * u[:2]], lambda u: entries[*(4 * u[:2]).astype(int)], CUBE
    )


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda u: u[:2] + u[1:], r"2 and 3 components.*\(\*a, \*b\)"),
        (lambda u: u[:2] + (0.5,), "2 and 1 components"),  # noqa: RUF005
        (lambda u: 1 if u == (0, 0, 0, 0) else 0, "truth value"),
        (lambda u: 1 if u > 0.5 else 0, "truth value"),
    ],
)
def test_ambiguous_expression_is_rejected(f, message, host):
    with pytest.raises(TypeError, match=message):
        compute_mean(f, CUBE, host=host)


@pytest.mark.parametrize("name", ["real", "imag", "conj", "conjugate"])
def test_complex_attributes_of_quaternion_are_rejected(name):
    with pytest.raises(AttributeError, match=r"q\.inverse\(\)"):
        getattr(gs.Quat(1, 0, 0, 0), name)


def test_constant_vector_is_hashable_and_comparable():
    vector = gs.Vec3(1, 0, 0)
    assert {vector: 1}[vector] == 1
    assert vector not in (None, "z")
    assert list(~(vector > 0)) == [False, True, True]
