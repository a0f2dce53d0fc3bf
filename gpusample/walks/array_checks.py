"""Checks that a walk on arrays depends only on its own state and stream, as a traced one must."""

import itertools

import numpy as np
from numpy.typing import NDArray

from gpusample.estimation.randomness import GENERATOR_NAMES, MAX_REPEAT_COUNT, generate_repeats
from gpusample.kernel.operands import defer_validation
from gpusample.walks.array_loop import ArrayLoop, Population, StepRecord
from gpusample.walks.model import OWN_RANDOMNESS

_CHECKED_CALLS = 4  # start, and the first steps
_ISOLATED_WALKS = 6


def _collect_effects(record: StepRecord, count: int) -> NDArray[np.float64]:
    """What a call did to the first `count` walks: shape (values, count)."""
    frame = record.frame
    values = [
        frame.is_live,
        *(x for field in frame.frozen_fields.values() for x in field.components),
    ]
    # Python code may skip a call of `add` that no walk of the chunk enables, so sum by tally.
    for name in frame.tallies or ():
        scores = [x for x in frame.scores if x.tally_name == name]
        for index in range(1 + len(frame.tallies[name].axes)):  # type: ignore[index]
            terms = (np.where(x.enabled, (x.value, *x.coordinates)[index], 0) for x in scores)
            values.append(sum(terms, np.zeros(len(frame.is_live))))
    return np.array(values, np.float64)[:, :count]


def _check_call(loop: ArrayLoop, population: Population, step_index: int, repeats: int) -> None:
    def run_call(walks: Population) -> NDArray[np.float64]:
        return _collect_effects(loop.call_once(walks, step_index), len(walks.items))

    expected = run_call(population)
    finite = np.where(np.isfinite(expected), expected, 0)
    tolerance = 1e-3 * finite.std(axis=1, keepdims=True)

    def is_close(actual: NDArray[np.float64], reference: NDArray[np.float64]) -> bool:
        return bool(np.isclose(actual, reference, 1e-5, tolerance, equal_nan=True).all())

    if not all(is_close(run_call(population), expected) for _ in generate_repeats(repeats)):
        raise ValueError(OWN_RANDOMNESS)
    for index in np.unique(np.linspace(0, len(population.items) - 1, _ISOLATED_WALKS).astype(int)):
        if not is_close(run_call(population.select(np.array([index]))), expected[:, [index]]):
            raise ValueError(
                "start or step mixes different walks: its result for one changes with the others. "
                "Each field is an array of many walks, so give reductions an axis, as in "
                "np.linalg.norm([x, y, z], axis=0), or use np.maximum, & and |"
            )


def check_walks_are_independent(loop: ArrayLoop, population: Population) -> None:
    """Test the first calls on `population`, and choose the dtype of integer `args` by them."""
    try:
        records = list(itertools.islice(loop.iterate_steps(population), _CHECKED_CALLS))
    except Exception:
        if not loop.walk.arguments.has_other_dtypes:
            raise
        loop.keeps_arg_dtypes = True
        records = list(itertools.islice(loop.iterate_steps(population), _CHECKED_CALLS))
    is_suspect = not loop.walk.collect_code_names().isdisjoint(GENERATOR_NAMES)
    with defer_validation(), np.errstate(all="ignore"):
        for record in records:
            repeats = MAX_REPEAT_COUNT if is_suspect else 1
            _check_call(loop, record.population, record.frame.step_index, repeats)
