"""Users' kernels that call the functions from `cuda_source`."""

import numpy as np

import gpusample as gs
from gpusample.distributions.parameters import get_operands
from tests.support.distributions import Linear, build_distributions, build_walk_distributions
from tests.support.helpers import ROOT

CLAUSING = (
    gs.cuda_source(gs.CosineHemisphere(), name="lambert") + (ROOT / "docs/clausing.cu").read_text()
)


def build_caller_source(distribution, dtype, name="distribution", **options):
    """Return the source of kernel `{name}_run`, whose threads each draw 5 samples and densities."""
    cuda_type = "float" if dtype is np.float32 else "double"
    width = int(np.prod(distribution.event_shape))
    declarations, arguments = "", ""
    for index, operand in enumerate(get_operands(distribution)):
        values = ", ".join(f"({cuda_type}){float(x)!r}" for x in operand.components)
        declarations += f"const {cuda_type} a{index}[] = {{{values}}};"
        arguments += f", a{index}" + ("" if operand.event_shape else "[0]")
    return f"""{gs.cuda_source(distribution, name=name, dtype=dtype, **options)}
        extern "C" __global__ void {name}_run(
                const unsigned long long* states, {cuda_type}* out, {cuda_type}* pdf) {{
            {declarations}
            unsigned long long state = states[threadIdx.x];
            for (int i = 5 * threadIdx.x; i < 5 * threadIdx.x + 5; ++i) {{
                {name}_sample(state{arguments}, out + i * {width});
                pdf[i] = {name}_pdf(out + i * {width}{arguments});
            }}
        }}"""


def build_export_cases():
    return (
        build_distributions()
        | build_distributions((1, -2, 0.5))
        | build_walk_distributions()
        | {"custom": Linear(0.4, axis=(0, 1, 0))}
    )
