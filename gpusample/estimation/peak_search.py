"""A search of the unit cube for an output's extreme value, to tell a bounded tail from others.

A few outliers of a bounded weight have the moments of a tail 1/u. So a random hill climb maximizes
the deviation, in the logits of the uniforms, since an inverse CDF puts its tails at 0 and 1. It
finds a bound if it stops rising on a plateau, and at a singularity it does not. A bounded peak at
the boundary can hide a singularity in the interior, so a second climb stays there.
"""

import numpy as np
from numpy.typing import NDArray

from gpusample.estimation.array_function import ArrayFunction, Chunk, download_outputs
from gpusample.estimation.integrand import Integrand, divide_by_density
from gpusample.util.arrays import Floats, Indices

#: About how often one climb evaluates f. A row searches only if it has this many for each output.
SAMPLES_PER_SEARCH = 512
_UNIFORM_START_COUNT, _START_COUNT, _PROPOSAL_COUNT = 32, 160, 32
_MAX_ROUND_COUNT = 24
#: A climb ends after this many consecutive rounds that each gain less than `_MIN_GAIN`.
_STALL_ROUND_COUNT, _MIN_GAIN = 5, 1.04
_MAX_LOGIT = 30.0  # 1e-13 from the boundary
_MAX_INTERIOR_LOGIT = 4.0  # 0.02 from the boundary
#: The interior climb counts from this fraction of the peak's deviation. Less may be rounding noise.
_MIN_INTERIOR_FRACTION = 1e-3
_STEP_EXPONENTS = (-13.0, 3.0)  # the range of log2 of a step in the logits
_LONG_STEPS = slice(-6, None)
#: A plateau has this half-width in the logits, and extends to this logit from the boundary.
_PLATEAU_STEP, _PLATEAU_LOGIT = 2.0**-8, 24.0
#: This fraction of a peak's neighbours is within these ratios of it. The rest may be past a step.
_MIN_PLATEAU_FRACTION, _PLATEAU_RATIOS = 0.25, (0.7, 1.5)
_MAX_OUTPUTS_PER_CALL = 1024  # of f, over all searches


class PeakSearch:
    """Searches each output of a row at most once, on the host and in float64.

    All searches use the same pseudorandom steps, so a result depends only on its row and output.
    """

    def __init__(self, integrand: Integrand, output_count: int) -> None:
        self._integrand = integrand
        self._function = ArrayFunction(integrand, False, np.dtype(np.float64))
        self._peaks = np.full((integrand.row_count, output_count), np.nan)
        rng, width = np.random.default_rng(0), integrand.draws_per_sample
        # A coordinate of a start is uniform, or near 0 or 1. The latter share one depth.
        depths = np.linspace(2, _MAX_LOGIT, _START_COUNT)[:, None]
        signs = rng.choice([-1, 0, 0, 1], (_START_COUNT, width))
        self._starts = np.vstack(
            [
                rng.logistic(size=(_UNIFORM_START_COUNT, width)),
                np.where(signs, signs * depths, rng.logistic(size=signs.shape)),
            ]
        )
        # A step has one scale. It moves about half of the coordinates, and at least one.
        shape = (_MAX_ROUND_COUNT, _PROPOSAL_COUNT, width)
        priorities = rng.random(shape)
        is_moved = priorities >= np.minimum(priorities.max(axis=-1, keepdims=True), 0.5)
        scales = np.exp2(np.linspace(*_STEP_EXPONENTS, _PROPOSAL_COUNT))[:, None]
        self._steps = rng.normal(size=shape) * scales * is_moved
        self._plateau_steps = rng.normal(size=shape[1:]) * _PLATEAU_STEP

    def find_peaks(self, rows: Indices, is_selected: NDArray[np.bool_]) -> Floats:
        """Return the extreme values (rows, outputs): inf if none is found or not `is_selected`."""
        row_indices, outputs = np.nonzero(is_selected & np.isnan(self._peaks[rows]))
        block_size = max(1, _MAX_OUTPUTS_PER_CALL // is_selected.shape[1])
        for start in range(0, len(outputs), block_size):
            block = slice(start, start + block_size)
            index = rows[row_indices[block]], outputs[block]
            try:
                self._peaks[index] = self._search(*index)
            except Exception:  # f needs a GPU, float32, or a Dask worker's environment.
                self._peaks[index] = np.inf
        return np.asarray(np.where(is_selected, self._peaks[rows], np.inf))

    def _evaluate(self, rows: Indices, outputs: Indices, logits: Floats) -> Floats:
        """Return the values (searches, points) at `logits` (searches, points, draws)."""
        integrand, shape = self._integrand, logits.shape[:2]
        components = integrand.draw_row_samples(rows, 1 / (1 + np.exp(-np.moveaxis(logits, -1, 0))))
        samples = components.reshape(len(components), -1).T
        values = download_outputs(self._function.evaluate(Chunk(samples, rows, shape[1])))
        selected = values.reshape(-1, *shape)[outputs, np.arange(len(rows))]
        if integrand.needs_pdf:
            (selected,) = divide_by_density([selected], components[-1])
        return np.asarray(selected)

    def _search(self, rows: Indices, outputs: Indices) -> Floats:
        peaks, deviations, is_bounded = self._climb(rows, outputs, self._starts, _MAX_LOGIT)
        if len(index := np.flatnonzero(is_bounded)):
            _, interior_deviations, is_interior_bounded = self._climb(
                rows[index],
                outputs[index],
                self._starts[:_UNIFORM_START_COUNT],
                _MAX_INTERIOR_LOGIT,
            )
            is_negligible = interior_deviations < _MIN_INTERIOR_FRACTION * deviations[index]
            is_bounded[index] = is_interior_bounded | is_negligible
        return np.where(is_bounded, peaks, np.inf)

    def _climb(
        self, rows: Indices, outputs: Indices, starts: Floats, max_logit: float
    ) -> tuple[Floats, Floats, NDArray[np.bool_]]:
        """Return the extreme values, their deviations, and whether each is on a plateau."""
        starts = np.clip(starts, -max_logit, max_logit)
        candidates = np.broadcast_to(starts, (len(rows), *starts.shape))
        values = self._evaluate(rows, outputs, candidates)
        centers = np.median(values[:, :_UNIFORM_START_COUNT], axis=1)
        peaks, logits = centers.copy(), candidates[:, 0].copy()
        active, stall_counts = np.arange(len(rows)), np.zeros(len(rows), int)
        for steps in self._steps:
            deviations = np.fmax(abs(values - centers[active, None]), 0)  # NaN counts as 0.
            best = np.arange(len(active)), deviations.argmax(axis=1)
            gains = deviations[best] / abs(peaks - centers)[active]
            peaks[active] = np.where(gains > 1, values[best], peaks[active])
            logits[active] = np.where(gains[:, None] > 1, candidates[best], logits[active])
            stall_counts[active] = np.where(gains > _MIN_GAIN, 0, stall_counts[active] + 1)
            if not len(active := np.flatnonzero(stall_counts < _STALL_ROUND_COUNT)):
                break
            candidates = logits[active, None] + steps
            # The longest steps start from 0, to free a coordinate that is deep in a flat tail.
            np.copyto(candidates[:, _LONG_STEPS], steps[_LONG_STEPS], where=steps[_LONG_STEPS] != 0)
            candidates = np.clip(candidates, -max_logit, max_logit)
            values = self._evaluate(rows[active], outputs[active], candidates)

        neighbours = np.clip(logits, -_PLATEAU_LOGIT, _PLATEAU_LOGIT)[:, None] + self._plateau_steps
        ratios = (self._evaluate(rows, outputs, neighbours).T - centers) / (peaks - centers)
        low, high = _PLATEAU_RATIOS
        is_plateau = ((ratios > low) & (ratios < high)).mean(axis=0) >= _MIN_PLATEAU_FRACTION
        return peaks, abs(peaks - centers), is_plateau & (stall_counts >= _STALL_ROUND_COUNT)
