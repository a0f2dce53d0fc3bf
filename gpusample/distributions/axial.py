"""The inverse transform for any density of θ."""

from typing import Any, NamedTuple

import numpy as np

from gpusample.array_ops.constraints import MAX_FLOAT32, Interval
from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.numerics import clamp_below_one
from gpusample.compiler.ops import Value
from gpusample.compiler.record_table import RecordTable
from gpusample.distributions.directions import AxialLaw
from gpusample.distributions.guide_table import GuideTable
from gpusample.distributions.parameters import declare_options
from gpusample.distributions.phase_table import parse_phase_table, tabulate_points
from gpusample.distributions.polar import Polar
from gpusample.distributions.table_options import parse_table_option
from gpusample.distributions.tabulation import Cells, DensityFunction, build_initial_edges, tabulate
from gpusample.kernel.operands import Operand
from gpusample.util.cache import evict_on_deletion
from gpusample.util.quantities import convert_to_radians

_MAX_ANGLES = Interval(0, float(np.float32(np.pi)), True, True)
_MIN_MAX_ANGLE = 1e-100
_SEARCH_DEPTH = 14  # Most tables are this small, and share one kernel.
# Tables hold 1 - cos θ times this scale, since below θ = 1e-19 it would underflow in float32.
_VERSINE_SCALE = 2.0**126


class _CellRecord(NamedTuple):
    start_cdf: Value
    stop_cdf: Value
    height: Value
    slope: Value
    scaled_width: Value
    scaled_versine: Value  # at the cell's start
    vercosine: Value  # at its stop

    def evaluate_density(self, x: Value) -> Value:
        return self.height * (1 + self.slope * (2 * x - 1))


class CellTables:
    """The lookup tables that kernels read. Each has one entry per cell."""

    def __init__(self, cells: Cells) -> None:
        cumulative = np.cumsum(cells.height * cells.width)
        cumulative /= cumulative[-1]
        self.cells = cells
        start_cdf = np.append(0, cumulative[:-1])
        self.guide = GuideTable(start_cdf)
        record = _CellRecord(
            start_cdf,
            cumulative,
            cells.height,
            cells.slope,
            _VERSINE_SCALE * cells.width,
            _VERSINE_SCALE * 2 * np.sin(cells.start / 2) ** 2,
            2 * np.cos(cells.stop / 2) ** 2,
        )
        self._records = RecordTable(np.column_stack(record))
        self.tangent = LookupTable(np.tan(cells.start / 2) ** 2)  # Precise at both poles.
        # An infinite density drops a sample from an integral, which is correct to float32's
        # precision if the solid angle of such samples is negligible, as at an integrable peak.
        overflowing = cells.width[cells.height > MAX_FLOAT32 / 2].sum()
        self.overflows_float32 = bool(overflowing > 2.0**-24 * cells.width[cells.height > 0].sum())

    def read_cell(self, index: Value, dtype: np.dtype[Any]) -> _CellRecord:
        return _CellRecord(*self._records.take(index, dtype))


class _PolarInCell(Polar):
    """An angle from `inverse`, with its cell and its offset x in that cell."""

    cell_and_offset: tuple[_CellRecord, Value]


class Axial(AxialLaw):
    """Any density of the angle θ from the axis, tabulated once. Shape (3,).

    The CDF is accurate to 1e-8 in float64, and `pdf` is the density of the actual samples. Peaks,
    steps and zero intervals are resolved if they are wider than 2e-4 rad, lie at θ = 0 or
    θ = max_angle, or are listed in `points`. f may grow like θ^-p at the axis, for p < 2.

    Args:
        f: The density per steradian (so without a factor sin θ), as a function of θ in radians.
            It must be at least 0, and need not be normalised.
        axis: Shape (3,), or (..., 3) for one per sample. The default is +z.
        max_angle: The upper bound of θ: a scalar, 0 ≤ max_angle ≤ π.
        points: Angles of narrow features.
    """

    max_angle: float
    _tables: CellTables
    _unbounded_forms = ("sin", "cos")

    def __init__(
        self,
        f: DensityFunction,
        *,
        axis: object = None,
        max_angle: float = np.pi,
        points: object = (),
    ) -> None:
        if not callable(f):
            raise TypeError(f"f must be a function of the angle θ, not {f!r}")
        max_angle = convert_to_radians("max_angle", max_angle)
        limit = parse_table_option(self, "max_angle", max_angle, (), _MAX_ANGLES).item()
        if 0 < limit < _MIN_MAX_ANGLE:
            raise ValueError(f"max_angle must be 0 or in [{_MIN_MAX_ANGLE}, π], not {limit!r}")
        max_angle = min(limit, np.pi)
        points_operand = Operand("points", convert_to_radians("points", points))
        angles = points_operand.copy_to_host(points_operand.shape).ravel()
        for angle in angles[~((angles >= 0) & (angles <= max_angle))][:1]:
            raise ValueError(f"points must be angles in [0, {max_angle:g}], not {angle.item()!r}")
        if max_angle == 0:  # The table is never read.
            cells = tabulate(np.ones_like, np.array([0, np.pi]))
        else:
            cells = tabulate(f, build_initial_edges(max_angle, angles))
        self._declare_cells(cells, max_angle, axis)

    @staticmethod
    def from_table(theta: object, values: object, *, axis: object = None) -> "Axial":
        """Return the density that is linear in θ between given points, and 0 outside them.

        Args:
            theta: Shape (k,), with k from 2 to 2^18: radians in [0, π], ascending or descending.
                A repeated angle gives a step.
            values: Shape (k,): the density per steradian at each angle, such as a measured phase
                function. At least 0. It need not be normalised.
            axis: Shape (3,), or (..., 3) for one per sample. The default is +z.
        """
        return AxialTable(theta, values, axis=axis)

    def _declare_cells(self, cells: Cells, max_angle: float, axis: object) -> None:
        super().__init__(axis=axis)
        declare_options(self, max_angle=max_angle, _tables=CellTables(cells))
        self._register_cache_eviction()

    def _register_cache_eviction(self) -> None:
        evict_on_deletion(self, self._tables)

    def _validate_float32_density(self) -> None:
        if self._tables.overflows_float32:
            raise ValueError(
                f"the density of Axial's f with max_angle={self.max_angle:g} reaches "
                f"{self._tables.cells.height.max():g}, which overflows float32: use dtype='float64'"
            )

    def _get_max_polar_angle(self) -> Value | None:
        return None if self.max_angle == np.pi else self.max_angle

    def inverse(self, u: Value) -> Polar:
        if self.max_angle == 0:
            return Polar(theta=0 * u)
        u = clamp_below_one(u)
        cell = self._tables.read_cell(self._tables.guide.search(u, _SEARCH_DEPTH), u.dtype)
        fraction = (u - cell.start_cdf) / (cell.stop_cdf - cell.start_cdf)
        # The root of slope x² + (1 - slope) x = fraction that does not cancel.
        slope = cell.slope
        root = (1 - slope) + np.sqrt(np.fmax((1 - slope) * (1 - slope) + 4 * slope * fraction, 0))
        x = np.fmin(2 * fraction / np.fmax(root, 1e-30), 1)
        scaled_versine = cell.scaled_versine + cell.scaled_width * x
        versine, width = (a * (1 / _VERSINE_SCALE) for a in (scaled_versine, cell.scaled_width))
        vercosine = cell.vercosine + width * (1 - x)
        sin = np.sqrt(scaled_versine * vercosine) * _VERSINE_SCALE**-0.5
        cos = 0.5 * (vercosine - versine)
        angle = _PolarInCell(cos=cos, sin=sin, versine=versine, vercosine=vercosine)
        angle.cell_and_offset = cell, x
        return angle

    def profile(self, angle: Polar) -> Value:
        tables = self._tables
        if self.max_angle == 0:
            return np.inf
        if isinstance(angle, _PolarInCell):
            return _CellRecord.evaluate_density(*angle.cell_and_offset)
        versine, vercosine, dtype = angle.versine, angle.vercosine, angle.versine.dtype
        cell = tables.read_cell(tables.tangent.search(versine / vercosine, _SEARCH_DEPTH), dtype)
        from_start = (versine * _VERSINE_SCALE - cell.scaled_versine) / cell.scaled_width
        from_stop = (vercosine - cell.vercosine) * _VERSINE_SCALE / cell.scaled_width
        x = np.where(versine < 1, from_start, 1 - from_stop)
        is_number = versine == versine
        density = cell.evaluate_density(np.fmin(np.fmax(x, 0), 1))
        return np.where(is_number, density, np.nan)


class AxialTable(Axial):
    """The result of `Axial.from_table`, whose arguments it takes."""

    def __init__(self, theta: object, values: object, *, axis: object = None) -> None:
        angles, heights = parse_phase_table(theta, values)
        self._declare_cells(tabulate_points(angles, heights), float(angles[-1]), axis)
