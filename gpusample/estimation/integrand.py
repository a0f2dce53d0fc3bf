"""An integrand with its distributions and arguments, and how it is called on samples."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from types import NoneType

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.complex_numbers import is_complex, split_complex
from gpusample.compiler.ops import Value
from gpusample.distributions.base import Distribution, validate_distribution
from gpusample.distributions.binding import bind_parameters, get_structure_key, make_template
from gpusample.distributions.evaluation import (
    draw_sample,
    get_sample_width,
    has_constant_pdf,
    wrap_sample,
)
from gpusample.distributions.parameters import (
    get_declared_parameter_names,
    get_operands,
    validate_parameters,
)
from gpusample.estimation.batch import Batch
from gpusample.estimation.layout import OutputLayout
from gpusample.geometry.vectors import Point
from gpusample.kernel.operands import Operand
from gpusample.util.arrays import repeat_scalar
from gpusample.util.cache import LRUCache

_constant_pdfs: LRUCache[Value] = LRUCache(16)  # of built-in distributions without parameters


def flatten_result(result: object) -> tuple[list[Value], tuple[int, ...]]:
    """Return the leaves of a tree of tuples, lists and points in C order, and its shape."""
    if not isinstance(result, (tuple, list, Point, dict, str, NoneType)):
        return [result], ()
    if not isinstance(result, (tuple, list, Point)) or not len(result):
        raise TypeError(
            f"f must return a number for each sample, or a tuple of them, not {result!r:.200}"
        )
    parts = [flatten_result(part) for part in result]
    if len(shapes := {shape for _, shape in parts}) > 1:
        raise TypeError(
            f"f must return parts of one shape, not {sorted(shapes)}: unpack them into one flat "
            "tuple, as in (value, *vector)"
        )
    return [leaf for leaves, _ in parts for leaf in leaves], (len(parts), *shapes.pop())


@np.errstate(all="ignore")
def _compute_pdf(distribution: Distribution) -> Value:
    """Return the density of a distribution whose density is constant."""
    return draw_sample(distribution, [np.float64(0.5)] * distribution.draws, True)[1]


class Integrand(Batch):
    """`f(*samples, *args)`, divided by the density if `weighted`, for each row of a batch.

    Attributes:
        structure_keys: Each distribution's `get_structure_key`, which is None for a user's.
        needs_pdf: Whether a kernel divides by a density. The host applies constant ones.
        checks_density: Whether the last output flags a density of 0, which a user's may give.
    """

    def __init__(
        self, f: Callable[..., object], dist: object, args: object, weighted: bool, host: bool
    ) -> None:
        if not callable(f):
            raise TypeError(f"f must be a function of a sample, such as lambda d: d.z, not {f!r}")
        self.f, self.weighted, self.host = f, weighted, host
        self.distributions: list[Distribution] = []
        self.draws_per_sample, self.needs_pdf = 0, False
        operands: list[Operand] = []
        for value in dist if isinstance(dist, (tuple, list)) and dist else (dist,):
            distribution = validate_distribution("dist", value)
            validate_parameters(distribution)  # An array may have changed since construction.
            self.distributions.append(make_template(distribution))
            self.draws_per_sample += distribution.draws
            self.needs_pdf |= weighted and not has_constant_pdf(distribution)
            operands += get_operands(distribution)
        self.structure_keys = tuple(map(get_structure_key, self.distributions))
        self.checks_density = self.needs_pdf and None in self.structure_keys
        super().__init__(args, operands)

    @property
    def user_code(self) -> list[object]:
        has_user_class = None in self.structure_keys
        return [self.f, *self.args, *(self.distributions if has_user_class else ())]

    @property
    def sample_widths(self) -> list[int]:
        """The number of components of each distribution's sample."""
        return [get_sample_width(x) for x in self.distributions]

    @property
    def component_count(self) -> int:
        return sum(self.sample_widths)

    def bind_distributions(self, values: Sequence[tuple[Value, ...]]) -> Iterator[Distribution]:
        remaining = iter(values)
        return (bind_parameters(x, remaining) for x in self.distributions)

    def draw_samples(self, u: Sequence[Value], values: Sequence[tuple[Value, ...]]) -> list[Value]:
        """Return each distribution's components, then the joint density if `needs_pdf`."""
        components: list[Value] = []
        densities, remaining = [], iter(u)
        for distribution in self.bind_distributions(values):
            needs_pdf = self.weighted and not has_constant_pdf(distribution)
            uniforms = list(itertools.islice(remaining, distribution.draws))
            point, density = draw_sample(distribution, uniforms, needs_pdf)
            components += point.components
            if needs_pdf:
                densities.append(density)
        if densities:
            components.append(math.prod(densities[1:], start=densities[0]))
        return components

    def draw_row_samples(self, rows: NDArray[np.int64], u: NDArray[np.float64]) -> Value:
        """Return `draw_samples` on the host, for `u` of shape (draws, rows or 1, samples)."""
        values = [
            x if isinstance(x, tuple) else tuple(x.T[..., None]) for x in self.get_row_values(rows)
        ]
        shape = (len(rows), u.shape[-1])
        return np.array([np.broadcast_to(x, shape) for x in self.draw_samples(list(u), values)])

    def build_points(self, components: Iterable[Value]) -> list[Value]:
        """Group the result of `draw_samples` into one point or number for each distribution."""
        remaining = iter(components)
        return [
            wrap_sample(x, itertools.islice(remaining, get_sample_width(x)))
            for x in self.distributions
        ]

    def compute_support_measures(self) -> NDArray[np.float64]:
        """Return each row's product of 1 / pdf, over the distributions with a constant pdf."""
        measures = repeat_scalar(1.0, self.row_count, np.float64)
        if not (self.weighted and any(map(has_constant_pdf, self.distributions))):
            return measures
        values = [x if isinstance(x, tuple) else tuple(x.T) for x in self.operand_values]
        for distribution in self.bind_distributions(values):
            if has_constant_pdf(distribution):
                has_parameters = bool(get_declared_parameter_names(distribution))
                key = None if has_parameters else get_structure_key(distribution)
                measures /= _constant_pdfs.get_or_build(key, partial(_compute_pdf, distribution))
        return measures

    def call(self, points: Sequence[Point], args: Sequence[object]) -> object:
        return self.f(*points, *args)

    def trace_outputs(
        self, points: Sequence[Point], operands: Iterable[Iterable[Value]]
    ) -> tuple[list[Value], OutputLayout]:
        """Return f's real outputs for traced samples, in the order of their layout."""
        leaves, shape = flatten_result(self.call(points, self.rebuild_args(operands)))
        if not is_complex(leaves):
            return leaves, OutputLayout(shape, False)
        return [part for leaf in leaves for part in split_complex(leaf)], OutputLayout(shape, True)


def divide_by_density(values: Sequence[Value], density: Value) -> list[Value]:
    """Where the density is 0, on the edge of the support, the values count as 0."""
    return [np.where(density <= 0, 0.0, np.divide(value, density)) for value in values]
