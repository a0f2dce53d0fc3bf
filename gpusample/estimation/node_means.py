"""The means of consecutive nodes of the reduction tree. An integral's groups are unions of them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.group_statistics import GROUP_COUNT
from gpusample.kernel.reducers import COUNT, Moments, get_node_means, merge_means
from gpusample.util.arrays import Floats, Indices
from gpusample.util.integers import floor_power_of_two

MIN_GROUPED_SAMPLE_COUNT = 1024


def compute_node_length(sample_count: int) -> int:
    """Return the power of two that fits in `sample_count` from 32 to 63 times."""
    return floor_power_of_two(max(1, sample_count // GROUP_COUNT))


def compute_group_bounds(sample_count: int) -> Indices:
    """Each group is one or two nodes, and the last also takes the remainder."""
    length = compute_node_length(sample_count)
    starts = np.arange(GROUP_COUNT) * (sample_count // length) // GROUP_COUNT * length
    return np.append(starts, sample_count)


class NodeMeans(NamedTuple):
    """`means` has shape (streams, nodes) for a real scalar, else (streams, outputs, nodes)."""

    lengths: Indices
    means: Floats

    @classmethod
    def from_moments(cls, moments: Moments) -> "NodeMeans":
        means, sample_count = get_node_means(moments), int(moments[..., COUNT].flat[0])
        node_count = means.shape[-1]
        length = 1 << (-(-sample_count // node_count) - 1).bit_length()
        lengths = [length] * (node_count - 1) + [sample_count - length * (node_count - 1)]
        return cls(np.array(lengths, np.int64), means)

    def select_streams(self, selection: NDArray[np.bool_]) -> "NodeMeans":
        return NodeMeans(self.lengths, self.means[selection])

    def extend(self, following: "NodeMeans", node_length: int) -> "NodeMeans":
        """Append `following`, and merge siblings until they are `node_length` long."""
        lengths = np.concatenate([self.lengths, following.lengths])
        means = np.concatenate([self.means, following.means], axis=-1)
        while True:
            is_left = (lengths < node_length) & (lengths.cumsum() // lengths % 2 == 1)
            (left,) = np.nonzero(is_left[:-1] & (lengths[:-1] == lengths[1:]))
            if not len(left):
                return NodeMeans(lengths, means)
            means[..., left] = merge_means(means[..., left], means[..., left + 1], 0.5)
            lengths[left] *= 2
            lengths, means = np.delete(lengths, left + 1), np.delete(means, left + 1, axis=-1)

    def compute_group_means(self) -> Floats | None:
        """Return None if a node is too long to lie within one group."""
        lengths, means = self.lengths.copy(), self.means.copy()
        node_length = compute_node_length(sample_count := int(lengths.sum()))
        if lengths.max() > node_length:
            return None
        # The remainder merges from the right, as in the tree, so the task size changes no bit.
        while lengths[-2] < node_length:
            lengths[-2] += lengths[-1]
            means[..., -2] = merge_means(means[..., -2], means[..., -1], lengths[-1] / lengths[-2])
            lengths, means = lengths[:-1], means[..., :-1]
        bounds = compute_group_bounds(sample_count)
        weights = lengths / node_length
        group_sums = np.add.reduceat(means * weights, bounds[:-1] // node_length, axis=-1)
        return group_sums / (np.diff(bounds) / node_length)
