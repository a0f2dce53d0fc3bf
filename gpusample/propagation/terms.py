"""The first-order error of an array, as sparse matrices with a row for each of its elements.

An `ElementTerm` holds derivatives with respect to a result's elements, and uses their own standard
errors. That is valid while the elements in each matrix row are independent. Otherwise it is
expanded into a `GroupTerm`, which holds the same linear combinations of the groups' means.
"""

import functools
import itertools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from gpusample.group_statistics import compute_group_stderr
from gpusample.propagation.sources import Draws, Source, SourceKind, UnknownCorrelationError
from gpusample.util.arrays import Floats, Indices

type Matrix = sparse.csr_array
type Bounds = NDArray[np.integer]
type Term = ElementTerm | GroupTerm

_MAX_MATRIX_ENTRIES = 2**27
_SHARED_DRAWS = (
    "they come from calls that share draws, as two samplers with one seed do, or one whose "
    "position was rewound. Use different seeds or Sampler.spawn for independent results, or one "
    "call with several outputs or shared=True for correlated ones"
)
_UNEQUAL_COUNTS = (
    "rows with shared=True stopped at different n. Pass n without rtol and atol, or a min_n at "
    "which every row meets the tolerance"
)


class Uncertainty(NamedTuple):
    """For each element: the standard error, and 1 / its degrees of freedom."""

    stderr: Floats
    inverse_dof: Floats


def reduce_segments[T: np.generic](
    operation: np.ufunc, values: NDArray[T], bounds: Bounds
) -> NDArray[T]:
    """Reduce each `values[bounds[i] : bounds[i + 1]]`. An empty segment gives 0."""
    result, is_filled = np.zeros(len(bounds) - 1, values.dtype), np.diff(bounds) > 0
    result[is_filled] = operation.reduceat(values, bounds[:-1][is_filled])
    return result


def _combine_independent(errors: Floats, dof: Floats, bounds: Bounds) -> Uncertainty:
    """Add each segment's errors in quadrature, with the Welch-Satterthwaite degrees of freedom."""
    stderr = reduce_segments(np.hypot, errors, bounds)
    weights = (errors / stderr.repeat(np.diff(bounds))) ** 4 / np.maximum(dof, 1)
    return Uncertainty(stderr, reduce_segments(np.add, np.nan_to_num(weights), bounds))


def check_entry_count(count: int) -> None:
    if count > _MAX_MATRIX_ENTRIES:
        raise MemoryError(
            f"this result's error depends on {count:,} terms, and the limit is 2**27: index fewer "
            "rows or bins first, or use .value for an operand whose error is negligible"
        )


def select_rows(matrix: Matrix, indices: Indices) -> Matrix:
    check_entry_count(int(np.diff(matrix.indptr)[indices].sum()))
    return matrix[indices]


def build_selection(indices: Indices, column_count: int, entries_per_row: int = 1) -> Matrix:
    """Return the matrix whose row i has ones in the next `entries_per_row` of `indices`."""
    bounds = np.arange(0, len(indices) + 1, entries_per_row)
    shape = (len(bounds) - 1, column_count)
    return sparse.csr_array((np.ones(len(indices)), indices, bounds), shape=shape)


@dataclass(frozen=True, eq=False)
class GroupTerm:
    """The columns are the groups of each set of samples: a row, or the shared rows of one n.

    Attributes:
        key: The `sampling_key` of its sources.
        sizes: The samples in each group: (sets, groups).
    """

    matrix: Matrix
    key: Hashable
    draws: Draws
    sizes: Floats
    epsilon: float

    def extract_sums(self) -> tuple[Floats, Floats, Bounds]:
        """Return the group sums and sizes of each element's sets, and each element's bounds."""
        blocks = self.matrix.tobsr((1, self.sizes.shape[1]))
        if self.draws.shared and (np.diff(blocks.indptr) > 1).any():
            raise UnknownCorrelationError(_UNEQUAL_COUNTS)
        sizes = self.sizes[blocks.indices]
        return blocks.data[:, 0] * sizes, sizes, blocks.indptr

    @functools.cached_property
    def uncertainty(self) -> Uncertainty:
        sums, sizes, bounds = self.extract_sums()
        dof = np.count_nonzero(sizes, axis=1) - 1.0
        return _combine_independent(compute_group_stderr(sums, sizes), dof, bounds)


@dataclass(frozen=True, eq=False)
class ElementTerm:
    matrix: Matrix
    source: Source

    @property
    def key(self) -> Hashable:
        return self.source.key

    @property
    def draws(self) -> Draws | None:
        return self.source.draws

    @functools.cached_property
    def uncertainty(self) -> Uncertainty:
        matrix, source = self.matrix, self.source
        dof = np.broadcast_to(source.dof, source.n.shape)[matrix.indices // source.row_length]
        errors = abs(matrix.data) * source.stderr[matrix.indices]
        return _combine_independent(errors, dof, matrix.indptr)

    def _find_run_starts(self) -> NDArray[np.bool_]:
        """Flag each entry that is the first of its matrix row to use a row of the source."""
        self.matrix.sort_indices()
        rows, bounds = self.matrix.indices // self.source.row_length, self.matrix.indptr
        is_start = np.append(np.diff(rows, prepend=-1) != 0, True)
        is_start[bounds] = True
        return is_start

    @functools.cached_property
    def has_correlated_entries(self) -> bool:
        if is_excess(self):
            return False
        if self.draws is None or self.draws.shared:
            return bool((np.diff(self.matrix.indptr) > 1).any())
        return not self._find_run_starts().all()

    def _convert_to_total(self, total: Source) -> "ElementTerm | None":
        """Return this term on the rows' totals, if it is a combination of them."""
        matrix, length = self.matrix, self.source.row_length
        bounds, coefficients = np.flatnonzero(self._find_run_starts()), matrix.data
        if (weights := self.source.total_weights) is not None:
            coefficients = coefficients / weights[matrix.indices % length]
        low, high = (reduce_segments(x, coefficients, bounds) for x in (np.minimum, np.maximum))
        if (np.diff(bounds) != length).any() or not np.allclose(low, high, 1e-8, 0):
            return None
        arrays = (low, matrix.indices[bounds[:-1]] // length, matrix.indptr // length)
        return ElementTerm(sparse.csr_array(arrays, shape=(matrix.shape[0], len(total.n))), total)

    def expand(self) -> list[Term]:
        """Return the same error as a `GroupTerm`, and a term for what the groups do not show."""
        source, matrix = self.source, self.matrix
        if source.total and (total_term := self._convert_to_total(source.total)):
            return total_term.expand()
        (means, sizes), draws = source.require_groups(), source.draws
        assert draws is not None
        row_sets = np.arange(len(source.n))
        if draws.shared:
            _, first_rows, row_sets = np.unique(source.n, return_index=True, return_inverse=True)
            sizes = sizes[first_rows]
        # One block of group means for each pair of a matrix row and a set of samples.
        row_count, set_count = matrix.shape[0], len(sizes)
        entry_rows = np.arange(row_count).repeat(np.diff(matrix.indptr))
        entry_pairs = entry_rows * set_count + row_sets[matrix.indices // source.row_length]
        pairs, entry_blocks = np.unique(entry_pairs, return_inverse=True)
        weights = sparse.csr_array(
            (matrix.data, (entry_blocks, matrix.indices)), shape=(len(pairs), len(means))
        )
        bounds = np.searchsorted(pairs, np.arange(row_count + 1) * set_count)
        blocks = ((weights @ means)[:, None], pairs % set_count, bounds)
        group_means = sparse.bsr_array(blocks, shape=(row_count, sizes.size)).tocsr()
        group_means.eliminate_zeros()
        return [
            GroupTerm(group_means, source.sampling_key, draws, sizes, source.epsilon),
            ElementTerm(matrix, source.excess),
        ]


def is_excess(term: Term) -> bool:
    return isinstance(term, ElementTerm) and term.source.kind >= SourceKind.EXCESS


def _merge_terms(terms: Iterable[Term]) -> list[Term]:
    merged: dict[Hashable, Term] = {}
    for term in terms:
        other = merged.get(term.key)
        merged[term.key] = replace(term, matrix=other.matrix + term.matrix) if other else term
    return [term for term in merged.values() if term.matrix.nnz]


def _get_sampling_key(term: Term) -> Hashable:
    return term.source.sampling_key if isinstance(term, ElementTerm) else term.key


def _find_overlapping(terms: Iterable[Term]) -> set[Term]:
    """Return the terms that share draws with another. Raise unless their groups match."""
    ordered = sorted(((x.draws, x) for x in terms if x.draws), key=lambda pair: pair[0][:2])
    overlapping = set()
    for (draws, term), (next_draws, next_term) in itertools.pairwise(ordered):
        if draws.stream == next_draws.stream and next_draws.start < draws.stop:
            if _get_sampling_key(term) != _get_sampling_key(next_term):
                raise UnknownCorrelationError(_SHARED_DRAWS)
            overlapping |= {term, next_term}
    return overlapping


def add_terms(terms: Iterable[Term]) -> list[Term]:
    """Return their sum as independent terms."""
    merged, expanded = _merge_terms(terms), list[Term]()
    overlapping = _find_overlapping(merged)
    for term in merged:
        if isinstance(term, ElementTerm) and (term in overlapping or term.has_correlated_entries):
            expanded += term.expand()
        else:
            expanded.append(term)
    return _merge_terms(expanded)


def scale_term(term: Term, coefficients: Floats) -> Term:
    matrix = term.matrix.copy()
    matrix.data *= coefficients.repeat(np.diff(matrix.indptr))
    matrix.eliminate_zeros()  # 0 times an infinite error is 0.
    return replace(term, matrix=matrix)


def compute_uncertainty(terms: list[Term], size: int) -> Uncertainty:
    """Excess errors have no degrees of freedom of their own, so they do not change the others'."""

    def add_errors(selected: list[Term]) -> Floats:
        return functools.reduce(np.hypot, (x.uncertainty.stderr for x in selected), np.zeros(size))

    sampled = [term for term in terms if not is_excess(term)]
    uncertainties = np.reshape([x.uncertainty for x in sampled], (len(sampled), 2, size))
    stderr, inverse_dof = uncertainties.swapaxes(0, 1)
    weights = (stderr / add_errors(sampled)) ** 4
    return Uncertainty(add_errors(terms), (weights * inverse_dof).sum(axis=0))
