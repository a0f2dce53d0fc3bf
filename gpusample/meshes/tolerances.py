"""The lengths that make intersection robust, in a mesh's local coordinates of [-1, 1]."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

#: Every box grows by this. It exceeds the float32 errors of the box test and the triangle test.
BOX_PADDING = 2.0**-17


class Tolerances(NamedTuple):
    """The lengths for one precision.

    Attributes:
        lift: An origin moves this far off its face, which exceeds the triangle test's errors.
        margin: It also moves this far from the face's edges. So it stays inside a wedge whose
            angle is above about 2 · lift / margin: 2° in float32.
    """

    lift: float
    margin: float

    @property
    def tie_distance(self) -> float:
        """Rounding may reverse the order of two hits that are closer than this."""
        return 2 * self.lift

    @property
    def min_height(self) -> float:
        """A thinner face has no interior to which an origin could move."""
        return 2 * self.lift


def get_tolerances(dtype: DTypeLike) -> Tolerances:
    is_float32 = np.dtype(dtype) == np.float32
    return Tolerances(2.0**-20, 2.0**-14) if is_float32 else Tolerances(2.0**-49, 2.0**-36)
