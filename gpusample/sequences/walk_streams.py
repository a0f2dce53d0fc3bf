"""A private stream of draws for each walk, as formulas on its uint64 id."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ops import Value
from gpusample.sequences import xorshift_jumps
from gpusample.sequences.base import Sequence as DrawSequence
from gpusample.sequences.philox import Philox, compute_philox_block
from gpusample.sequences.sobol import mix64
from gpusample.sequences.xorshift64 import XorShift64

_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def multiply_state(state: Value, multiplier: int, dtype: DType) -> Value:
    """state · multiplier as UINT64, or its high half as UINT32."""
    product = state * np.uint64(multiplier)
    return product if dtype is DType.UINT64 else (product >> 32).astype(np.uint32)


class WalkStream(Protocol):
    """The draws of one call of `start` or `step`. `state` is what the next call continues from."""

    state: Sequence[Value]

    def __init__(
        self, key: Sequence[Value], walk_id: Value, call_index: Value, state: Sequence[Value]
    ) -> None:
        """`call_index` is 0 for `start`, whose `state` is empty, and i + 1 for step i."""

    def draw_bits(self, dtype: DType) -> Value:
        """The next draw: all of it as UINT64, or its high half as UINT32."""


class XorShiftWalkStream:
    """XorShift64* from the state mix64(key + (id + 1) · 0x9e3779b97f4a7c15)."""

    def __init__(
        self, key: Sequence[Value], walk_id: Value, call_index: Value, state: Sequence[Value]
    ) -> None:
        if not state:
            hashed = mix64(key[0] + (walk_id + 1) * np.uint64(_GOLDEN_RATIO))
            state = (np.where(hashed == 0, np.uint64(_GOLDEN_RATIO), hashed),)
        self.state = state

    def draw_bits(self, dtype: DType) -> Value:
        self.state = (xorshift_jumps.step_states(self.state[0]),)
        return multiply_state(self.state[0], xorshift_jumps.STAR_MULTIPLIER, dtype)


class PhiloxWalkStream:
    """Philox4x32-10 with the counter (block within the call, call index, id), low words first."""

    def __init__(
        self, key: Sequence[Value], walk_id: Value, call_index: Value, state: Sequence[Value]
    ) -> None:
        self.state: Sequence[Value] = ()
        self._halves = self._generate_halves(key[0], walk_id, call_index)

    @staticmethod
    def _generate_halves(key: Value, walk_id: Value, call_index: Value) -> Iterator[Value]:
        key_words, id_words = (
            (x.astype(np.uint32), (x >> 32).astype(np.uint32)) for x in (key, walk_id)
        )
        block = call_index & 0
        while True:
            yield from compute_philox_block((block, call_index, *id_words), key_words)
            block = block + 1

    def draw_bits(self, dtype: DType) -> Value:
        high, low = next(self._halves), next(self._halves)
        return high if dtype is DType.UINT32 else high.astype(np.uint64) << 32 | low


def select_walk_stream(sequence: DrawSequence) -> tuple[type[WalkStream], tuple[np.uint64]]:
    """The class of a sampler's walk streams, and their key."""
    if isinstance(sequence, XorShift64):
        return XorShiftWalkStream, (np.uint64(sequence.state),)
    if isinstance(sequence, Philox):
        first, second = np.array(sequence.key, np.uint64)[:, None]
        return PhiloxWalkStream, (mix64(mix64(first + np.uint64(_GOLDEN_RATIO)) ^ second)[0],)
    raise ValueError(
        f"walks cannot use sequence={sequence.name!r}, since their number of draws is unbounded: "
        "use 'xorshift64*' or 'philox'"
    )
