"""The cache of a formula's programs, whose key omits the nodes of a cached trace."""

import numpy as np

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ops import UFUNC_OPS
from gpusample.compiler.tracing import trace_cached
from gpusample.kernel.formula import Formula


def build_kernel(prefix, epilogue):
    def compute_outputs(context, inputs):
        def trace_prefix():
            return [prefix(context.index.astype(np.float64))]

        return trace_cached(context.index.graph, prefix, trace_prefix)

    return Formula(
        compute_outputs, (), DType.FLOAT64, DType.FLOAT64, epilogue=epilogue
    ).trace.kernel


def test_programs_are_cached_by_prefix_and_epilogue():
    epilogues = {"exp": lambda x: [np.exp(x[0])], "log": lambda x: [np.log(x[0])]}
    for prefix in (np.sin, np.cos):
        for name, epilogue in epilogues.items():
            kernel = build_kernel(prefix, epilogue)
            ops = [node.op for node in kernel.program.nodes[-2:]]
            assert ops == [UFUNC_OPS[prefix.__name__], UFUNC_OPS[name]]
            assert build_kernel(prefix, epilogue) is kernel
