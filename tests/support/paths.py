"""Evaluating one function on the fused path and on the chunked paths."""

import numpy as np
from numpy.testing import assert_allclose

import gpusample as gs
from gpusample.backends.registry import open_backend
from gpusample.compiler.dtypes import IR_DTYPES
from gpusample.kernel.formula import Formula
from gpusample.kernel.signature import InputRole, InputSpec, SampleRange

SAMPLE_COUNT = 101


def compute_mean(f, distribution=None, device="cpu", dtype="float64", **options):
    sampler = gs.Sampler(1, device=device, dtype=dtype)
    return sampler.mean(f, distribution or gs.UniformSphere(), SAMPLE_COUNT, **options)


def assert_paths_match(f, reference, distribution=None, is_fused=True):
    """Compare `f`, fused and chunked, with `reference`, which takes one sample as an array."""
    distribution = distribution or gs.UniformSphere()
    samples = gs.Sampler(1, device="numpy").sample(distribution, SAMPLE_COUNT)
    with np.errstate(all="ignore"):
        expected = np.mean([reference(sample) for sample in samples], axis=0)
    for host in (False, True):
        estimate = compute_mean(f, distribution, host=host)
        assert estimate.fused == (is_fused and not host), estimate.fallback_reason
        assert np.shape(estimate.value) == expected.shape
        assert_allclose(estimate.value, expected, rtol=1e-11, atol=1e-13)


def run_elementwise(device, function, *arrays):
    """Compile `function` of scalars for `device`, and apply it to host arrays of one dtype."""
    backend, dtype = open_backend(device), IR_DTYPES[arrays[0].dtype]
    inputs = (InputSpec(InputRole.SAMPLE_ARRAY, dtype, 1),) * len(arrays)
    formula = Formula(lambda _, x: [function(*(a for (a,) in x))], inputs, dtype, dtype)
    out = backend.empty(arrays[0].shape, arrays[0].dtype)
    backend.bind(formula, [backend.asarray(a) for a in arrays]).fill(
        SampleRange(0, 0, 0, out.size), out
    )
    return gs.asnumpy(out)
