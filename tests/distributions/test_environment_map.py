"""`EnvironmentMap`, against sums over its pixels."""

import gc
import itertools
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpusample as gs
from tests.support.helpers import assert_within, draw, get_epsilon, import_or_skip

LUMINANCE = np.array([0.2126, 0.7152, 0.0722])


def build_image(shape=(7, 13, 3), dtype=np.float64):
    """Return noise with black rows and columns, at both ends and inside."""
    image = np.random.default_rng(1).exponential(size=shape).astype(dtype)
    image[[0, 3, -1]] = image[:, [0, 5, -1]] = 0
    return image


def compute_solid_angles(height, width):
    return -np.diff(np.cos(np.linspace(0, np.pi, height + 1)))[:, None] * (2 * np.pi / width)


def compute_pixel_indices(d, height, width):
    x, y, z = d.astype(float).T
    row = np.arctan2(np.hypot(x, y), z) / np.pi * height
    return row.astype(int), (np.arctan2(y, x) % (2 * np.pi) / (2 * np.pi) * width).astype(int)


def test_samples_invert_the_cdfs_and_agree_with_pdf_and_lookup(device, on_device):
    image = build_image()
    sky, luminance = gs.EnvironmentMap(image), image @ LUMINANCE
    masses = luminance * compute_solid_angles(7, 13)
    u, d = draw(gs.UnitCube(2), 500, device="numpy"), draw(sky, 500, device=device)
    rows, columns = compute_pixel_indices(d, 7, 13)
    row_cdf = np.append(0, np.cumsum(masses.sum(axis=1))) / masses.sum()
    assert_allclose(np.interp(-d[:, 2], -np.cos(np.linspace(0, np.pi, 8)), row_cdf), u[:, 1])
    turns = np.arctan2(d[:, 1], d[:, 0]) / (2 * np.pi) % 1
    covered = np.clip(13 * turns[:, None] - np.arange(13), 0, 1)
    assert_allclose((covered * masses[rows]).sum(axis=1) / masses[rows].sum(axis=1), u[:, 0])
    assert_array_equal(gs.asnumpy(sky.lookup(3 * d)), image[rows, columns])
    assert_allclose(gs.asnumpy(sky.pdf(d)), luminance[rows, columns] / masses.sum(), rtol=1e-14)


@pytest.mark.parametrize("image", [build_image(), [[2]], [[0, 1, 5]], [[1], [0], [3]]])
def test_passes_check(image):
    assert gs.check(gs.EnvironmentMap(image), 20_000, dtype="float32", device="numpy")


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_ends_of_the_uniforms_avoid_black_pixels(device, on_device, dtype):
    sky = gs.EnvironmentMap(build_image((7, 13)))
    ends = [0, 2.0**-32, 0.5, 1 - get_epsilon(dtype) / 2, 1]
    d = sky.warp(np.array(list(itertools.product(ends, ends)), dtype))
    assert_allclose(np.linalg.norm(d, axis=1), 1, atol=3 * get_epsilon(dtype))
    assert (sky.lookup(d) > 0).all()


def test_float32_samples_stay_in_their_pixel_of_a_fine_checkerboard():
    """`lookup` of a neighbouring pixel would give 0."""
    for shape in ((4096, 2), (2, 8192)):
        image = np.indices(shape).sum(axis=0) % 2
        sky, sampler = gs.EnvironmentMap(image), gs.Sampler(1, dtype="float32")
        assert sampler.mean(lambda d, sky=sky: 1 - sky.lookup(d), sky, 10**6).value == 0


def test_float32_integrals_with_a_sun():
    image = np.ones((1024, 2048), np.float32)
    image[300, 700] = 1e7
    sky, sampler = gs.EnvironmentMap(image), gs.Sampler(1, dtype="float32", sequence="sobol")
    solid_angles = compute_solid_angles(*image.shape)
    result = sampler.integrate(lambda d: (sky.lookup(d), 1, d.z < -0.5), sky, 2**20)
    assert_allclose(result.value[0], (image * solid_angles).sum(), rtol=1e-6)
    assert_allclose(result.value[1:], [4 * np.pi, np.pi], rtol=2e-3)  # Random points give 1e-2.


def test_integrand_reads_rgb_on_each_path(device):
    image = build_image(dtype=np.float32)
    sky = gs.EnvironmentMap(image)
    expected = (image * compute_solid_angles(7, 13)[..., None]).sum(axis=(0, 1))
    sampler = gs.Sampler(1, device=device, dtype="float32")
    result = sampler.integrate(sky.lookup, sky, 20_000)
    assert result.fused == (device != "numpy")
    assert_within(result, expected)
    if device == "cpu":
        assert_within(sampler.integrate(lambda d: sky.lookup(d), sky, 20_000, host=True), expected)


@pytest.mark.parametrize("container", [tuple, list])
def test_lookup_of_listed_components_is_vec3_with_and_without_a_trace(container):
    sky = gs.EnvironmentMap(build_image())

    def read_green(d):
        return sky.lookup(container((d.x, 0.5, -d.z))).y

    fused, chunked = (
        gs.Sampler(1, device="cpu").mean(read_green, gs.UniformSphere(), 99, host=host)
        for host in (False, True)
    )
    assert (fused.fused, chunked.fused) == (True, False)
    assert_allclose(chunked.value, fused.value, rtol=1e-12)


def test_lookup_shapes_and_invalid_directions():
    sky = gs.EnvironmentMap(np.arange(8, dtype=np.uint8).reshape(2, 4))
    d = [[1, 1, 1], [-1, 1, 1], [-1, -1, -1], [1, -1e-30, -1], [0, 0, 1], [0, 0, -1], [1e300] * 3]
    assert sky.lookup(d).tolist() == [0, 1, 6, 7, 0, 4, 0]
    assert sky.lookup((-1, 1, 1)) == 1
    assert sky.lookup(np.ones((2, 5, 3), np.float32)).dtype == np.float32
    for method in (sky.lookup, sky.pdf, sky.logpdf):
        assert np.isnan(method([[0, 0, 0], [np.nan, 0, 1], [np.inf, 0, 0]])).all()


@pytest.mark.parametrize(
    ("scale", "dtype"), [(1e-310, float), (1e307, float), (1e-40, np.float32), (1e37, np.float32)]
)
def test_scale_of_the_image_cancels(scale, dtype):
    image = build_image()
    actual, expected = (
        gs.Sampler(1, dtype="float32").integrate(lambda d: d.z, gs.EnvironmentMap(x), 1000).value
        for x in ((image * scale).astype(dtype), image)
    )
    assert_allclose(actual, expected, rtol=1e-3)


def test_logpdf_where_pdf_underflows():
    sky = gs.EnvironmentMap([[1e200], [0], [1e-200]])
    expected = -np.log(np.pi) - np.array([0, np.inf, 400 * np.log(10)])
    assert_allclose(sky.logpdf([[0, 0, 1], [1, 0, 0], [0, 0, -1]]), expected)


def replace_pixel(value):
    image = np.ones((3, 4, 3))
    image[1, 2, 0] = image[2, 0, 0] = value
    return image


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (replace_pixel(np.nan), r"image must be finite and at least 0, not nan at index \(1, 2, 0"),
        (replace_pixel(np.inf), r"not inf at index \(1, 2, 0\)"),
        (replace_pixel(-1), r"not -1.0 at index \(1, 2, 0\)"),
        (np.zeros((2, 2)), "image must have a pixel above 0"),
        (np.ones((2, 2, 4)), "drop the alpha channel"),
        (np.ones(5), r"image must have shape \(h, w\) or \(h, w, 3\), not \(5,\)"),
        (np.ones((0, 5)), "image must have shape"),
        (np.ones((1, 2**16 + 1)), "image must have sides of at most"),
    ],
)
def test_invalid_image_raises(image, message):
    with pytest.raises(ValueError, match=message):
        gs.EnvironmentMap(image)


def test_image_is_copied_and_pickles_hold_no_cdf():
    image = build_image((64, 128))
    sky = gs.EnvironmentMap(image)
    expected = draw(sky, 100, device="numpy")
    image[:] = 1
    assert not sky.image.flags.writeable
    payload = pickle.dumps(sky)
    assert len(payload) < 1.1 * image.nbytes
    assert_array_equal(draw(pickle.loads(payload), 100, device="numpy"), expected)


def test_dask_array_matches_sample():
    import_or_skip("dask")
    array = gs.Sampler(1).sample_dask(gs.EnvironmentMap(build_image()), 100, chunks=30)
    assert_array_equal(array.compute(), draw(gs.EnvironmentMap(build_image()), 100))


def test_deleting_the_map_frees_its_tables():
    sampler, sky = gs.Sampler(1), gs.EnvironmentMap(build_image())
    sky.lookup(sampler.sample(sky, 8))
    sky.pdf(np.eye(3))
    sampler.integrate(sky.lookup, sky, 100)
    arrays = (sky.image, sky.table.get_column_cdf(np.dtype(float)).array)
    references = [weakref.ref(x) for x in arrays]
    del sky, arrays
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("is_sampled", [True, False])
def test_checkpoint_identifies_the_pixels(tmp_path, is_sampled):
    def integrate(image):
        sky = gs.EnvironmentMap(image)
        f, dist = (lambda d: d.z, sky) if is_sampled else (sky.lookup, gs.UniformSphere())
        sampler = gs.Sampler(1, device="numpy")
        return sampler.integrate(f, dist, 1000, checkpoint=tmp_path / "job.json").value

    image = build_image()
    assert_array_equal(integrate(image), integrate(image.copy()))
    image[2, 2, 1] += 1e-9
    with pytest.raises(ValueError, match="checkpoint"):
        integrate(image)
