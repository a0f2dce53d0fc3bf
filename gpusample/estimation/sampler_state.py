"""What a job reads from a sampler, and changes in it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpusample.backends.base import Backend
from gpusample.compiler.dtypes import DType
from gpusample.sequences import Sequence


@dataclass(slots=True)
class SamplerState:
    """A copy for one call. If the call succeeds, the sampler adopts the first three fields.

    Attributes:
        is_unseeded: Whether the user provided no seed, so that a checkpoint's seed applies.
        get_backend: Opens the local device. It is not called if a Dask cluster runs the job.
    """

    sequence: Sequence
    position: int
    seed: int | np.random.SeedSequence | None
    is_unseeded: bool
    float_dtype: DType
    device: str
    get_backend: Callable[[], Backend]
