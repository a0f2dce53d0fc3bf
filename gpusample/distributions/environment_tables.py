"""The pixels of a latitude-longitude image, and the CDFs that `EnvironmentMap` inverts."""

import functools
import hashlib
import math
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.dtypes import IR_DTYPES
from gpusample.compiler.lookup_table import LookupTable
from gpusample.kernel.operands import Operand
from gpusample.util.arrays import asnumpy

_REC_709_LUMINANCE = (0.2126, 0.7152, 0.0722)
_MAX_SIDE_LENGTH = 2**16  # Float32 directions must resolve a pixel.
_MAX_PIXEL_COUNT = 2**30  # The index of every channel must fit in a uint32.
_PIXELS_PER_BLOCK = 2**15  # A block's float64 temporaries stay in the cache.
#: Outside this range of the largest value, float32 pixels are stored as float64, so that neither
#: they nor the normalisation of the density are subnormal.
_FLOAT32_PEAK_RANGE = (2.0**-40, 2.0**100)


def copy_image(image: object) -> NDArray[np.floating]:
    """Return a C-contiguous float copy of `image` on the host, or raise if its shape is invalid."""
    operand = Operand("image", image)
    shape = operand.shape
    if len(shape) < 2 or shape[2:] not in ((), (3,)) or 0 in shape:
        hint = ": drop the alpha channel with image[..., :3]" if shape[2:] == (4,) else ""
        raise ValueError(f"image must have shape (h, w) or (h, w, 3), not {shape}{hint}")
    if max(shape) > _MAX_SIDE_LENGTH or shape[0] * shape[1] > _MAX_PIXEL_COUNT:
        raise ValueError(
            f"image must have sides of at most 2^16 pixels, and at most 2^30 in all, not {shape}"
        )
    array = asnumpy(operand.array)
    return array.astype(np.float32 if np.can_cast(array.dtype, np.float32) else np.float64, "C")


def _validate_pixels(image: NDArray[np.floating]) -> float:
    """Return the largest value, or raise ValueError."""
    peak = float(image.max())
    if not (image.min() >= 0 and peak < math.inf):
        is_valid = (image >= 0) & (image < np.inf)
        index = tuple(map(int, np.unravel_index(is_valid.argmin(), image.shape)))
        raise ValueError(
            f"image must be finite and at least 0, not {image[index].item()!r} at index {index}"
        )
    if peak == 0:
        raise ValueError("image must have a pixel above 0, not all 0")
    return peak


class EnvironmentTables:
    """An immutable image, which it takes ownership of, and its tables.

    Attributes:
        luminance_weights: One for each channel.
        row_versine, row_extent: 1 - cos θ at each row's start, and its increase over the row.
    """

    def __init__(self, image: NDArray[np.floating]) -> None:
        peak = _validate_pixels(image)
        if not _FLOAT32_PEAK_RANGE[0] < peak < _FLOAT32_PEAK_RANGE[1]:
            image = image.astype(np.float64, copy=False)
        image.setflags(write=False)
        self.image = image
        self.height, self.width = image.shape[:2]
        self.pixels = LookupTable(image.ravel(), IR_DTYPES[image.dtype])
        self._scale = 2.0 ** -min(max(math.frexp(peak)[1], -1000), 1000)
        self.luminance_weights = _REC_709_LUMINANCE if image.ndim == 3 else (1.0,)
        self._scaled_weights = self._scale * np.array(self.luminance_weights)

        half_angle, indices = np.pi / (2 * self.height), np.arange(self.height)
        # Rows are mirrored about the equator, since the sine of an angle near π is imprecise.
        centers = 2 * np.minimum(indices, indices[::-1]) + 1
        self.row_versine = LookupTable(2 * np.sin(half_angle * indices) ** 2)
        self.row_extent = LookupTable(2 * np.sin(half_angle) * np.sin(half_angle * centers))

        self._row_sums: NDArray[np.float64] | None = None
        self._column_cdfs: dict[np.dtype[Any], LookupTable] = {}
        self._lock = threading.Lock()

    def _compute_luminance(self, rows: slice) -> NDArray[np.float64]:
        # A matrix product would round differently on Dask workers with another BLAS.
        channels = np.moveaxis(np.atleast_3d(self.image[rows]), -1, 0)
        luminance: NDArray[np.float64] = channels[0] * self._scaled_weights[0]
        for channel, weight in zip(channels[1:], self._scaled_weights[1:], strict=True):
            luminance += channel * weight
        return luminance

    def get_column_cdf(self, dtype: np.dtype[Any]) -> LookupTable:
        """Return, for each row, the CDF at each pixel's start and then 1: (h, w + 1), flattened.

        It is as large as the image, so it is built on first use, and only in the `dtype` used.
        """
        with self._lock:
            if dtype not in self._column_cdfs:
                cdf = np.zeros((self.height, self.width + 1), dtype)
                self._row_sums = self._scan_rows(cdf[:, 1:])
                self._column_cdfs[dtype] = LookupTable(cdf.ravel())
            return self._column_cdfs[dtype]

    def _scan_rows(self, cdf: NDArray[np.floating] | None) -> NDArray[np.float64]:
        """Return the sum of each row's luminance, and write its CDF to `cdf` if that is given."""
        row_sums, step = np.empty(self.height), max(1, _PIXELS_PER_BLOCK // self.width)
        for start in range(0, self.height, step):
            rows = slice(start, start + step)
            cumulative = np.cumsum(self._compute_luminance(rows), axis=1)
            row_sums[rows] = cumulative[:, -1]
            if cdf is not None:  # A black row is never selected.
                divisors = np.where(row_sums[rows] > 0, row_sums[rows], 1)
                np.divide(cumulative, divisors[:, None], out=cdf[rows])
        return row_sums

    @functools.cached_property
    def _cumulative_masses(self) -> NDArray[np.float64]:
        row_sums = self._scan_rows(None) if self._row_sums is None else self._row_sums
        masses: NDArray[np.float64] = row_sums * self.row_extent.array * (2 * np.pi / self.width)
        return np.cumsum(masses)

    @functools.cached_property
    def row_cdf(self) -> LookupTable:
        """The CDF at each row's start, then 1."""
        return LookupTable(np.append(0, self._cumulative_masses / self._cumulative_masses[-1]))

    @functools.cached_property
    def constants(self) -> LookupTable:
        """1 / (scale · total), log(total), then scale · `luminance_weights`.

        `total` is the integral of the luminance, and `scale` prevents overflow. They are a table,
        and not literals, so that images of one shape share a kernel.
        """
        scaled_total = self._cumulative_masses[-1]
        log_total = math.log(scaled_total) - math.log(self._scale)
        return LookupTable(np.array([1 / scaled_total, log_total, *self._scaled_weights]))

    @functools.cached_property
    def _digest(self) -> str:
        little_endian = self.image.astype(self.image.dtype.newbyteorder("<"), copy=False)
        return hashlib.sha256(little_endian.data).hexdigest()[:16]

    def __repr__(self) -> str:
        """Return the text that identifies the image. Checkpoints store it, so it cannot change."""
        return f"<{self.image.dtype} {self.image.shape}, SHA-256 {self._digest}>"

    def __reduce__(self) -> tuple[object, ...]:
        return EnvironmentTables, (self.image,)
