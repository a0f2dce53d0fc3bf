"""Build a distribution from command-line options, which mirror its constructor's parameters."""

import argparse
import functools
import inspect
import shlex

from gpusample.cli import expression
from gpusample.cli.parser import VECTOR_NAMES, Parser
from gpusample.distributions import DISTRIBUTIONS, Distribution
from gpusample.distributions.evaluation import get_sample_class, has_rotation_samples, pack_sample
from gpusample.geometry.vectors import Point
from gpusample.util.validation import validate_choice

_HELP = {
    "axis": "X,Y,Z",
    "normals": 'the distribution of normals of reflected, such as "ggx --alpha 0.1"',
    "f": "the density of axial, as arithmetic in theta",
    "points": "angles of narrow features of --f, comma-separated",
    "method": "inverse or sum",
    "form": "quaternion or matrix",
    "laws": 'a component of a mixture, such as "uniform-cone --angle 0.1"; repeat it',
    "weights": "of discrete, or one for each --laws of mixture, comma-separated",
    "x": "the points of tabulated, comma-separated",
    "density": "one for each --x, comma-separated",
    "theta": "the angles of axial-table, comma-separated",
    "values": "one for each --theta, comma-separated",
    "mean": "a rotation: the 4 components of a quaternion, or 9 matrix entries row by row",
    "matrix": "of bingham, matrix-fisher: 9 entries row by row, comma-separated",
}
_LIST_NAMES = ("points", "weights", "x", "density", "theta", "values")


@functools.cache  # Building the parser asks for each signature over 100 times.
def _get_parameters(distribution_class: type[Distribution]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(distribution_class).parameters)


def _get_option_name(name: str) -> str:
    return "mean_rotation" if name == "mean" else name  # `integrate` has its own --mean.


def _format_option(name: str) -> str:
    return "--" + _get_option_name(name).replace("_", "-")


def _collect_all_parameters() -> dict[str, inspect.Parameter]:
    return {name: x for cls in DISTRIBUTIONS.values() for name, x in _get_parameters(cls).items()}


def add_distribution_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "distribution parameters (numbers may be arithmetic, such as pi/6)"
    )
    for name, parameter in _collect_all_parameters().items():
        owners = ", ".join(x for x, cls in DISTRIBUTIONS.items() if name in _get_parameters(cls))
        action: str | type[argparse.Action] = "append" if name == "laws" else "store"
        action = argparse.BooleanOptionalAction if isinstance(parameter.default, bool) else action
        default_help = f"X,Y,Z of {owners}" if name in VECTOR_NAMES else f"of {owners}"
        group.add_argument(_format_option(name), action=action, help=_HELP.get(name, default_help))


def _parse_component(text: str) -> Distribution:
    parser = Parser(add_help=False)
    parser.add_argument("distribution")
    add_distribution_options(parser)
    return build_distribution(parser.parse(shlex.split(text)))


def _parse_matrix(name: str, text: str, value: float | tuple[float, ...]) -> object:
    """Return 9 numbers as the rows of a matrix. `mean` may be a quaternion instead."""
    lengths = (4, 9) if name == "mean" else (9,)
    if not isinstance(value, tuple) or len(value) not in lengths:
        expected = " or ".join(map(str, lengths))
        raise ValueError(
            f"{_format_option(name)} takes {expected} comma-separated numbers, not {text!r}"
        )
    return value if len(value) == 4 else [value[:3], value[3:6], value[6:]]


def _parse_value(name: str, text: str | bool | list[str]) -> object:
    """Convert what argparse stored for option `name` to the constructor's argument."""
    if isinstance(text, list):  # --laws
        return [_parse_component(component) for component in text]
    if isinstance(text, bool) or name in ("method", "form"):
        return text
    if name == "normals":
        return _parse_component(text)
    if name == "f":
        density, *others = expression.parse_expressions(text, ["theta"])
        if others:
            raise ValueError(f"--f must be one expression, not {text!r}")
        return lambda theta: density({"theta": theta})
    try:
        value = expression.evaluate_constants(text)
    except ValueError:
        raise ValueError(
            f"{_format_option(name)} must be a number, such as 0.5 or pi/6, not {text!r}"
        ) from None
    if name in ("matrix", "mean"):
        return _parse_matrix(name, text, value)
    if isinstance(value, tuple) and name not in (*VECTOR_NAMES, *_LIST_NAMES):
        raise ValueError(f"{_format_option(name)} takes one number, not {text!r}")
    return (value,) if name == "weights" and not isinstance(value, tuple) else value


def build_distribution(options: argparse.Namespace) -> Distribution:
    distribution_name = validate_choice("the distribution", options.distribution, DISTRIBUTIONS)
    distribution_class = DISTRIBUTIONS[distribution_name]
    parameters = _get_parameters(distribution_class)
    values = {name: getattr(options, _get_option_name(name)) for name in _collect_all_parameters()}
    provided = {name: value for name, value in values.items() if value is not None}
    for name in sorted(provided.keys() - parameters.keys()):
        valid_options = ", ".join(map(_format_option, parameters)) or "no parameters"
        raise ValueError(
            f"{distribution_name} has no {_format_option(name)}: it takes {valid_options}"
        )
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in provided:
            raise ValueError(f"{distribution_name} needs {_format_option(name)}")
    return distribution_class(**{name: _parse_value(name, text) for name, text in provided.items()})


def get_component_names(distribution: Distribution) -> list[str]:
    """Return the variable names of a sample's components in an expression."""
    if not distribution.event_shape:
        return ["x"]
    if get_sample_class(distribution) is Point:
        return [f"u{i + 1}" for i in range(distribution.draws)]
    return list("wxyz" if has_rotation_samples(distribution) else "xyz")


def get_column_names(distribution: Distribution) -> list[str]:
    """Return the header of a CSV file."""
    if distribution.event_shape == (3, 3):
        return [f"r{row}{column}" for row in "123" for column in "123"]
    return list(pack_sample(distribution, Point.of(*get_component_names(distribution))))
