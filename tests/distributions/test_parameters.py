"""A parameter that is out of range only when the kernel reads it gives NaN."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpusample as gs
from gpusample.distributions.parameters import validate_parameters
from gpusample.kernel.operands import defer_validation
from tests.support.distributions import IgnoresNaN
from tests.support.helpers import draw, get_epsilon

INVALID_AXES = [(0, 0, 0), (np.inf, 0, 1), (0, -np.inf, 1), (0, 0, np.inf), (1, np.nan, 0)]
#: The constructor, the parameter's name, a valid value, and invalid values.
CASES = {
    "cone": (gs.UniformCone, "angle", 0.5, [-1e-9, -1, 4, np.nan, np.inf]),
    "coned cosine": (gs.ConedCosine, "angle", 0.5, [-1e-9, 10, np.nan]),
    "exponent": (gs.PowerCosine, "exponent", 2, [-0.5, np.inf, np.nan]),
    "max_angle": (lambda x: gs.PowerCosine(2, max_angle=x), "max_angle", 1, [2, -1]),
    "kappa": (gs.VonMisesFisher, "kappa", 3, [-1, np.inf, np.nan]),
    "g": (gs.HenyeyGreenstein, "g", 0.5, [1, -1, 2]),
    "alpha": (lambda x: gs.GGX(x, axis=(1, 2, 2)), "alpha", 0.5, [0, -0.5, 1e7]),
    "rotation": (lambda x: gs.UniformRotation(max_angle=x), "max_angle", 3, [4, -1, np.nan]),
    "user": (IgnoresNaN, "height", 2, [3, 0, np.nan]),
    "axis": (lambda x: gs.UniformHemisphere(axis=x), "axis", (0, 1, 1), INVALID_AXES),
    "sum": (lambda x: gs.CosineHemisphere(axis=x, method="sum"), "axis", (0, 1, 1), INVALID_AXES),
    "weights": (
        lambda x: gs.Mixture([gs.UniformSphere(), gs.GGX(0.5)], x),
        "weights",
        (1, 2),
        [(0, 0), (-1, 2), (np.nan, 1), (1, np.inf)],
    ),
    "component": (
        lambda x: gs.Mixture([gs.UniformSphere(), gs.CosineHemisphere(axis=x)], [99, 1]),
        "axis",
        (0, 1, 1),
        INVALID_AXES,
    ),
}


def assert_only_first_row_is_finite(array):
    array = gs.asnumpy(array)
    assert np.isfinite(array[0]).all()
    assert np.isnan(array[1:]).all()


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize("case", CASES)
def test_array_changed_after_construction_gives_nan(device, case):
    construct, name, valid, invalid = CASES[case]
    values = np.array([valid] * (1 + len(invalid)), np.float32)
    dist = construct(values)
    samples = draw(dist, device=device, dtype="float32")
    values[1:] = invalid
    assert_only_first_row_is_finite(draw(dist, device=device, dtype="float32"))
    assert_only_first_row_is_finite(dist.warp(np.full(dist.draws, 0.3)))
    assert_only_first_row_is_finite(dist.pdf(samples))
    with pytest.raises(ValueError, match=f"{name} must be .* in row 1$"):
        validate_parameters(dist)


@pytest.mark.parametrize("is_per_sample", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_traced_parameter_gives_nan(case, is_per_sample):
    construct, _, valid, invalid = CASES[case]
    values = np.array([valid, *invalid], float)
    reference = construct(valid)
    x = reference.warp(np.full(reference.draws, 0.3))

    def find_nan(u, value):
        dist = construct(value + 0 * u[0] if is_per_sample else value)
        return [y != y for y in (*dist.warp(u), dist.pdf(gs.Point(x)))]

    estimate = gs.Sampler(1, device="cpu").mean(
        find_nan,
        gs.UnitCube(reference.draws),
        100,
        args=(gs.Point(values) if values.ndim > 1 else values,),
    )
    assert estimate.fused
    assert (estimate.value[0] == 0).all()
    assert (estimate.value[1:] == 1).all()


def test_float32_pi_is_in_range_in_every_kernel(device, dtype):
    actual = draw(gs.UniformCone(np.full(9, np.pi, np.float32)), device=device, dtype=dtype)
    assert_allclose(
        actual, draw(gs.UniformSphere(), 9, device=device), atol=8 * get_epsilon(np.float32)
    )


def test_defer_validation_skips_only_arrays():
    with defer_validation():
        dist = gs.GGX(np.array([0.5, -1]), axis=np.array([[0, 0, 1.0], [0, 0, 0]]))
        with pytest.raises(ValueError, match="alpha"):
            gs.GGX(-1)
    assert_only_first_row_is_finite(draw(dist, device="cpu"))
    with pytest.raises(ValueError, match="alpha"):
        gs.GGX(np.array([0.5, -1]))


COPIERS = [lambda x: x, copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]


@pytest.mark.parametrize("make_copy", COPIERS)
def test_attributes_match_sampled_parameters(make_copy):
    source = np.array([0, 0, 1.0])
    single = make_copy(gs.Mixture([gs.UniformCone(1e-3, axis=source)]))
    source[:] = 1, 0, 0
    assert_array_equal(single.laws[0].axis, (0, 0, 1))
    assert draw(single, device="cpu")[2] > 0.99
    for attribute in (single.weights, single.laws[0].axis):
        with pytest.raises(ValueError, match="read-only"):
            attribute[0] = 2

    batch = make_copy(gs.Mixture([gs.UniformCone(1e-3, axis=[[0, 0, 1.0]])]))
    batch.laws[0].axis[0] = 0, 1, 0
    assert draw(batch, device="cpu")[0, 1] > 0.99


def test_attributes_cannot_be_replaced_or_deleted():
    with pytest.raises(AttributeError, match="axis cannot be changed"):
        gs.UniformSphere().axis = (1, 0, 0)
    with pytest.raises(AttributeError, match="axis cannot be changed"):
        del gs.GGX(0.5, axis=(1, 0, 0)).axis
