"""A tally's bins, and the formula that finds a coordinate's bin."""

import functools
import math
import operator
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpusample.compiler.dtypes import DType
from gpusample.compiler.fast_paths import is_kernel_value, select_rarely
from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.numerics import is_float32
from gpusample.compiler.ops import Value
from gpusample.kernel.exact_sums import convert_to_integer
from gpusample.util.arrays import asnumpy
from gpusample.util.quantities import convert_to_radians
from gpusample.util.validation import validate_integer

MAX_BIN_COUNT = 2**28
_MAX_NEAR_EDGE_FRACTION = 2**-8


class Axis:
    """One axis of a tally: `count` bins between `edges`, or with no edges, integer indices."""

    def __init__(self, count: int, edges: NDArray[np.float64] | None) -> None:
        self.count, self.edges = count, edges
        self._tables: dict[np.dtype[np.floating], tuple[LookupTable, float]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Axis, (self.count, self.edges)

    def _get_thresholds(self, dtype: np.dtype[np.floating]) -> tuple[LookupTable, float]:
        """The least `dtype` values in each bin and past the last, and an error in bin widths.

        It bounds the error of a position that is computed in `dtype` as if the bins were equal.
        """
        if dtype not in self._tables:
            assert self.edges is not None
            with np.errstate(all="ignore"):
                rounded = self.edges.astype(dtype)
                is_below = rounded < self.edges
                is_below[-1] = rounded[-1] <= self.edges[-1]  # The last bin includes its end.
                thresholds = np.where(is_below, np.nextafter(rounded, dtype.type(np.inf)), rounded)
                low, high = self.edges[0], self.edges[-1]
                width = (high - low) / self.count
                error = abs(self.edges - np.linspace(low, high, self.count + 1)).max()
                error += 2 * np.finfo(dtype).eps * (abs(low) + abs(high))
                error = float(error / width) if 1e-30 < width < 1e30 else math.inf
            self._tables[dtype] = LookupTable(thresholds), error
        return self._tables[dtype]

    def find_bin(self, x: Value) -> Value:
        """Return the uint32 bin, which is ≥ count outside. An index axis takes integers too."""
        if self.edges is None:
            return np.where((x >= 0) & (x < self.count), x.astype(np.uint32), self.count)
        table, error = self._get_thresholds(x.dtype)
        if error < 1 / 16:  # Arithmetic finds the nearest edge, whatever its rounding.
            low, high = self.edges[[0, -1]].tolist()
            position = (x - low) * (self.count / (high - low)) + 0.5
            position = np.fmin(np.fmax(position, 0.0), float(self.count))
            edge_index = convert_to_integer(position, DType.UINT32)
        else:
            edge_index = table.search(x)
        return edge_index - (x < table.take(edge_index, x.dtype)).astype(np.uint32)

    def estimate_bin(self, x: Value) -> tuple[Value, Value] | None:
        """Return a bin in a few operations, and whether x is too near an edge to rely on it.

        Adding a power of two leaves the position in the mantissa, in fixed point. Positions out of
        range have another exponent, and so give a large bin.
        """
        if self.edges is None or not is_kernel_value(x):
            return None
        mantissa_bits, unsigned = np.finfo(x.dtype).nmant, x.ir_dtype.unsigned.numpy
        fraction_bits = 23 - (self.count + 1).bit_length() if is_float32(x) else 32
        base, unit = 2.0 ** (mantissa_bits - fraction_bits), 2.0**-fraction_bits
        # The addend and the sum each round by up to a unit.
        error = self._get_thresholds(x.dtype)[1] / unit + 2
        if self.count + 1 >= base or not error * unit < _MAX_NEAR_EDGE_FRACTION:
            return None
        margin = 2 ** math.ceil(math.log2(error))
        low, high = self.edges[[0, -1]].tolist()
        scale = self.count / (high - low)
        bits = (x * scale + (base + margin * unit - low * scale)).view(unsigned)
        base_bin = int(x.dtype.type(base).view(unsigned)) >> fraction_bits
        is_near_edge = bits.astype(np.uint32) & (2**fraction_bits - 2 * margin) == 0
        return (bits >> fraction_bits).astype(np.uint32) - base_bin, is_near_edge


def _convert_floats(name: str, value: object) -> NDArray[np.float64]:
    try:
        return asnumpy(convert_to_radians(name, value)).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be real numbers, not {value!r:.100}: {error}") from None


def _parse_axis(bins: object, limits: object) -> Axis:
    if isinstance(bins, Real) or getattr(bins, "ndim", None) == 0:
        if (count := validate_integer("bins", bins, 1)) > MAX_BIN_COUNT:
            raise ValueError(f"bins={count} exceeds the maximum of 2**28")
        if limits is None:
            return Axis(count, None)
        bounds = _convert_floats("range", limits)
        if bounds.shape != (2,) or not -np.inf < bounds[0] < bounds[1] < np.inf:
            raise ValueError(f"range must be finite (low, high) with low < high, not {limits!r}")
        edges = np.linspace(bounds[0], bounds[1], count + 1)
    else:
        edges = _convert_floats("bins", bins)
        if limits is not None:
            raise ValueError(f"range={limits!r} cannot be combined with edges in bins: omit it")
    if edges.ndim != 1 or len(edges) < 2:
        raise ValueError(
            f"bins must be a count, 2 or more edges, or a tuple of these with one for each axis, "
            f"not an array of shape {edges.shape}"
        )
    for index in np.flatnonzero(~(edges[1:] > edges[:-1]))[:1]:
        raise ValueError(
            f"the edges of bins must ascend, but edge {index + 1} is {edges[index + 1]} after "
            f"{edges[index]}"
        )
    edges.setflags(write=False)
    return Axis(len(edges) - 1, edges)


class Location(NamedTuple):
    """A score's flat cell, and whether its coordinates are NaN or a fractional index."""

    cell: Value
    is_invalid: Value


class Tally:
    """A sum of scores, or a grid of sums. It describes the bins, and holds no results.

    Args:
        bins: None for one sum. Otherwise a count with a `range`, an array or list of edges, or a
            count alone for the integer indices 0 to count - 1. A tuple has one for each axis. As
            in `numpy.histogram`, a bin includes its lower edge, and the last its upper edge too.
        range: (low, high), or for several axes a tuple of those, with None for the others.

    Attributes:
        shape: The number of bins along each axis.
    """

    def __init__(self, bins: ArrayLike | tuple[ArrayLike, ...] | None = None, range: object = None):
        if bins is None and range is not None:
            raise ValueError(f"range={range!r} needs bins, such as bins=100")
        range = range.tolist() if isinstance(range, np.ndarray) and range.ndim == 2 else range
        is_nested = isinstance(range, tuple | list) and any(
            limits is None or np.ndim(limits) for limits in range
        )
        if isinstance(bins, tuple) or (is_nested and isinstance(bins, list)):
            axis_bins: Sequence[object] = bins
            if any(isinstance(x, float) and (x < 1 or not x.is_integer()) for x in bins):
                raise ValueError(
                    f"bins={bins!r} is a tuple, which has one entry for each axis: pass edges as "
                    "a list or an array"
                )
        else:
            axis_bins = [] if bins is None else [bins] * (len(range) if is_nested else 1)  # type: ignore[arg-type]
        ranges: Sequence[object] = range if is_nested else [range] * len(axis_bins)  # type: ignore[assignment]
        if len(ranges) != len(axis_bins):
            raise ValueError(
                f"range={range!r} must have one entry for each of {len(axis_bins)} axes"
            )
        self.axes = tuple(map(_parse_axis, axis_bins, ranges))
        self.shape = tuple(axis.count for axis in self.axes)
        if math.prod(self.shape) > MAX_BIN_COUNT:
            raise ValueError(f"bins gives a grid of shape {self.shape}, above the maximum of 2**28")

    @property
    def cell_count(self) -> int:
        """The bins, and one more cell for the scores outside them."""
        return math.prod(self.shape) + bool(self.axes)

    @property
    def edges(self) -> NDArray[np.float64] | tuple[NDArray[np.float64], ...] | None:
        """The edges, or a tuple of them for several axes. Index i lies between i ∓ 1/2."""
        edges: tuple[Value, ...] = tuple(
            np.arange(x.count + 1) - 0.5 if x.edges is None else x.edges for x in self.axes
        )
        return edges[0] if len(edges) == 1 else edges or None

    def compute_volumes(self) -> NDArray[np.float64]:
        """Return each bin's product of widths, in `shape`."""
        widths = (np.ones(x.count) if x.edges is None else np.diff(x.edges) for x in self.axes)
        return functools.reduce(np.multiply.outer, widths)

    def _find_bins(self, coordinates: Sequence[Value]) -> list[Value]:
        """`find_bin` on each axis. A kernel reads the edges only for a coordinate near one."""
        pairs = list(zip(self.axes, coordinates, strict=True))
        bins = [axis.find_bin(x) for axis, x in pairs]
        estimates = {i: y for i, (axis, x) in enumerate(pairs) if (y := axis.estimate_bin(x))}
        if estimates:
            usual_bins, conditions = zip(*estimates.values(), strict=True)
            is_near_edge = functools.reduce(operator.or_, conditions)
            selected = select_rarely(is_near_edge, [bins[i] for i in estimates], usual_bins)
            for index, value in zip(estimates, selected, strict=True):
                bins[index] = value
        return bins

    def locate_cell(self, coordinates: Sequence[Value]) -> Location:
        """Each coordinate is a float, or may be an integer on an index axis."""
        cell: Value = 0
        is_outside: Value = False
        is_invalid: Value = False
        for axis, x, index in zip(
            self.axes, coordinates, self._find_bins(coordinates), strict=True
        ):
            cell, is_outside = cell * axis.count + index, is_outside | (index >= axis.count)
            if x.dtype.kind == "f":
                is_invalid = is_invalid | (x != (np.floor(x) if axis.edges is None else x))
        if len(self.axes) == 1:
            cell = np.minimum(cell, self.cell_count - 1)
        elif self.axes:
            cell = np.where(is_outside, self.cell_count - 1, cell)
        return Location(cell, is_invalid)

    def __repr__(self) -> str:
        return f"<Tally of shape {self.shape}>"
