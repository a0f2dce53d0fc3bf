"""A sign test of whether two arrays of independent values have the same distribution."""

import numpy as np
from numpy.typing import NDArray

#: In standard deviations. Chance exceeds it about once in 10^9 tests.
_THRESHOLD = 6.0
#: For one of up to 1000 trials, at about the same overall rate.
_TRIAL_THRESHOLD = 7.0


class SignTest:
    """Pools trials as a chi-square for each output, so that small shifts of either sign add up."""

    def __init__(self, output_count: int) -> None:
        self._chi_square = np.zeros(output_count)
        self._max_squared_score = 0.0
        self._trial_count = 0

    def add_trial(self, signs: NDArray[np.int64]) -> None:
        """`signs` is (outputs, pairs): the sign of each difference, or 0 for a tie."""
        squared_scores = signs.sum(axis=1) ** 2 / np.maximum(np.count_nonzero(signs, axis=1), 1)
        self._chi_square += squared_scores
        self._max_squared_score = max(self._max_squared_score, squared_scores.max())
        self._trial_count += 1

    @property
    def is_significant(self) -> bool:
        # The quantile of chi-square, by the Wilson-Hilferty approximation.
        variance = 2 / (9 * self._trial_count)
        quantile = self._trial_count * (1 - variance + _THRESHOLD * variance**0.5) ** 3
        has_outlier = self._max_squared_score > _TRIAL_THRESHOLD**2
        return bool(has_outlier or self._chi_square.max() > quantile)
