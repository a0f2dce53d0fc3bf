"""Calling an integrand on arrays, and converting its result to one array for each output."""

import math
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from gpusample.estimation.integrand import Integrand, flatten_result
from gpusample.estimation.layout import OutputLayout
from gpusample.kernel.failures import FailureCollector
from gpusample.kernel.operands import defer_validation
from gpusample.util import arrays
from gpusample.util.arrays import Indices
from gpusample.util.quantities import reject_mask_or_units


class Chunk(NamedTuple):
    """Stored samples (m, components) on any device: `samples_per_row` for each of `rows`."""

    samples: NDArray[Any]
    rows: Indices
    samples_per_row: int

    def __len__(self) -> int:
        return len(self.samples)

    def select(self, indices: Indices) -> "Chunk":
        samples = self.samples[arrays.move_to_device_of(indices, self.samples)]
        return Chunk(samples, self.rows[indices // self.samples_per_row], 1)


class CallMode(NamedTuple):
    """The device of the arrays that f receives, and whether `args` keep their dtypes."""

    on_host: bool
    keeps_arg_dtypes: bool


def _explain_scalar_conversion(error: TypeError) -> None:
    """Raise a clearer error if f passed an array to a function of one number."""
    if "Python scalar" not in str(error):
        return
    names = [*traceback.walk_tb(error.__traceback__)][-1][0].f_code.co_names
    math_names = [name for name in names if "math" in names and callable(getattr(math, name, None))]
    replacements = [f"np.{name} for math.{name}" for name in math_names if hasattr(np, name)]
    advice = ", ".join(replacements) or "np.exp for math.exp"
    raise TypeError(
        "f passed a sample to a function of one number, such as float or one from math, but a "
        f"sample stands for many values at once. Write {advice}, or wrap the function in "
        "np.vectorize(function, otypes=[float])"
    ) from error


def _explain_ragged_array(error: ValueError) -> None:
    """Add a note if f built one array from both scalars and arrays of samples."""
    if "inhomogeneous shape" in str(error) or "must have the same shape" in str(error):
        error.add_note(
            "Each component of a sample is an array of many samples, which NumPy cannot stack "
            "with a scalar. Use nested lists, as in [[d.x, 0], [0, d.z]] without np.array, or "
            "write the scalar as an array: 0 * d.x"
        )


class ArrayFunction:
    """Calls f on chunks, in the first `CallMode` under which f does not raise.

    Numeric `args` are passed as float64 first, as in a kernel, so that no integer overflows.

    Attributes:
        layout: The layout of f's result, once it has been called.
        sample_dtype: The dtype that f receives the samples in, and of a constant result.
    """

    def __init__(self, integrand: Integrand, on_gpu: bool, sample_dtype: np.dtype[Any]) -> None:
        self._integrand, self.sample_dtype = integrand, sample_dtype
        self.layout: OutputLayout | None = None
        devices = (False, True) if on_gpu and not integrand.host else (True,)
        dtypes = (False, True) if integrand.has_other_dtypes else (False,)
        self._modes = [
            CallMode(on_host, keeps_dtypes) for on_host in devices for keeps_dtypes in dtypes
        ]

    @property
    def on_host(self) -> bool:
        return self._modes[0].on_host

    def evaluate(self, chunk: Chunk) -> list[NDArray[Any]]:
        """Return one real array (m,) for each output, on the host or the device."""
        count = len(chunk)
        length = first_length = self.choose_length(count)
        with FailureCollector() as failures:
            leaves, shape = self._call(chunk, length)
        if self.layout is None and any(leaf.shape.count(length) > 1 for leaf in leaves):
            length = self.choose_length(length + 1)  # Tell the samples' axis from an output's.
            leaves, shape = self._call(chunk, length)
        leaves = [self._move_samples_last(leaf, length) for leaf in leaves]
        if len(leaf_shapes := {leaf.shape[:-1] for leaf in leaves}) > 1:
            raise ValueError(f"f returned arrays of different shapes for a sample: {leaf_shapes}")
        layout = OutputLayout(shape + leaf_shapes.pop(), any(x.dtype.kind == "c" for x in leaves))
        self.layout = self.layout or layout
        if layout.shape != self.layout.shape:
            raise ValueError(
                "f must return one shape for a sample, whatever the number of samples, not "
                f"{self.layout.shape} and then {layout.shape}. Reduce over components with axis=-1"
            )
        if layout.is_complex and not self.layout.is_complex:
            raise ValueError(
                "f returned real values for some samples and complex values for others, as "
                "np.emath functions do. Make the result always complex by adding 0j: write "
                "np.sqrt(x + 0j) for np.emath.sqrt(x)"
            )
        outputs = [row[:count] for leaf in leaves for row in leaf.reshape(-1, length)]
        if self.layout.is_complex:
            outputs = [part for x in outputs for part in (x.real, x.imag)]
        for mask, raise_error in failures:
            if raise_error is None:  # It is from the trace of a kernel that f launched.
                continue
            if mask.shape != (first_length,):
                raise_error()  # The elements are not the samples, so no sample can be named.
            outputs = [
                np.where(arrays.move_to_device_of(mask[:count], x), np.nan, x) for x in outputs
            ]
        return outputs

    def choose_length(self, count: int) -> int:
        integrand, output_shape = self._integrand, self.layout.shape if self.layout else ()
        return integrand.choose_chunk_length(count, integrand.sample_widths, output_shape)

    def _call(self, chunk: Chunk, length: int) -> tuple[list[NDArray[Any]], tuple[int, ...]]:
        if length > len(chunk):
            chunk = chunk.select(np.resize(np.arange(len(chunk)), length))
        # As in a kernel, np.where may discard a NaN or an invalid parameter.
        with np.errstate(all="ignore"), defer_validation():
            result = self._call_in_any_mode(chunk)
        leaves, shape = flatten_result(result)
        return [self._convert_leaf(leaf) for leaf in leaves], shape

    def _call_in_any_mode(self, chunk: Chunk) -> object:
        errors: list[Exception] = []
        for index, mode in enumerate(self._modes):
            try:
                result = self.call_in_mode(chunk, mode)
            except Exception as error:
                errors.append(error)
            else:
                del self._modes[:index]
                return result
        if repr(errors[0]) != repr(errors[-1]) and not self.on_host:
            errors[-1].add_note(f"This is from NumPy arrays. On CuPy arrays: {errors[0]!r}")
        if isinstance(errors[-1], TypeError):
            _explain_scalar_conversion(errors[-1])
        if isinstance(errors[-1], ValueError):
            _explain_ragged_array(errors[-1])
        raise errors[-1]

    def call_in_mode(self, chunk: Chunk, mode: CallMode | None = None) -> object:
        """Return f's unconverted result. It receives copies, so it may overwrite them."""
        integrand, mode = self._integrand, mode or self._modes[0]
        components = chunk.samples.T[: integrand.component_count].astype(
            self.sample_dtype, order="C"
        )
        components = arrays.asnumpy(components) if mode.on_host else components
        tables = [
            table[chunk.rows].T for table in integrand.operand_values[integrand.parameter_count :]
        ]
        xp = arrays.get_array_module(components)
        repeated = [xp.repeat(xp.asarray(table), chunk.samples_per_row, axis=1) for table in tables]
        args = integrand.rebuild_args(repeated, mode.keeps_arg_dtypes)
        return integrand.call(integrand.build_points(components), args)

    def _convert_leaf(self, leaf: object) -> NDArray[Any]:
        reject_mask_or_units("the result of f", leaf)
        if isinstance(leaf, int | float | complex):
            dtype = np.result_type(self.sample_dtype, 1j if isinstance(leaf, complex) else 1.0)
            with np.errstate(all="ignore"):
                return np.array(leaf, dtype)
        array: NDArray[Any] = arrays.view_array(arrays.detach_tensor(leaf))
        if array.dtype.kind not in "biufc":
            raise TypeError(
                f"f must return real or complex numbers, not an array of {array.dtype}: convert "
                "it with .astype(float)"
            )
        return array

    def _move_samples_last(self, array: NDArray[Any], length: int) -> NDArray[Any]:
        if array.ndim == 0:
            return cast(NDArray[Any], arrays.get_array_module(array).broadcast_to(array, (length,)))
        has_sample_axis = length in (array.shape[0], array.shape[-1]) and array.size
        if not has_sample_axis or array.shape.count(length) > 1:
            raise ValueError(
                f"f was given m = {length} samples, and must return shape (m,), (m, ...) or "
                f"(..., m), not {array.shape}. Reduce over components with axis=-1"
            )
        return np.moveaxis(array, 0, -1) if array.ndim > 1 and array.shape[0] == length else array


def download_outputs(
    outputs: Sequence[NDArray[Any]], window: slice = slice(None)
) -> NDArray[np.float64]:
    """Return `window` of each output, as a host array (outputs, samples)."""
    return np.array([arrays.asnumpy(output[window]) for output in outputs], np.float64)
