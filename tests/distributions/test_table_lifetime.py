"""No cache keeps the tables of a deleted `Axial` alive."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import gpusample as gs
from gpusample.compiler.lookup_table import LookupTable
from tests.support.helpers import import_or_skip

DIRECTIONS = np.eye(3)


#: Each takes a sampler and a distribution.
CALLS = {
    "sample": lambda sampler, x: sampler.sample(x, 8),
    "warp": lambda sampler, x: x.warp(sampler.xp.asarray(np.full((8, x.draws), 0.3))),
    "pdf": lambda sampler, x: x.pdf(sampler.xp.asarray(DIRECTIONS)),
    "integrate": lambda sampler, x: sampler.integrate(lambda d: d.z, x, 100),
    "integrate chunked": lambda sampler, x: sampler.integrate(lambda d: d.z, x, 100, host=True),
    "pdf in integrand": lambda sampler, x: sampler.mean(x.pdf, gs.UniformSphere(), 100),
    "cuda_source": lambda sampler, x: gs.cuda_source(x),
}
#: Each takes an `Axial`, and returns the distribution that is used.
WRAPPERS = {
    "alone": lambda axial: axial,
    "mixture": lambda axial: gs.Mixture([gs.UniformSphere(), gs.Mixture([axial])]),
}


@pytest.fixture(autouse=True)
def _freeze_existing_objects():
    """Each collection would otherwise scan every imported library, for a second."""
    gc.freeze()
    yield
    gc.unfreeze()


def build_axial():
    return gs.Axial(lambda theta: 2 + np.cos(theta))


def get_table_references(axial):
    tables = [x for x in vars(axial._tables).values() if isinstance(x, LookupTable)]
    assert tables
    return [weakref.ref(x) for x in (axial._tables, *tables, *(x.array for x in tables))]


def count_alive(references):
    gc.collect()
    return sum(reference() is not None for reference in references)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_deleting_axial_frees_its_tables(device, wrapper):
    sampler = gs.Sampler(1, device=device, dtype="float32")  # It stays alive, with its cache.
    for name, call in CALLS.items():
        axial = build_axial()
        references = get_table_references(axial)
        call(sampler, WRAPPERS[wrapper](axial))
        assert count_alive(references) == len(references)
        del axial
        assert count_alive(references) == 0, name


@pytest.mark.parametrize("make_copy", [copy.copy, lambda x: pickle.loads(pickle.dumps(x))])
def test_deleting_copy_frees_its_tables(make_copy):
    sampler, axial = gs.Sampler(1, device="cpu"), make_copy(build_axial())
    references = get_table_references(axial)
    sampler.sample(axial, 8)
    del axial
    assert count_alive(references) == 0


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_deleting_dask_array_that_outlives_axial_frees_its_tables(wrapper):
    import_or_skip("dask")
    axial = build_axial()
    references = get_table_references(axial)
    array = gs.Sampler(1, device="cpu").sample_dask(WRAPPERS[wrapper](axial), 8, chunks=4)
    del axial
    array.compute(scheduler="synchronous")
    del array
    assert count_alive(references) == 0
