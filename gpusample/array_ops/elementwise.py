"""A formula over arrays: for `warp`, `pdf`, the quaternion helpers and checks of parameters."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from gpusample.array_ops.call_cache import CallKey, cache_call
from gpusample.backends.base import Backend, BoundFormula, BoundKernel
from gpusample.backends.cpu.backend import CpuBackend
from gpusample.backends.registry import open_backend
from gpusample.compiler.dtypes import DType
from gpusample.compiler.ops import Value
from gpusample.geometry.vectors import Point, is_component_list
from gpusample.kernel.formula import Formula, get_cached_formula
from gpusample.kernel.operands import Operand, broadcast_operand_shapes, choose_float_dtype
from gpusample.kernel.reducers import MIN, REDUCTION_BLOCK_SIZE
from gpusample.kernel.signature import SampleRange
from gpusample.util.arrays import get_gpu_index, use_device_of

#: Takes one tuple of components for each operand, and returns the components of the result.
type Function = Callable[[list[tuple[Value, ...]]], Sequence[Value]]

_MIN_REDUCTION_SIZE = 2 * REDUCTION_BLOCK_SIZE


def _select_backend(operands: Sequence[Operand], host_device: str = "cpu") -> Backend:
    """Open the first GPU that holds an operand, else `host_device`."""
    for operand in operands:
        if operand.shape and (gpu_index := get_gpu_index(operand.source)) is not None:
            return open_backend(f"cuda:{gpu_index}")
    return open_backend(host_device)


def lists_array_components(value: Value, operand: Operand) -> bool:
    """Whether `value` is a tuple or list of components, or of rows of them, that include arrays."""
    if not (operand.shape and operand.event_shape and isinstance(value, tuple | list)):
        return False
    width = operand.event_shape[-1]
    rows = value if len(operand.event_shape) == 2 else [value]
    return all(isinstance(x, Point) or is_component_list(x, width) for x in rows)


def _bind_function(
    backend: Backend,
    function: Function,
    key: Hashable | None,
    operands: Sequence[Operand],
    dtypes: tuple[DType, DType],
) -> tuple[Formula, BoundFormula]:
    shape = broadcast_operand_shapes(operands)
    inputs, values = zip(*(backend.prepare_operand(x, shape) for x in operands), strict=True)
    formula = get_cached_formula(
        key and (key, inputs, dtypes), lambda: Formula(lambda _, x: function(x), inputs, *dtypes)
    )
    return formula, backend.bind(formula, values)


def apply_elementwise(
    function: Function,
    key: Hashable | None,
    operands: Sequence[Operand],
    event_shape: tuple[int, ...],
    float_dtype: DType,
    output_dtype: DType,
    host_device: str = "cpu",
    *,
    explain_nan: Callable[[Any], None] | None = None,
    call_key: CallKey | None = None,
) -> Any:
    """Return the results of `function`, of shape (*shape, *event_shape), on the operands' device.

    It computes in `float_dtype`. Calls with an equal `key` share one trace.

    Args:
        explain_nan: Raises if an invalid operand left NaN in the result, which is its argument.
            It is not called if the kernel shows that there is no NaN.
        call_key: From `make_call_key`, for the leading operands, so that `run_cached_call` can
            repeat this call.
    """
    shape = broadcast_operand_shapes(operands)
    sample_range = SampleRange(0, 0, 0, math.prod(shape))
    backend = _select_backend(operands, host_device)
    with backend.use_device([x.source for x in operands]):
        out = backend.empty((*shape, *event_shape), output_dtype.numpy)
        if not sample_range.count:
            return out
        formula, bound = _bind_function(
            backend, function, key, operands, (float_dtype, output_dtype)
        )
        may_have_nan = True
        if isinstance(backend, CpuBackend) and isinstance(bound, BoundKernel):
            if explain_nan:
                may_have_nan = backend.launch_checked_fill(bound, sample_range, out)
            else:
                bound.fill(sample_range, out)
            if call_key:
                cache_call(call_key, formula, bound, operands, out, explain_nan is not None)
        else:
            bound.fill(sample_range, out)
    result = out if out.ndim else out[()]
    if explain_nan and may_have_nan:
        explain_nan(result)
    return result


def find_first_failure(test: Function, *operands: Operand) -> int | None:
    """Return the flat index of the first element of `operands` that fails `test`, or None."""
    count = math.prod(broadcast_operand_shapes(operands))
    dtype = choose_float_dtype(operands)
    if count == 0:
        return None
    if count >= _MIN_REDUCTION_SIZE:  # A reduction reads the array once and writes nothing.
        backend = _select_backend(operands)
        with backend.use_device([x.source for x in operands]):
            bound_formula = _bind_function(backend, test, test, operands, (dtype, dtype))[1]
            if bound_formula.reduce(SampleRange(0, 0, 0, count))[0, 0, MIN] == 1:
                return None
    passed = apply_elementwise(test, test, operands, (), dtype, dtype, "numpy")
    with use_device_of(passed):
        return None if passed.all() else int(passed.argmin())
