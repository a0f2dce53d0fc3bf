"""`warp`, `pdf` and `logpdf`: traced inputs extend the caller's trace, and arrays run a kernel."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gpusample.array_ops.call_cache import CallKey, make_call_key, run_cached_call
from gpusample.array_ops.elementwise import apply_elementwise, lists_array_components
from gpusample.array_ops.rotations import build_rotation_operand
from gpusample.compiler.dtypes import DType
from gpusample.compiler.numerics import get_epsilon
from gpusample.compiler.ops import Value
from gpusample.compiler.tracer import Tracer
from gpusample.distributions.binding import bind_parameters, get_structure_key, make_template
from gpusample.distributions.evaluation import (
    draw_sample,
    evaluate_density,
    evaluate_log_density,
    get_sample_class,
    get_sample_width,
    has_rotation_samples,
    pack_sample,
    unpack_sample,
    wrap_sample,
)
from gpusample.distributions.parameters import get_operands, validate_float32
from gpusample.geometry.vectors import Point, is_matrix
from gpusample.kernel.operands import Operand, is_validation_deferred

if TYPE_CHECKING:
    from gpusample.distributions.base import Distribution


def dispatch_warp(distribution: "Distribution", u: Any) -> Value:
    """Implement `Distribution.warp`."""
    call_key = _make_call_key(distribution, "warp", u)
    if (samples := run_cached_call(call_key, (u,))) is not None:
        return samples
    is_point = isinstance(u, Point) or _is_tuple_of_arrays(u)
    uniforms = Operand("u", Point.of(*u) if is_point else u, (distribution.draws,))
    if (bound := _bind_if_traced(distribution, uniforms)) is not None:
        return wrap_sample(bound, draw_sample(bound, uniforms.get_traced_components())[0])
    # The result has the type that it has in a trace, where only the parameters may be traced.
    is_point |= lists_array_components(u, uniforms)
    is_point |= is_validation_deferred() and bool(distribution.shape) and not uniforms.shape
    if uniforms.is_float32:
        validate_float32(distribution, with_density=False)
    template = make_template(distribution)

    def compute_sample(inputs: list[tuple[Value, ...]]) -> Sequence[Value]:
        bound = bind_parameters(template, iter(inputs[1:]))
        sample = draw_sample(bound, inputs[0])[0]
        return sample.components if is_point else pack_sample(bound, sample)

    structure_key = get_structure_key(distribution)
    key = structure_key and ("warp", is_point, structure_key)
    operands = (uniforms, *get_operands(distribution))
    dtype = DType.FLOAT32 if uniforms.is_float32 else DType.FLOAT64
    is_wrapped = is_point and bool(distribution.event_shape)
    event_shape = _get_event_shape(distribution, is_wrapped)
    samples = apply_elementwise(
        compute_sample, key, operands, event_shape, dtype, dtype, call_key=call_key
    )
    return get_sample_class(distribution)(samples) if is_wrapped else samples


def dispatch_density(distribution: "Distribution", x: object, *, is_log: bool) -> Value:
    """Implement `Distribution.pdf` or, if `is_log`, `Distribution.logpdf`."""
    call_key = _make_call_key(distribution, "logpdf" if is_log else "pdf", x)
    if (density := run_cached_call(call_key, (x,))) is not None:
        return density
    evaluate = evaluate_log_density if is_log else evaluate_density
    is_point = isinstance(x, Point) and not is_matrix(x)
    if has_rotation_samples(distribution):
        samples = build_rotation_operand("x", x)
    else:
        samples = Operand("x", x, _get_event_shape(distribution, is_point))

    def evaluate_at(bound: "Distribution", elements: tuple[Value, ...], tolerance: float) -> Value:
        sample = (
            get_sample_class(bound).of(*elements) if is_point else unpack_sample(bound, elements)
        )
        return evaluate(bound, sample, tolerance)

    if (bound := _bind_if_traced(distribution, samples)) is not None:
        elements = samples.get_traced_components()
        return evaluate_at(bound, elements, max(map(get_epsilon, elements)))
    template = make_template(distribution)
    tolerance = get_epsilon(np.float32(0) if samples.is_float32 else np.float64(0))

    def compute_density(inputs: list[tuple[Value, ...]]) -> Sequence[Value]:
        return (evaluate_at(bind_parameters(template, iter(inputs[1:])), inputs[0], tolerance),)

    structure_key = get_structure_key(distribution)
    key = structure_key and ("pdf", is_log, is_point, tolerance, structure_key)
    operands = (samples, *get_operands(distribution))
    output_dtype = DType.FLOAT32 if samples.is_float32 else DType.FLOAT64
    return apply_elementwise(
        compute_density,
        key,
        operands,
        (),
        DType.FLOAT64,
        output_dtype,
        explain_nan=functools.partial(distribution._validate_samples, samples),
        call_key=call_key,
    )


def _make_call_key(distribution: "Distribution", method: str, argument: object) -> CallKey | None:
    if type(argument) is not np.ndarray or distribution.shape:
        return None
    # An operand without a shape is immutable, so its identity stands for its value.
    structure_key = get_structure_key(distribution)
    return make_call_key(
        structure_key and (method, structure_key, get_operands(distribution)), (argument,)
    )


def _bind_if_traced(distribution: "Distribution", argument: Operand) -> "Distribution | None":
    """Return a copy bound to its own values, if `argument` or any parameter is traced."""
    operands = get_operands(distribution)
    if not (argument.is_traced or any(operand.is_traced for operand in operands)):
        return None
    return bind_parameters(distribution, (x.get_traced_components() for x in operands))


def _get_event_shape(distribution: "Distribution", is_point: bool) -> tuple[int, ...]:
    return (get_sample_width(distribution),) if is_point else distribution.event_shape


def _is_tuple_of_arrays(value: object) -> bool:
    return isinstance(value, tuple) and any(
        isinstance(x, Tracer) or getattr(x, "ndim", 0) for x in value
    )
