"""Evaluating an element-wise function on a back end, without a sampler."""

import gpusample as gs
from gpusample.backends.registry import open_backend
from gpusample.compiler.dtypes import DType
from gpusample.kernel.formula import Formula
from gpusample.kernel.signature import InputRole, InputSpec, SampleRange


def build_formula(function, input_dtypes, output_dtype):
    """`function` takes one value of each of `input_dtypes`, and returns a sequence of outputs."""
    inputs = tuple(InputSpec(InputRole.SAMPLE_ARRAY, dtype, 1) for dtype in input_dtypes)
    float_dtype = output_dtype if output_dtype.is_float else DType.FLOAT32
    return Formula(
        lambda _, values: function(*(x for (x,) in values)), inputs, float_dtype, output_dtype
    )


def evaluate_formula(device, formula, arrays, output_count):
    """Return a host array of shape (elements, `output_count`)."""
    backend, count = open_backend(device), len(arrays[0])
    out = backend.empty((count, output_count), formula.output_dtype.numpy)
    backend.bind(formula, [backend.asarray(x) for x in arrays]).fill(
        SampleRange(0, 0, 0, count), out
    )
    return gs.asnumpy(out)
