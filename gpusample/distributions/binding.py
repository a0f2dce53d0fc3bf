"""Copies of a distribution with other parameter values, and the key that identifies its trace.

A template is a copy without parameter values, so a cached formula that holds one keeps no array
alive. A bound copy has tracers, or the arrays of one block of samples, as its parameter attributes.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

from gpusample.compiler.ops import Value
from gpusample.distributions.parameters import ParameterSet, set_operands, wrap_parameter
from gpusample.kernel.operands import Operand

if TYPE_CHECKING:
    from gpusample.distributions.base import Distribution


def get_structure_key(distribution: "Distribution") -> Hashable | None:
    """Return a key that is equal for distributions with equal traces.

    It is None if a user's class is involved, since its methods may read any state.
    """
    if not distribution._is_built_in:
        return None
    declarations = distribution._parameter_set.declarations
    if components := distribution._component_distributions:
        keys = tuple(map(get_structure_key, components))
        options = tuple(x for x in distribution._options if x[1] not in (components, *components))
        return None if None in keys else (type(distribution), keys, options, declarations)
    return type(distribution), distribution._options, declarations


def bind_parameters[D: "Distribution"](distribution: D, values: Iterator[tuple[Value, ...]]) -> D:
    """Return a bound copy. It consumes one tuple of `values` for each of `get_operands`."""
    bound = object.__new__(type(distribution))
    attributes = vars(bound)
    attributes.update(vars(distribution))
    declarations, constraints, operands = distribution._parameter_set
    if operands:
        attributes["_parameter_set"] = ParameterSet(declarations, constraints)
    for name, event_shape, _ in declarations:
        attributes[name] = wrap_parameter(next(values), event_shape)
    if components := distribution._component_distributions:
        bound._set_components(tuple(bind_parameters(x, values) for x in components))
    return bound


def make_template[D: "Distribution"](distribution: D) -> D:
    """Return a copy that can be bound, and that holds no parameter values."""
    return bind_parameters(distribution, itertools.repeat((None,)))


def replace_operands[D: "Distribution"](distribution: D, operands: Sequence[Operand]) -> D:
    """Return a copy that is sampled with `operands`, in the order of `get_operands`."""
    template = make_template(distribution)
    set_operands(template, operands)
    _register_cache_eviction(template)  # The copy may be sampled after `distribution` is deleted.
    return template


def _register_cache_eviction(distribution: "Distribution") -> None:
    distribution._register_cache_eviction()
    for component in distribution._component_distributions:
        _register_cache_eviction(component)
