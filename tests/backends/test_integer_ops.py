"""Integer operations, casts and bitcasts equal NumPy's on every back end, at extreme values."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpusample.backends.base import KernelType
from gpusample.backends.cuda.source import build_kernel_source
from gpusample.backends.cuda.tuning import Tuning
from gpusample.compiler.dtypes import IR_DTYPES, DType
from gpusample.compiler.ops import Op, TypeRule
from gpusample.compiler.tracer import Tracer, apply_op
from tests.support import offline
from tests.support.formulas import build_formula, evaluate_formula
from tests.support.helpers import import_or_skip

INTEGER_DTYPES = [dtype for dtype in DType if dtype.is_integer]
NUMERIC_DTYPES = [dtype for dtype in DType if dtype is not DType.BOOL]


def list_extreme_integers(dtype):
    """The limits of `dtype`, shift counts near its width, and values that a float rounds."""
    limits = np.iinfo(dtype.numpy)
    magnitudes = {2**k + step for k in (0, 1, 5, 6, 24, 31, 32, 53, 63, 64) for step in (-1, 0, 1)}
    # Rounding these through float64 gives a different float32 than rounding them once.
    magnitudes |= {2**62 + 2**38 + 1, 2**63 + 2**39 + 1}
    magnitudes |= {0x12345678, 0x0123456789ABCDEF}
    values = {sign * x for x in magnitudes for sign in (1, -1)}
    return np.array(sorted(x for x in values if limits.min <= x <= limits.max), dtype.numpy)


def list_integer_ops(dtype):
    excluded_rules = {TypeRule.FLOAT, TypeRule.DECLARED}
    if not dtype.is_signed_integer:
        excluded_rules.add(TypeRule.SIGNED)
    return [op for op in Op if op.type_rule not in excluded_rules]


def reverse_bits(array):
    unsigned = array.view(f"u{array.itemsize}")
    values = [int(f"{x:0{8 * array.itemsize}b}"[::-1], 2) for x in unsigned.ravel().tolist()]
    return np.array(values, unsigned.dtype).view(array.dtype).reshape(array.shape)


def apply_integer_op(op, a, b):
    if op is Op.SELECT:
        return apply_op(op, (a & 1) != 0, a, b)
    if op is Op.REVERSE_BITS and not isinstance(a, Tracer):
        return reverse_bits(a)  # NumPy has no such function.
    return apply_op(op, *(a, b)[: op.arity])


def cast(value, dtype):
    """A CAST node. `Tracer.astype` converts a user's float to a whole float instead."""
    return value.cast(dtype) if isinstance(value, Tracer) else value.astype(dtype.numpy)


def build_operation_case(dtype):
    """Every operation, on every pair of extreme values."""

    def compute_outputs(a, b):
        outputs = {op.name: apply_integer_op(op, a, b) for op in list_integer_ops(dtype)}
        outputs["multiply, then add"] = a * b + a
        # A compiler that assumes no signed overflow folds these two to constants.
        outputs["a + 1 > a"] = a + 1 > a
        outputs["abs(a) < 0"] = abs(a) < 0 if dtype.is_signed_integer else a < 0
        return outputs

    values = list_extreme_integers(dtype)
    return compute_outputs, [x.ravel() for x in np.meshgrid(values, values)], dtype


def build_literal_case(dtype):
    limits = np.iinfo(dtype.numpy)
    literals = {limits.min, limits.max, limits.bits - 1, limits.bits}
    ops = (Op.ADD, Op.MULTIPLY, Op.LESS, Op.MAXIMUM, Op.LEFT_SHIFT, Op.RIGHT_SHIFT)

    def compute_outputs(a):
        return {f"{op.name} {x}": apply_op(op, a, x) for op, x in itertools.product(ops, literals)}

    return compute_outputs, [list_extreme_integers(dtype)], dtype


def list_convertible_values(source, target):
    """Values of type `source`. NumPy leaves the cast of an out-of-range float undefined."""
    if source.is_integer:
        return list_extreme_integers(source)
    limits = np.iinfo(target.numpy)
    values = np.append(list_extreme_integers(target), [-1.75, -0.75, -0.0, 0.5, 1.5, 2.5])
    values = values.astype(source.numpy)
    values = np.append(values, np.nextafter(values, 0))
    return values[[limits.min <= int(x) <= limits.max for x in values]]


def build_cast_case(target):
    """Casts to `target` from every other type, directly and through BOOL."""
    sources = [x for x in NUMERIC_DTYPES if x.is_integer or target.is_integer]

    def compute_outputs(*values):
        outputs = {}
        for source, value in zip(sources, values, strict=True):
            outputs[source.name] = cast(value, target)
            if source.is_integer:
                outputs[f"{source.name} through BOOL"] = cast(cast(value, DType.BOOL), target)
        return outputs

    arrays = [list_convertible_values(source, target) for source in sources]
    length = max(map(len, arrays))
    return compute_outputs, [np.resize(x, length) for x in arrays], target


def build_bitcast_case(target):
    """Bitcasts to `target` from each type of its size. The values include NaNs and subnormals."""
    sources = [x for x in NUMERIC_DTYPES if x.itemsize == target.itemsize]

    def compute_outputs(*values):
        return {x.name: value.view(target.numpy) for x, value in zip(sources, values, strict=True)}

    bits = list_extreme_integers(target.unsigned)
    return compute_outputs, [bits.view(x.numpy) for x in sources], target


CASES = {
    **{f"operations {x.value}": build_operation_case(x) for x in INTEGER_DTYPES},
    **{f"literals {x.value}": build_literal_case(x) for x in INTEGER_DTYPES},
    **{f"casts to {x.value}": build_cast_case(x) for x in NUMERIC_DTYPES},
    **{f"bitcasts to {x.value}": build_bitcast_case(x) for x in NUMERIC_DTYPES},
}


def build_case_formula(name):
    compute_outputs, arrays, output_dtype = CASES[name]
    return build_formula(
        lambda *values: list(compute_outputs(*values).values()),
        [IR_DTYPES[x.dtype] for x in arrays],
        output_dtype,
    )


@pytest.mark.parametrize("name", CASES)
def test_result_equals_numpy(device, name):
    compute_outputs, arrays, output_dtype = CASES[name]
    expected_outputs = compute_outputs(*arrays)
    actual_outputs = evaluate_formula(
        device, build_case_formula(name), arrays, len(expected_outputs)
    )
    bits_dtype = output_dtype.unsigned.numpy
    for actual, (label, expected) in zip(actual_outputs.T, expected_outputs.items(), strict=True):
        expected_bits = expected.astype(output_dtype.numpy).view(bits_dtype)
        assert_array_equal(actual.view(bits_dtype), expected_bits, err_msg=label)


@pytest.mark.parametrize("dtype", INTEGER_DTYPES)
def test_operations_are_traced_in_the_integer_type(dtype):
    nodes = build_case_formula(f"operations {dtype.value}").trace.kernel.program.nodes
    assert {node.dtype for node in nodes} == {dtype, DType.BOOL}
    assert {node.op for node in nodes} >= set(list_integer_ops(dtype))


@pytest.mark.parametrize("name", CASES)
def test_nvrtc_compiles(name):
    import_or_skip("cupy")
    code = build_kernel_source(KernelType.FILL, build_case_formula(name).trace.kernel, Tuning())
    for architecture in (min(offline.ARCHITECTURES), max(offline.ARCHITECTURES)):
        assert offline.compile_offline(code, architecture).cubin
