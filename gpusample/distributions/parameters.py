"""Declaration and validation of a distribution's parameters and options.

A parameter is numeric, may be an array, and reaches a kernel as an operand. An option is any
hashable value, and is a constant of the trace. Both are read-only attributes of the distribution.
"""

import functools
import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpusample.array_ops.constraints import Constraint, Interval, JointConstraint
from gpusample.compiler.ops import Value
from gpusample.geometry.matrices import Matrix, get_entries
from gpusample.geometry.vectors import make_vector
from gpusample.kernel.operands import Operand, broadcast_operand_shapes
from gpusample.util.validation import validate_integer

if TYPE_CHECKING:
    from gpusample.distributions.base import Distribution


class Declaration(NamedTuple):
    """The properties of one parameter that affect a trace."""

    name: str
    event_shape: tuple[int, ...]
    #: Whether kernels check its range, as they do for arrays and traced values. A single value is
    #: checked by the constructor and cannot change.
    is_guarded: bool


class ParameterSet(NamedTuple):
    """A distribution's parameters, in declaration order."""

    declarations: tuple[Declaration, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    #: One for each declaration, then those of the component distributions. A template has none.
    operands: tuple[Operand, ...] = ()


def validate_parameter_shape(shape: object) -> tuple[int, ...]:
    """Return the shape of one value of a parameter as a tuple: (), (k,) or (rows, columns)."""
    lengths = shape if isinstance(shape, tuple | list) else (shape,)
    if len(lengths) > 2:
        raise ValueError(f"shape must be (), (k,) or (rows, columns), not {shape!r}")
    return tuple(validate_integer("each length in shape", length, 1) for length in lengths)


def wrap_parameter(components: tuple[Value, ...], event_shape: tuple[int, ...]) -> Value:
    """Return a parameter as a formula reads it: a scalar, `Vec3`, `Point` or `Matrix`."""
    if len(event_shape) < 2:
        return make_vector(components) if event_shape else components[0]
    return Matrix.of(*itertools.batched(components, event_shape[1]))


def declare_parameter(
    distribution: "Distribution", operand: Operand, constraint: Constraint
) -> None:
    """Validate `operand`, and add it to `distribution` as the attribute `operand.name`."""
    if operand.needs_validation:
        constraint.validate(operand)
    declarations, constraints, operands = distribution._parameter_set
    count = len(declarations)
    operands = (*operands[:count], operand, *operands[count:])
    is_guarded = bool(operand.shape or operand.is_traced)
    declaration = Declaration(operand.name, operand.event_shape, is_guarded)
    vars(distribution).update(
        {operand.name: get_attribute_value(operand)},
        shape=broadcast_operand_shapes(operands),
        _parameter_set=ParameterSet(
            (*declarations, declaration), (*constraints, constraint), operands
        ),
    )


def declare_joint_constraint(distribution: "Distribution", constraint: JointConstraint) -> None:
    """Validate a condition on parameters that are already declared, and guard it in kernels."""
    _validate_joint_constraint(distribution, constraint)
    vars(distribution)["_joint_constraints"] = (*distribution._joint_constraints, constraint)


def _validate_joint_constraint(distribution: "Distribution", constraint: JointConstraint) -> None:
    operands_by_name = {x.name: x for x in get_own_operands(distribution)}
    operands = [operands_by_name[name] for name in constraint.names if name in operands_by_name]
    if all(x.needs_validation for x in operands):
        constraint.validate(operands)


def declare_options(distribution: "Distribution", **options: Hashable) -> None:
    """Add read-only attributes. Names that start with "_" are left out of `get_options`."""
    vars(distribution).update(options, _options=(*distribution._options, *options.items()))


def set_operands(distribution: "Distribution", operands: Sequence[Operand]) -> None:
    """Replace the operands and the `shape` of a distribution that is under construction."""
    vars(distribution).update(
        shape=broadcast_operand_shapes(operands),
        _parameter_set=distribution._parameter_set._replace(operands=tuple(operands)),
    )


def guard_all_parameters(distribution: "Distribution") -> None:
    """Make kernels check every parameter's range, for code that is given other values later."""
    parameter_set = distribution._parameter_set
    declarations = tuple(x._replace(is_guarded=True) for x in parameter_set.declarations)
    distribution._parameter_set = parameter_set._replace(declarations=declarations)


def get_operands(distribution: "Distribution") -> tuple[Operand, ...]:
    """Return the parameter values, then those of the components, in the order of binding."""
    return distribution._parameter_set.operands


def get_own_operands(distribution: "Distribution") -> tuple[Operand, ...]:
    """Return the parameter values, without those of the components."""
    declarations, _, operands = distribution._parameter_set
    return operands[: len(declarations)]


def get_declared_parameter_names(distribution: "Distribution") -> list[str]:
    return [declaration.name for declaration in distribution._parameter_set.declarations]


def get_options(distribution: "Distribution") -> dict[str, object]:
    """Return the public options that are not None."""
    options = distribution._options
    return {name: value for name, value in options if name[0] != "_" and value is not None}


def get_attribute_value(operand: Operand) -> Value:
    """Return a parameter's attribute: the array that kernels read, or an immutable copy."""
    if operand.is_traced and operand.event_shape:
        return wrap_parameter(operand.components, operand.event_shape)
    return operand.array if operand.shape or operand.event_shape else operand.components[0]


def check_attribute_writable(distribution: "Distribution", name: str) -> None:
    """Raise AttributeError if `name` is a parameter or an option."""
    if name in get_declared_parameter_names(distribution) or name in dict(distribution._options):
        raise AttributeError(f"{name} cannot be changed: make a new {type(distribution).__name__}")


def validate_parameters(distribution: "Distribution") -> None:
    """Raise the constructor's ValueError if an array parameter is now out of range."""
    _, constraints, operands = distribution._parameter_set
    for constraint, operand in zip(constraints, operands, strict=False):
        if operand.shape:
            constraint.validate(operand)
    for joint_constraint in distribution._joint_constraints:
        _validate_joint_constraint(distribution, joint_constraint)
    for component in distribution._component_distributions:
        validate_parameters(component)


def validate_float32(
    distribution: "Distribution", *, with_density: bool, check_arrays: bool = False
) -> None:
    """Raise ValueError if float32 cannot represent a parameter or, if `with_density`, the density.

    Built-in formulas scale their parameters in float64, so their samples need no check. Array
    parameters are skipped unless `check_arrays` is true.
    """
    for component in distribution._component_distributions:
        validate_float32(component, with_density=with_density, check_arrays=check_arrays)
    is_built_in = distribution._is_built_in
    if with_density:
        distribution._validate_float32_density()
    elif is_built_in:
        return
    intervals = dict(distribution._float32_density_ranges) if with_density else {}
    _, constraints, operands = distribution._parameter_set
    for constraint, operand in zip(constraints, operands, strict=False):
        interval = intervals.get(operand.name)
        if interval is None and not is_built_in and isinstance(constraint, Interval):
            interval = None if operand.is_float32 else constraint.restrict_to_float32()
        if interval is None or operand.is_traced or (operand.shape and not check_arrays):
            continue
        if invalid := interval.find_invalid(operand):
            constraint.validate(operand)
            raise ValueError(
                f"{operand.name}={invalid} makes {type(distribution).__name__} underflow or "
                f"overflow in float32: use dtype='float64', or a value in {interval}"
            )


def compute_validity(bound: "Distribution", excluded_names: tuple[str, ...] = ()) -> Value | None:
    """Return whether the guarded parameters are in range, or None if none is guarded."""
    conditions = _build_range_conditions(bound, excluded_names)
    return functools.reduce(operator.and_, conditions) if conditions else None


def _build_range_conditions(bound: "Distribution", excluded_names: tuple[str, ...]) -> list[Value]:
    # An invalid component invalidates every sample, whichever component was selected.
    component_conditions = [
        condition
        for component in bound._component_distributions
        for condition in _build_range_conditions(component, ())
    ]
    conditions = []
    declarations, constraints, _ = bound._parameter_set
    for (name, _, is_guarded), constraint in zip(declarations, constraints, strict=True):
        if is_guarded and name not in excluded_names:
            conditions.append(constraint.contains(get_entries(getattr(bound, name))))
    for names, test, _ in bound._joint_constraints:
        if any(x.is_guarded and x.name in names for x in declarations):
            values = (getattr(bound, name) for name in names)
            conditions.append(test([get_entries(x) for x in values if x is not None])[0])
    return conditions + component_conditions
