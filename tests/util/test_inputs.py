"""Inputs keep their meaning: units, masks, narrow dtypes, other libraries' arrays and seeds."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpusample as gs
from gpusample.util.quantities import reject_mask_or_units
from tests.support.distributions import IgnoresNaN
from tests.support.helpers import draw, import_or_skip, run_python

RADIANS_PER_UNIT = {"rad": 1, "deg": np.pi / 180}
SPHERE = gs.UniformSphere()


class AstropyQuantity(np.ndarray):
    """The interface of astropy's Quantity: an array subclass with `unit` and `to_value`."""

    def __new__(cls, value, unit):
        quantity = np.asarray(value, float).view(cls)
        quantity.unit, quantity.value = unit, np.asarray(value, float)
        return quantity

    def to_value(self, unit):
        if self.unit not in RADIANS_PER_UNIT:
            raise ValueError("not convertible")
        return self.value * RADIANS_PER_UNIT[self.unit] / RADIANS_PER_UNIT[unit]


class PintQuantity:
    """The interface of pint's Quantity: a wrapper with `units`, `magnitude` and `to`."""

    def __init__(self, magnitude, units):
        self.magnitude, self.units = magnitude, units or "dimensionless"

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.magnitude, dtype)

    def to(self, units):
        return PintQuantity(AstropyQuantity(self.magnitude, self.units).to_value(units), units)


@pytest.fixture(params=[AstropyQuantity, PintQuantity])
def quantity(request):
    return request.param


ANGLE_CONSTRUCTORS = [
    gs.UniformCone,
    gs.ConedCosine,
    lambda x: gs.PowerCosine(2, max_angle=x),
    lambda x: gs.UniformRotation(max_angle=x),
]


@pytest.mark.parametrize("construct", ANGLE_CONSTRUCTORS)
def test_angles_are_converted_to_radians(quantity, construct):
    expected = draw(construct(np.pi / 6), 2, device="numpy")
    for angle in (
        quantity(30, "deg"),
        quantity([30, 30], "deg"),
        [quantity(30, "deg"), quantity(np.pi / 6, "rad")],
        quantity(np.pi / 6, ""),
    ):
        assert_allclose(draw(construct(angle), 2, device="numpy"), expected, atol=1e-15)
    with pytest.raises(TypeError, match="angle has the unit 'm', which cannot be converted"):
        construct(quantity(1, "m"))


def test_axial_converts_its_angles(quantity):
    def ring(theta):
        return abs(theta - np.pi / 6) < 1e-7

    dist = gs.Axial(ring, max_angle=quantity(90, "deg"), points=[quantity(30, "deg")])
    assert dist.max_angle == pytest.approx(np.pi / 2)
    assert draw(dist, device="numpy")[2] == pytest.approx(np.sqrt(0.75))


#: The name in the message, and a call that takes a function which wraps a number or an array.
NUMERIC_INPUTS = [
    ("kappa", lambda wrap: gs.VonMisesFisher(wrap(1))),
    ("kappa", lambda wrap: gs.VonMisesFisher([[1], [wrap(1)]])),
    ("height", lambda wrap: IgnoresNaN(wrap([1, 1]))),
    ("axis", lambda wrap: gs.GGX(1, axis=wrap([0, 0, 1]))),
    ("axis", lambda wrap: gs.GGX(1, axis=(0, 0, wrap(1)))),
    ("axis", lambda wrap: gs.GGX(1, axis=[wrap([0, 0, 1])] * 40)),
    ("weights", lambda wrap: gs.Mixture([SPHERE] * 2, wrap([1, 2]))),
    ("result of f", lambda wrap: gs.Axial(wrap)),
    ("max_angle", lambda wrap: gs.Axial(np.sin, max_angle=wrap(1))),
    ("points", lambda wrap: gs.Axial(np.sin, points=wrap([1]))),
    ("u", lambda wrap: SPHERE.warp(wrap([[0.5, 0.5]]))),
    ("x", lambda wrap: SPHERE.pdf(wrap([0, 0, 1]))),
    ("v", lambda wrap: gs.rotate((1, 0, 0, 0), wrap([0, 0, 1]))),
    ("array", lambda wrap: gs.Table(wrap([1, 2]))),
    ("seed", lambda wrap: gs.Sampler(wrap(1))),
    ("size", lambda wrap: draw(SPHERE, wrap(1), device="numpy")),
    ("significance", lambda wrap: gs.check(SPHERE, significance=wrap(0.1))),
    ("value", lambda wrap: reject_mask_or_units("value", (1.0, [wrap(1)]))),
]


@pytest.mark.parametrize(("name", "call"), NUMERIC_INPUTS)
def test_units_and_masks_are_rejected(quantity, name, call):
    for unit in ("km", "%"):
        with pytest.raises(TypeError, match=f"{name} has the unit '{unit}'"):
            call(lambda x, unit=unit: quantity(x, unit))
    with pytest.raises(ValueError, match=f"{name} has masked entries"):
        call(lambda x: np.ma.array(x, mask=True))


def test_no_unit_and_an_empty_mask_are_accepted(quantity):
    for alpha in (quantity([0.5], ""), np.ma.array([0.5], mask=False)):
        assert_array_equal(gs.GGX(alpha).alpha, [0.5])


def test_masked_out_is_rejected():
    with pytest.raises(ValueError, match="out has masked entries"):
        gs.Sampler(device="numpy").sample(SPHERE, out=np.ma.masked_all((2, 3)))


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize("narrow_dtype", [np.float16, np.int8, np.uint8, np.int16, np.bool_])
def test_narrow_dtypes_are_widened_before_arithmetic(narrow_dtype):
    def evaluate(convert):
        kappa, vectors = convert([127, 100]), convert([[127, 127, 0], [0, 100, 127]])
        dist = gs.VonMisesFisher(kappa, axis=vectors)
        rotated = gs.rotate(convert([[127, 0, 127, 127]]), vectors)
        return dist.warp(convert([[1, 0], [0, 0]])), dist.pdf(vectors), rotated

    actual = evaluate(lambda x: np.array(x).astype(narrow_dtype))
    expected = evaluate(lambda x: np.array(x).astype(narrow_dtype).astype(float))
    for a, b in zip(actual, expected, strict=True):
        assert_allclose(gs.asnumpy(a), gs.asnumpy(b), rtol=1e-5, atol=1e-6)


def test_infinity_is_out_of_range_in_every_dtype():
    for dtype in (np.float16, np.float32, np.longdouble):
        for alpha in (dtype(np.inf), np.array([0.5, np.inf], dtype)):
            with pytest.raises(ValueError, match="alpha must be in"):
                gs.GGX(alpha)
    with pytest.raises(ValueError, match="size must be in"):
        gs.UniformHemisphere().parameter("size", np.float32([np.inf]), at_most=1e300)
    with pytest.raises(ValueError, match=r"alpha must be in .* subnormal in float32"):
        gs.GGX(np.float32([1, 1e-40]))


#: A parameter's name, and a distribution whose lobe is about this many radians wide.
NARROW_LOBES = [
    ("angle", gs.ConedCosine),
    ("max_angle", lambda width: gs.PowerCosine(2, max_angle=width)),
    ("exponent", lambda width: gs.PowerCosine(0.9 / width**2)),
    ("kappa", lambda width: gs.VonMisesFisher(0.9 / width**2)),
    ("kappa", lambda width: gs.Mixture([SPHERE, gs.VonMisesFisher([1, 0.9 / width**2])])),
    ("alpha", gs.GGX),
    ("max_angle", lambda width: gs.Axial(lambda theta: 1, max_angle=width)),
]


@pytest.mark.parametrize(("name", "construct"), NARROW_LOBES)
def test_narrow_lobes_are_accurate_or_rejected_in_float32(compiled, name, construct):
    def integrate(width, dtype):
        sampler = gs.Sampler(1, device=compiled, dtype=dtype)
        return sampler.integrate(lambda d: 1e10, construct(width), 200).value

    min_width = 3.1e-16 if name in ("exponent", "kappa") else 1e-19
    assert_allclose(integrate(min_width, np.float32), integrate(min_width, np.float64), rtol=1e-3)
    for width in (1e-22, 1e-30, 1e-60):
        with pytest.raises(ValueError, match=f"{name}=.*float32: use dtype='float64'"):
            integrate(width, np.float32)
        size = (100, 2)
        actual = draw(construct(width), size, device=compiled, dtype=np.float32)
        expected = draw(construct(width), size, device="numpy")
        tolerance = 1e-3 * np.hypot(expected[..., 0], expected[..., 1]) + 1e-37
        assert (abs(actual - expected)[..., 0] <= tolerance).all()


def test_user_parameter_that_underflows_in_float32_is_rejected(device):
    dist, sampler = IgnoresNaN(1e-60), gs.Sampler(1, device=device, dtype="float32")
    for call in (
        lambda: sampler.sample(dist),
        lambda: sampler.sample(gs.Mixture([dist])),
        lambda: sampler.mean(lambda d: d.z, IgnoresNaN([1, 1e-60]), 9),
        lambda: dist.warp(np.float32([0.5, 0.5])),
    ):
        with pytest.raises(ValueError, match=r"height=1e-60.* use dtype='float64'"):
            call()
    assert np.isfinite(draw(dist, device=device)).all()


def test_torch_negative_and_conjugate_bits():
    torch = import_or_skip("torch")
    conjugate = torch.tensor([1 + 0.5j, 3 - 0.25j]).conj()
    assert gs.asnumpy(conjugate).tolist() == [1 - 0.5j, 3 + 0.25j]
    dist = gs.HenyeyGreenstein(conjugate.imag)
    assert dist.g.tolist() == [-0.5, 0.25]
    expected = draw(gs.HenyeyGreenstein([-0.5, 0.25]), device="cpu")
    assert_allclose(draw(dist, device="cpu"), expected, atol=1e-15)
    out = torch.zeros(1, 1, dtype=torch.complex128).conj().imag
    with pytest.raises(ValueError, match="out has torch's negative"):
        gs.Sampler(device="cpu").sample(gs.UnitCube(1), out=out)


def test_overwriting_a_tensor_invalidates_its_backward_pass():
    torch = import_or_skip("torch")
    sampler, buffer = gs.Sampler(1, device="cpu", dtype="float32"), torch.zeros(4, 3)
    loss = (sampler.sample(SPHERE, out=buffer) * torch.ones(3, requires_grad=True)).sum()
    sampler.sample(SPHERE, out=buffer[1:])
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    with torch.inference_mode():
        assert sampler.sample(SPHERE, out=torch.zeros(3)).norm() == pytest.approx(1)


def test_host_array_may_be_overwritten_after_the_call(emulator, monkeypatch):
    axes = np.tile([0, 0, 1.0], (8, 1))
    upload = emulator.asarray

    def upload_pinned(array, *args, blocking=False):
        if array is axes and not blocking:  # The copy runs after the owner has reused its array.
            array = -axes
        return upload(array, *args)

    monkeypatch.setattr(emulator, "asarray", upload_pinned)
    assert (draw(gs.UniformCone(0.1, axis=axes), device="cuda")[:, 2] > 0.99).all()


def test_sharded_jax_arrays():
    import_or_skip("jax")
    code = """
import jax, numpy as np, gpusample as gs
mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), "rows")
axes = np.float32([[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, -1]])
sampler = gs.Sampler(1, device="cpu")
for partition in (jax.sharding.PartitionSpec("rows"), jax.sharding.PartitionSpec()):
    sharded = jax.device_put(axes, jax.sharding.NamedSharding(mesh, partition))
    assert np.array_equal(gs.asnumpy(sharded), axes)
    assert np.allclose(sampler.sample(gs.UniformCone(1e-9, axis=sharded)), axes)
    assert np.allclose(gs.rotate((1, 0, 0, 0), sharded), axes)
    assert np.allclose(sampler.mean(lambda d, x: x, gs.UnitCube(1), 9, args=sharded).value, axes)
"""
    env = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    result = run_python("-c", code, env=env)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "construct", [np.random.default_rng, np.random.PCG64, np.random.RandomState]
)
def test_generator_as_seed(construct):
    generator = construct(5)
    first, second = (gs.Sampler(generator, device="numpy") for _ in range(2))
    copies = [
        gs.Sampler(construct(5), device="numpy"),
        gs.Sampler(first.seed, device="numpy"),
        pickle.loads(pickle.dumps(first)),
    ]
    assert type(first.__getstate__()["seed"][0]) is int
    expected = first.bits(4)
    assert all(np.array_equal(sampler.bits(4), expected) for sampler in copies)
    assert not np.array_equal(second.bits(4), expected)


def test_seed_is_the_next_128_bits_of_a_generator():
    low, high = np.random.PCG64(5).random_raw(2).tolist()
    assert gs.Sampler(np.random.default_rng(5)).seed == low | high << 64
