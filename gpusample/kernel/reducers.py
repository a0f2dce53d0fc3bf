"""The moments that a reduction keeps, and how two records of them merge.

A record is five float64s: count, mean, standard deviation (without Bessel's correction), minimum
and maximum. These formulas run on the host and are traced into the kernels. Both give the same
bits, so the result is independent of which merges run on the device.
"""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ir import Program
from gpusample.compiler.numerics import compute_max_abs, compute_safe_scale
from gpusample.compiler.ops import Value
from gpusample.compiler.tracing import trace_function

#: The number of samples that are summed directly. Blocks merge in a binary tree on their index.
REDUCTION_BLOCK_SIZE = 2**14
FIELDS = COUNT, MEAN, STD, MIN, MAX = range(5)

#: Records along the last axis. A record may be followed by the means of its nodes of one length.
type Moments = NDArray[np.float64]


def compute_block_scale(minimum: Value, maximum: Value) -> tuple[Value]:
    """Return the scale of a block's deviations. If it is not 1, the block is summed again."""
    return (compute_safe_scale(maximum - minimum),)


def compute_mean_and_std(
    count: Value, shift: Value, scale: Value, deviation_sum: Value, square_sum: Value
) -> tuple[Value, Value]:
    """Return both from the sums of d and d², where d = scale · (value - shift).

    `shift` is the block's first value, so that a large offset costs no precision.
    """
    offset = deviation_sum / count
    mean = shift + offset / scale
    return mean, np.sqrt(np.fmax(square_sum / count - offset * offset, 0.0)) / scale


def merge_means(mean_a: Value, mean_b: Value, weight_b: Value) -> Value:
    return mean_a + (mean_b - mean_a) * weight_b


def merge_fields(*fields: Value) -> tuple[Value, ...]:
    """Merge the `fields` of two records by the pairwise update of Chan et al."""
    count_a, mean_a, std_a, min_a, max_a, count_b, mean_b, std_b, min_b, max_b = fields
    count = count_a + count_b
    weight_a, weight_b = count_a / count, count_b / count
    delta = mean_b - mean_a
    scale = compute_safe_scale(compute_max_abs(std_a, std_b, delta))
    a, b, scaled_delta = std_a * scale, std_b * scale, delta * scale
    within_variance = weight_a * (a * a) + weight_b * (b * b)
    variance = within_variance + (weight_a * weight_b) * (scaled_delta * scaled_delta)
    std = np.sqrt(variance) / scale
    mean = merge_means(mean_a, mean_b, weight_b)
    return count, mean, std, np.fmin(min_a, min_b), np.fmax(max_a, max_b)


def split_fields(records: Moments) -> Moments:
    """Return `records` with their last axis first. `np.moveaxis` takes ten times as long."""
    return records.transpose(-1, *range(records.ndim - 1))


def merge_moments(a: Moments, b: Moments) -> Moments:
    with np.errstate(all="ignore"):
        return np.stack(merge_fields(*split_fields(a), *split_fields(b)), axis=-1)


def merge_tree(records: Moments) -> Moments:
    """Merge adjacent records along the first axis until one record is left."""
    while len(records) > 1:
        paired_count = len(records) & ~1
        merged = merge_moments(records[:paired_count:2], records[1::2])
        records = np.concatenate([merged, records[paired_count:]])
    root: Moments = records[0]
    return root


def append_node_means(
    root: Moments, means: NDArray[np.float64], length: int, node_length: int
) -> Moments:
    """Append the means of `root`'s nodes of `node_length` samples, given those of `length`.

    Both lengths are powers of two, and the last node may be shorter.
    """
    count = int(root.flat[COUNT])
    with np.errstate(all="ignore"):
        while length < node_length:
            paired_count = means.shape[-1] & ~1
            left, right = means[..., :paired_count:2], means[..., 1::2]
            merged = merge_means(left, right, 0.5)
            if paired_count < means.shape[-1]:
                merged = np.concatenate([merged, means[..., -1:]], axis=-1)
            elif last_count := count % length:
                weight = last_count / (length + last_count)
                merged[..., -1] = merge_means(left[..., -1], right[..., -1], weight)
            means, length = merged, 2 * length
    return np.concatenate([root, means], axis=-1)


def get_node_means(records: Moments) -> NDArray[np.float64]:
    """A record that no means follow is a single node."""
    return (
        records[..., len(FIELDS) :] if records.shape[-1] > len(FIELDS) else records[..., MEAN, None]
    )


@functools.cache
def trace_reducers(float_dtype: DType) -> dict[str, Program]:
    """Trace the three formulas above for a kernel that works in `float_dtype`."""
    functions: dict[str, tuple[Callable[..., tuple[Value, ...]], list[DType]]] = {
        "rescale": (compute_block_scale, [float_dtype] * 2),
        "summarise": (compute_mean_and_std, [DType.FLOAT64] * 5),
        "merge": (merge_fields, [DType.FLOAT64] * 10),
    }
    return {name: trace_function(*entry) for name, entry in functions.items()}
