"""`Sampler.sample_dask` on Dask's threaded scheduler."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpusample as gs
from tests.support.helpers import import_or_skip


@pytest.mark.parametrize("sequence", ["xorshift64*", "philox", "sobol"])
@pytest.mark.parametrize(
    ("size", "chunks"),
    [
        (1001, "auto"),
        (1001, 77),
        ((6, 7, 5), (4, 2, 3)),
        ((6, 7, 5), (1, 3, 5)),
        ((6, 5), (2, 5, 1)),
        ((), "auto"),
        ((0, 5), 2),
    ],
)
def test_sample_dask_equals_sample(sequence, size, chunks):
    import_or_skip("dask")
    distribution = gs.UniformRotation(
        max_angle=np.linspace(1, 2, 5) if np.ndim(size) and size else 1
    )
    lazy, eager = (gs.Sampler(1, device="cpu", sequence=sequence).skip(5) for _ in "ab")
    array = lazy.sample_dask(distribution, size, chunks)
    if isinstance(chunks, tuple):
        assert array.chunksize[: len(chunks)] == chunks
    assert_array_equal(array.compute(scheduler="threads"), eager.sample(distribution, size))
    assert lazy.position == eager.position
