"""The dtype and stage of each traced operation."""

import numpy as np
import pytest

from gpusample.compiler.dtypes import DType
from gpusample.compiler.errors import UntraceableError
from gpusample.compiler.ir import Graph, Node, Stage, decode_literal, encode_literal
from gpusample.compiler.ops import Op
from gpusample.compiler.tracer import Tracer

INPUTS = {
    "sample": (DType.FLOAT32, Stage.SAMPLE),
    "wide_sample": (DType.FLOAT64, Stage.SAMPLE),
    "scalar": (DType.FLOAT64, Stage.HOST),
    "flag": (DType.BOOL, Stage.SAMPLE),
    "i32": (DType.INT32, Stage.SAMPLE),
    "u32": (DType.UINT32, Stage.SAMPLE),
    "u64": (DType.UINT64, Stage.SAMPLE),
}


def trace_expression(expression):
    graph = Graph(DType.FLOAT32)
    tracers = {
        name: Tracer(graph, Node(Op.ARGUMENT, dtype, (), (index, 0)), stage)
        for index, (name, (dtype, stage)) in enumerate(INPUTS.items())
    }
    return eval(expression, {"np": np}, tracers)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("sample * scalar", DType.FLOAT32),  # The later stage sets the precision.
        ("sample * wide_sample", DType.FLOAT64),
        ("np.exp(scalar)", DType.FLOAT64),
        ("sample < 1", DType.BOOL),
        ("flag + flag", DType.BOOL),
        ("flag * 2", DType.FLOAT32),
        ("np.where(flag, u32, 1)", DType.UINT32),
        ("u32 + u64", DType.UINT64),
        ("u32 + i32", DType.INT64),
        ("-i32", DType.INT32),
        ("-u32", DType.FLOAT32),
        ("u32 / 2", DType.FLOAT32),
        ("u32 + 0.5", DType.FLOAT32),
        ("sample.astype(int)", DType.FLOAT64),
    ],
)
def test_result_dtype(expression, expected):
    assert trace_expression(expression).ir_dtype is expected


def test_result_has_latest_stage():
    assert trace_expression("np.sqrt(scalar) + 1").stage == Stage.HOST
    assert trace_expression("np.sqrt(scalar) + sample").stage == Stage.SAMPLE


@pytest.mark.parametrize("expression", ["sample & 1", "u32 + -1", "i32 + 2**31"])
def test_invalid_integer_operand_is_untraceable(expression):
    with pytest.raises(UntraceableError):
        trace_expression(expression)


@pytest.mark.parametrize(
    ("value", "dtype"), [(-0.0, DType.FLOAT32), (0.1, DType.FLOAT64), (-(2**31), DType.INT32)]
)
def test_literal_round_trip(value, dtype):
    decoded = decode_literal(Node(Op.LITERAL, dtype, (), encode_literal(value, dtype)))
    assert decoded.tobytes() == dtype.numpy.type(value).tobytes()
