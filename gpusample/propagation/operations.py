"""Linear combinations, sums and cumulative sums of real arrays with errors."""

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpusample.diagnosis import Diagnosis
from gpusample.group_statistics import compute_group_stderr, summarize_groups
from gpusample.propagation import terms
from gpusample.propagation.dependence import Dependence
from gpusample.propagation.sources import Source, SourceKind, subtract_in_quadrature
from gpusample.propagation.terms import ElementTerm, GroupTerm, Matrix, Term
from gpusample.util.arrays import Floats

#: Reduces or accumulates an array in the operand's shape with a ufunc.
type Reducer = Callable[[np.ufunc, NDArray[Any]], NDArray[Any]]


class Operand(NamedTuple):
    """The fields of a real `Estimate`. Each array is in the shape of `value`, or has no axes."""

    value: Floats
    stderr: Floats
    n: NDArray[np.int64]
    converged: NDArray[np.bool_]
    dof: NDArray[np.int64]
    diagnosis: NDArray[np.int8]
    dependence: Dependence


def _build_result(value: Floats, result_terms: list[Term], inherited: Sequence[Any]) -> Operand:
    """`inherited` is n, converged, dof and diagnosis, as they follow from the operands'."""
    n, converged, dof, diagnosis = inherited
    stderr, inverse_dof = (
        x.reshape(value.shape) for x in terms.compute_uncertainty(result_terms, value.size)
    )
    stderr = np.where(np.isnan(value), np.nan, np.where(np.isnan(stderr), np.inf, stderr))
    dof = np.where(inverse_dof > 0, np.rint(np.fmin(1 / inverse_dof, 2.0**62)), dof)
    dof = dof.astype(np.int64)
    if dof.size and dof.min() == dof.max():
        dof = dof.min()
    diagnosis = np.where(stderr == 0, np.int8(0), diagnosis).astype(np.int8)
    return Operand(value, stderr, n, converged, dof, diagnosis, Dependence(result_terms))


#: How n, converged, dof and diagnosis combine.
_INHERITANCE = (np.minimum, np.logical_and, np.minimum, np.maximum)


@np.errstate(all="ignore")
def combine_linearly(value: Floats, operands: Sequence[tuple[Operand, ArrayLike]]) -> Operand:
    """Return `value` with the error of Σ coefficient · operand."""
    scaled: list[Term] = []
    for operand, coefficient in operands:
        operand_terms = operand.dependence.build_terms(operand.value.shape, value.shape)
        if not np.all(np.asarray(coefficient) == 1):
            coefficients = np.broadcast_to(coefficient, value.shape).ravel()
            operand_terms = [terms.scale_term(x, coefficients) for x in operand_terms]
        scaled += operand_terms
    inherited = []
    for index, operation in enumerate(_INHERITANCE, Operand._fields.index("n")):
        array = functools.reduce(operation, (np.asarray(x[index]) for x, _ in operands))
        inherited.append(np.broadcast_to(array, value.shape).copy() if array.ndim else array)
    return _build_result(value, terms.add_terms(scaled), inherited)


def _build_summation(shape: tuple[int, ...], axes: tuple[int, ...]) -> Matrix:
    size, summed_count = math.prod(shape), math.prod(shape[axis] for axis in axes)
    indices = np.moveaxis(np.arange(size).reshape(shape), axes, range(-len(axes), 0))
    return terms.build_selection(indices.ravel(), size, summed_count)


def _diagnose_sums(term: GroupTerm) -> tuple[Floats, NDArray[np.int8]]:
    """Return each element's excess error and diagnosis, from its own group sums."""
    sums, sizes, bounds = term.extract_sums()
    value, widened, codes = summarize_groups(sums, sizes)
    excess = subtract_in_quadrature(widened, compute_group_stderr(sums, sizes))
    excess = np.maximum(excess, term.epsilon * abs(value))
    return (
        terms.reduce_segments(np.hypot, excess, bounds),
        terms.reduce_segments(np.maximum, codes, bounds),
    )


def _is_bin_excess(term: Term) -> bool:
    return isinstance(term, ElementTerm) and term.source.kind is SourceKind.BIN_EXCESS


def _has_bins(term: Term) -> bool:
    return isinstance(term, ElementTerm) and term.source.kind is SourceKind.BINS


def _build_excess_term(stderr: Floats, value: Floats, parents: list[Term], has_bins: bool) -> Term:
    """Its key is a digest, so that the errors of two equal sums cancel."""
    digest = hashlib.sha256(repr([has_bins, *(x.key for x in parents)]).encode())
    digest.update(value.tobytes() + stderr.tobytes())
    source = Source.from_excess(stderr, digest.digest(), has_bins)
    return ElementTerm(terms.build_selection(np.arange(stderr.size), stderr.size), source)


def _finish_sum(
    operand: Operand,
    originals: list[Term],
    summed: list[Term],
    other_excess: Floats,
    reduce: Reducer,
) -> Operand:
    """Add one excess error for each sum, so that `x / x.sum()` does not take a dense matrix."""
    shape, value = operand.value.shape, np.asarray(reduce(np.add, operand.value))
    fields: tuple[NDArray[Any], ...] = operand[2:6]
    inherited = [
        reduce(operation, array) if array.ndim else array
        for operation, array in zip(_INHERITANCE, fields, strict=True)
    ]
    result_terms = [x for x in summed if not terms.is_excess(x)]
    if other_excess.any():
        result_terms.append(_build_excess_term(other_excess.ravel(), value, originals, False))
    if any(map(_is_bin_excess, summed)):
        excess, codes = np.zeros(value.size), np.zeros(value.size, np.int8)
        has_hits = np.zeros(value.size, np.bool_)
        for term in result_terms:
            if isinstance(term, GroupTerm):
                term_excess, term_codes = _diagnose_sums(term)
                excess, codes = np.hypot(excess, term_excess), np.maximum(codes, term_codes)
                has_hits |= np.diff(term.matrix.indptr) > 0
        is_replicated = any(x.draws and x.draws.replicated for x in result_terms)
        if is_replicated or not has_hits.all():
            bins = [x for x in originals if _is_bin_excess(x) or _has_bins(x)]
            errors = terms.compute_uncertainty(bins, operand.value.size).stderr.reshape(shape)
            # Replicates may agree by chance. Each bin's error allows for one misplaced point.
            floor = np.ravel(reduce(np.minimum, errors)) if is_replicated else 0
            # A missed score lands in one bin, so the largest bound holds for a sum of empty bins.
            bound = np.ravel(reduce(np.maximum, errors))
            excess = np.where(has_hits, np.maximum(excess, floor), bound)
        result_terms.append(_build_excess_term(excess, value, originals, True))
        # A missed tolerance still applies, and so does whatever made the error infinite.
        is_kept = (operand.diagnosis < Diagnosis.NO_HITS) | np.isinf(operand.stderr)
        kept = reduce(np.maximum, np.where(is_kept, operand.diagnosis, np.int8(0)))
        rediagnosed = np.maximum(codes.reshape(value.shape), kept)
        inherited[-1] = np.where(has_hits.reshape(value.shape), rediagnosed, inherited[-1])
    return _build_result(value, result_terms, inherited)


def _sum_terms(originals: list[Term], summation: Matrix) -> list[Term]:
    return [replace(term, matrix=summation @ term.matrix) for term in originals]


def _compute_other_excess(all_terms: list[Term], size: int) -> Floats:
    selected = [x for x in all_terms if terms.is_excess(x) and not _is_bin_excess(x)]
    return terms.compute_uncertainty(selected, size).stderr


@np.errstate(all="ignore")
def sum_axes(operand: Operand, axes: tuple[int, ...]) -> Operand:
    shape = operand.value.shape
    if not operand.value.size:
        value = np.asarray(operand.value.sum(axes))
        return _build_result(value, [], (np.int64(0), np.True_, 0, 0))
    originals = operand.dependence.build_terms(shape, shape)
    summation = _build_summation(shape, axes)
    summed = terms.add_terms(_sum_terms(originals, summation))
    excess = _compute_other_excess(summed, summation.shape[0])
    return _finish_sum(operand, originals, summed, excess, lambda op, x: op.reduce(x, axes))


def _accumulate_rows(matrix: Matrix, shape: tuple[int, ...], axis: int) -> Matrix:
    """A scan by doubling, since the triangular matrix of a cumulative sum would be too large."""
    indices, stride = np.arange(matrix.shape[0]), math.prod(shape[axis + 1 :])
    positions = indices // stride % shape[axis]
    for level in range((shape[axis] - 1).bit_length()):
        has_predecessor = positions >= 1 << level
        shift = terms.build_selection((indices - (stride << level)) * has_predecessor, len(indices))
        shift.data *= has_predecessor
        shift.eliminate_zeros()
        matrix = matrix + shift @ matrix
        terms.check_entry_count(matrix.nnz)
    return matrix


@np.errstate(all="ignore")
def accumulate_axis(operand: Operand, axis: int) -> Operand:
    shape = operand.value.shape
    if not operand.value.size:
        return operand
    summation, expanded = _build_summation(shape, (axis,)), list[Term]()
    originals = operand.dependence.build_terms(shape, shape)
    for term in originals:
        if (
            isinstance(term, ElementTerm)
            and replace(term, matrix=summation @ abs(term.matrix)).has_correlated_entries
        ):
            expanded += term.expand()
        else:
            expanded.append(term)
    summed = [
        x if terms.is_excess(x) else replace(x, matrix=_accumulate_rows(x.matrix, shape, axis))
        for x in expanded
    ]
    # An upper bound, whatever the correlation of the excess errors.
    excess = _compute_other_excess(expanded, operand.value.size).reshape(shape).cumsum(axis)
    return _finish_sum(operand, originals, summed, excess, lambda op, x: op.accumulate(x, axis))
