"""The XorShift64 step, and jumps of any length.

The step is linear over GF(2), so n steps are a 64 × 64 bit matrix. A matrix is stored as 16 × 16
words: entry [i][v] is the image of the nibble v at position i, and the image of a state is the
XOR of its nibbles' images.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.ops import Value

STAR_MULTIPLIER = 0x2545F4914F6CDD1D
SHIFTS = (13, 7, 17)  # left, right, left

_NIBBLES = np.arange(16, dtype=np.uint64)
_MAX_BROADCAST_SIZE = 256  # Up to this many states, the number of NumPy calls dominates.


def step_states(x: Value) -> Value:
    """Return each state advanced by one step."""
    x = x ^ (x << np.uint64(SHIFTS[0]))
    x ^= x >> SHIFTS[1]
    x ^= x << SHIFTS[2]
    return x


def _split_nibbles(states: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return states[..., None] >> 4 * _NIBBLES & 15


def apply_matrix(matrix: NDArray[np.uint64], states: NDArray[np.uint64]) -> NDArray[np.uint64]:
    if states.size <= _MAX_BROADCAST_SIZE:
        return np.bitwise_xor.reduce(matrix[_NIBBLES, _split_nibbles(states)], axis=-1)
    images = np.zeros_like(states)
    for position, row in enumerate(matrix):
        images ^= row.take((states >> 4 * position).view(np.int64) & 15)
    return images


@functools.cache
def get_jump_tables() -> NDArray[np.uint64]:
    """Return the matrices of v · 16^d steps, indexed [d][v]: shape (16, 16, 16, 16), 512 KiB."""
    identity = _NIBBLES << 4 * _NIBBLES[:, None]
    tables = np.empty((16, 16, 16, 16), np.uint64)
    matrix = step_states(identity)
    for digit in tables:
        digit[0] = identity
        for filled_count in (1, 2, 4, 8):
            products = apply_matrix(matrix, np.concatenate([digit[:filled_count], matrix[None]]))
            digit[filled_count : 2 * filled_count], matrix = products[:-1], products[-1]
    return tables


def jump_states(states: NDArray[np.uint64], distance: int) -> NDArray[np.uint64]:
    """Return each of `states` advanced by `distance` steps."""
    for digit, matrices in enumerate(get_jump_tables()):
        if value := distance >> 4 * digit & 15:
            states = apply_matrix(matrices[value], states)
    return states


def jump_by_each(state: int, distances: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return `state` advanced by each of `distances`."""
    states = np.full(distances.shape, state, np.uint64)
    for digit in range(-(-int(distances.max(initial=0)).bit_length() // 4)):
        values = (distances >> 4 * digit & 15)[:, None]
        nibbles = _split_nibbles(states)
        states = np.bitwise_xor.reduce(get_jump_tables()[digit][values, _NIBBLES, nibbles], axis=1)
    return states


def generate_spaced_states(
    states: NDArray[np.uint64], count: int, distance: int
) -> NDArray[np.uint64]:
    """Return `count` states `distance` steps apart from each state: shape (states, count)."""
    spaced_states = states[:, None]
    while (filled_count := spaced_states.shape[1]) < count:
        sources = spaced_states[:, : count - filled_count]
        jumped = jump_states(sources, filled_count * distance)
        spaced_states = np.concatenate([spaced_states, jumped], axis=1)
    return spaced_states[:, :count]
