"""Densities ∝ exp(a quadratic form): of directions, and of quaternions as `MatrixFisher`."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.numerics import sincos_quarter_turn
from gpusample.compiler.ops import Value
from gpusample.distributions import von_mises
from gpusample.distributions.directions import BuiltInDirectionLaw, clamp_direction
from gpusample.distributions.fitting import Array
from gpusample.distributions.quantiles import NumericalCdf, QuantileTable, tabulate_quantiles
from gpusample.distributions.rotation import RotationLaw
from gpusample.distributions.table_options import MatrixRows, declare_matrix
from gpusample.geometry.matrices import Matrix
from gpusample.geometry.quaternions import build_trace_form
from gpusample.geometry.vectors import Point, Quat

#: Relative to the largest entry. It accepts the rounding errors of R Λ Rᵀ in float32.
_SYMMETRY_TOLERANCE = 1e-5
_JACOBI_SWEEPS = 10


class _QuadraticForm(NamedTuple):
    """The log density is log_peak - Σ kᵢ xᵢ², where x = `basis` @ sample, and k₀ = 0 is omitted."""

    log_peak: Value
    concentrations: list[Value]  # k₁, k₂, ..., ascending
    basis: Matrix

    def evaluate(self, local: Point) -> Value:
        pairs = zip(self.concentrations, local.components[1:], strict=True)
        return self.log_peak - sum(k * (x * x) for k, x in pairs)


class _Tables:
    """The quantiles of the marginal angle in turns, and the entries of a `_QuadraticForm`."""

    def __init__(
        self, turns: QuantileTable, mass: float, concentrations: Array, basis: Array
    ) -> None:
        self.turns, self._width = turns, len(basis)
        self._entries = LookupTable(np.concatenate([[-math.log(mass)], concentrations, *basis]))

    def read_form(self, like: Value) -> _QuadraticForm:
        entries, width = self._entries.read_entries(like), self._width
        rows = (entries[width * (row + 1) : width * (row + 2)] for row in range(width))
        return _QuadraticForm(entries[0], entries[1:width], Matrix.of(*rows))

    def compute_log_density(self, x: Point) -> Value:
        form, unit = self.read_form(x.dot(x)), Point.of(*x.normalized())
        return form.evaluate(form.basis @ unit)


def _diagonalize(matrix: Array) -> tuple[Array, Array]:
    """Return the concentrations and the basis of the quadratic form xᵀ `matrix` x.

    Jacobi's method rounds alike on every machine. LAPACK's eigenvectors differ in sign, and
    wholly for a repeated eigenvalue, so a seed's samples would too.
    """
    matrix, basis = matrix.copy(), np.eye(len(matrix))
    pairs = list(itertools.combinations(range(len(matrix)), 2))
    for i, j in pairs * _JACOBI_SWEEPS:
        difference, coupling = float(matrix[i, i] - matrix[j, j]), 2 * float(matrix[i, j])
        if abs(coupling) < 1e-30:  # It cannot change a density.
            continue
        root = math.sqrt(difference * difference + coupling * coupling)
        tan = coupling / (difference + math.copysign(root, difference))
        cos = 1 / math.sqrt(1 + tan * tan)
        for rows in (matrix, matrix.T, basis):
            rows[i], rows[j] = cos * (rows[i] + tan * rows[j]), cos * (rows[j] - tan * rows[i])
        matrix[i, j] = matrix[j, i] = 0
    order = np.argsort(-matrix.diagonal(), kind="stable")
    eigenvalues = matrix.diagonal()[order]
    return eigenvalues[0] - eigenvalues[1:], basis[order]


@functools.lru_cache(64)
def _build_bingham_tables(rows: MatrixRows) -> _Tables:
    """Tabulate the latitude δ, for x = (cos δ cos φ, cos δ sin φ, sin δ) in the eigenbasis."""
    concentrations, basis = _diagonalize((np.array(rows) + np.array(rows).T) / 2)
    k1, k2 = concentrations

    def compute_marginal(latitude: Array) -> Array:
        sin, cos = np.sin(latitude), np.cos(latitude)
        azimuth_factor = von_mises.compute_mean_factor(k1 * cos * cos)
        return np.asarray(2 * np.pi * cos * np.exp(-k2 * sin * sin) * azimuth_factor)

    cdf = NumericalCdf(compute_marginal, -np.pi / 2, np.pi / 2)
    turns = tabulate_quantiles(cdf, 1 / (2 * np.pi), is_symmetric=True)
    return _Tables(turns, cdf.mass, concentrations, basis)


class Bingham(BuiltInDirectionLaw):
    """Axial data, for which d and -d are equivalent: density ∝ exp(dᵀ A d). Shape (3,).

    The modes are ± the eigenvector of the largest eigenvalue. Adding a multiple of the identity to
    A changes nothing. u2 is the CDF of the angle from the eigenvector of the smallest eigenvalue,
    and u1 that of the azimuth given that angle.

    Args:
        matrix: One symmetric 3 × 3 matrix A, with entries up to 1e12 in magnitude.
    """

    matrix: Array

    def __init__(self, matrix: object) -> None:
        self._rows = declare_matrix(self, matrix)
        asymmetry = abs(self.matrix - self.matrix.T)
        for i, j in np.argwhere(asymmetry > _SYMMETRY_TOLERANCE * abs(self.matrix).max())[:1]:
            raise ValueError(
                f"matrix must be symmetric, not {self._rows[i][j]!r} at index ({i}, {j}) and "
                f"{self._rows[j][i]!r} at ({j}, {i}): pass (A + A.T) / 2"
            )

    def _compute_sample(self, u: Point, with_density: bool) -> tuple[Point, Value]:
        tables = _build_bingham_tables(self._rows)
        form = tables.read_form(u[0])
        height, radius = sincos_quarter_turn(tables.turns.evaluate_symmetric(0.5 - u[1]))
        sin, cos = von_mises.invert_circle(u[0], form.concentrations[0] * (radius * radius))
        local = Point.of(radius * cos, radius * sin, height)
        sample = clamp_direction(form.basis.T @ local)
        return sample, np.exp(form.evaluate(local)) if with_density else None

    def _compute_density(self, x: Point, tolerance: float) -> Value:
        return np.exp(self._compute_log_density(x, tolerance))

    def _compute_log_density(self, x: Point, tolerance: float) -> Value:
        return _build_bingham_tables(self._rows).compute_log_density(x)


@functools.lru_cache(64)
def _build_fisher_tables(rows: MatrixRows) -> _Tables:
    """Tabulate h, for q = (cos h cos α, cos h sin α, sin h cos β, sin h sin β) in the eigenbasis.

    tr(Fᵀ R) is a quadratic form of the quaternion q. The Haar measure is uniform in sin² h, α and
    β, so α and β are independent von Mises angles given h.
    """
    concentrations, basis = _diagonalize(np.array(build_trace_form(sum(rows, ())), np.float64))
    k1, k2, k3 = concentrations

    def compute_marginal(angle: Array) -> Array:
        sin, cos = np.sin(angle), np.cos(angle)
        alpha_factor = von_mises.compute_mean_factor(k1 * cos * cos)
        beta_factor = von_mises.compute_mean_factor((k3 - k2) * sin * sin)
        return np.asarray(2 * sin * cos * np.exp(-k2 * sin * sin) * alpha_factor * beta_factor)

    cdf = NumericalCdf(compute_marginal, 0, np.pi / 2)
    turns = tabulate_quantiles(cdf, 1 / (2 * np.pi), is_symmetric=False)
    return _Tables(turns, cdf.mass, concentrations, basis)


class MatrixFisher(RotationLaw):
    """Rotations with density ∝ exp(tr(Fᵀ R)). Shape (4,), or (3, 3) as a matrix.

    The mode is the rotation nearest to F. For F = κ M with a rotation M and a large κ, the
    rotation vector of Mᵀ R is N(0, I / 2κ).

    Args:
        matrix: One 3 × 3 matrix F, with entries up to 1e12 in magnitude and any determinant.
        canonical: Negate quaternions whose w is negative.
        scalar_first: Arrays hold (w, x, y, z). If False, they hold (x, y, z, w).
        form: "quaternion", or "matrix" for the R that rotates v to R @ v.
    """

    matrix: Array

    def __init__(
        self,
        matrix: object,
        *,
        canonical: bool = False,
        scalar_first: bool = True,
        form: str = "quaternion",
    ) -> None:
        self._rows = declare_matrix(self, matrix)
        super().__init__(canonical=canonical, scalar_first=scalar_first, form=form)

    def transform(self, u: Point) -> Point:
        return self._compute_rotation(u, False)[0]

    def density(self, x: Point) -> Value:
        return np.exp(self._compute_log_density(x, 0.0))

    def _compute_rotation(self, u: Point, with_density: bool) -> tuple[Point, Value]:
        tables = _build_fisher_tables(self._rows)
        form = tables.read_form(u[0])
        k1, k2, k3 = form.concentrations
        sin, cos = sincos_quarter_turn(tables.turns.evaluate(u[0]))
        # q and -q are one rotation, so α needs only half of the circle.
        sin_alpha, cos_alpha = von_mises.invert_half_circle(u[1] - 0.5, k1 * (cos * cos))
        sin_beta, cos_beta = von_mises.invert_circle(u[2], (k3 - k2) * (sin * sin))
        local = Point.of(cos * cos_alpha, cos * sin_alpha, sin * cos_beta, sin * sin_beta)
        return Quat(*(form.basis.T @ local)), np.exp(form.evaluate(local)) if with_density else None

    def _compute_density(self, x: Point, tolerance: float) -> Value:
        return self.density(x)

    def _compute_log_density(self, x: Point, tolerance: float) -> Value:
        return _build_fisher_tables(self._rows).compute_log_density(x)
