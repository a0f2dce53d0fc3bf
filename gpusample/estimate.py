"""The result of an integral."""

import functools
import html
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from numbers import Number
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import ArrayLike, NDArray

from gpusample.diagnosis import Diagnosis
from gpusample.propagation import bin_edges
from gpusample.propagation.dependence import Dependence
from gpusample.propagation.derivatives import DERIVATIVES
from gpusample.propagation.sources import Source
from gpusample.util.validation import validate_positive

if TYPE_CHECKING:  # `operations` loads scipy.sparse, which only arithmetic needs.
    from gpusample.propagation.operations import Operand

type Axes = int | tuple[int, ...] | None

_STATE_VERSION = 1
_STORED_FIELDS = (
    *("value", "stderr", "n", "converged", "fused", "dof"),
    *("fallback_reason", "diagnosis_code", "edges"),
)
_NO_GROUPS = (
    "they were built by hand, or pickled by a release that kept no groups of samples. Repeat the "
    "call, or combine .value and .stderr yourself"
)


def format_with_error(value: float, error: float) -> str:
    """Format `value ± error` to the error's first digit, or its second if the first is 1 or 2."""
    if error == math.inf:
        return f"{value:g} ± inf"
    if not (0 < error < math.inf and math.isfinite(value)):
        return f"{value:.15g} ± {error:g}"
    error_mantissa, _, error_exponent = f"{error:.1e}".partition("e")
    last_digit_exponent = int(error_exponent) - (float(error_mantissa) < 3)
    exponent = math.floor(math.log10(max(abs(value), error)))
    if -5 < exponent < 12 and last_digit_exponent <= 0:
        return f"{value:.{-last_digit_exponent}f} ± {error:.{-last_digit_exponent}f}"
    digit_count = exponent - last_digit_exponent
    scaled_value, scaled_error = (Decimal(x).scaleb(-exponent) for x in (value, error))
    return f"({scaled_value:.{digit_count}f} ± {scaled_error:.{digit_count}f})e{exponent:+03d}"


def _join_complex(real: ArrayLike, imag: ArrayLike) -> Any:
    """Return real + i · imag. Multiplying an infinite `imag` by 1j would give NaN."""
    joined = np.empty(np.shape(real), complex)
    joined.real, joined.imag = real, imag
    return _unwrap_scalar(joined)


def _unwrap_scalar(array: NDArray[Any] | np.generic) -> Any:
    return array if array.ndim else array.item()


def _define_operator(ufunc: np.ufunc, is_reflected: bool = False) -> "Callable[..., Estimate]":
    def apply_operator(*operands: object) -> "Estimate":
        return _apply_ufunc(ufunc, operands[::-1] if is_reflected else operands)

    return apply_operator


@dataclass(frozen=True, repr=False, eq=False)
class Estimate:
    """A Monte Carlo estimate and its standard error. It prints as `1.570796 ± 0.000009`.

    `estimate[i]` is the estimate of one row or output. `+ - * / **`, NumPy's smooth ufuncs, `sum`,
    `mean` and `cumsum` give an estimate whose error allows for correlation. Where the correlation
    is unknown, they raise a `ValueError`.

    Attributes:
        value: A float or a complex. For a batch or several outputs it is a NumPy array: the
            batch's axes, then those of the integrand's result.
        stderr: The standard error, real and in the shape of `value`. It is never less than
            rounding allows, and is infinite if the samples do not bound the error. For a complex
            value it is hypot(real.stderr, imag.stderr).
        n: The samples used. For a batch that ran to a tolerance, an array of the batch's shape.
        converged: Whether the tolerance was met, in the shape of `n`. True if there was none.
        fused: Whether the integrand was compiled into the kernel, and not run on chunks.
        dof: The degrees of freedom of `stderr`: samples minus one, or Sobol's replicates minus one.
        fallback_reason: Why the integrand was not fused, or None.
        diagnosis_code: A `Diagnosis` value for each element of `value`; 0 means no finding.
        edges: For bins, which are the last axes of `value`, their edges: an array, or a tuple with
            one for each axis. Otherwise None.
        outside: For bins, the estimate of the scores outside them, in the batch's shape; else None.
    """

    value: Any
    stderr: Any
    n: Any
    converged: Any
    fused: bool
    dof: Any
    fallback_reason: str | None = None
    diagnosis_code: Any = 0
    edges: bin_edges.Edges = field(default=None, kw_only=True)
    outside: "Estimate | None" = field(default=None, kw_only=True)
    _parts: "tuple[Estimate, Estimate] | None" = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        is_scalar = type(self.value) is float  # `np.ndim` is slow for it.
        if not is_scalar and isinstance(self.diagnosis_code, int) and np.ndim(self.value):
            codes = np.full(np.shape(self.value), self.diagnosis_code, np.int8)
            object.__setattr__(self, "diagnosis_code", codes)

    @classmethod
    def from_parts(cls, real: "Estimate", imag: "Estimate") -> "Estimate":
        """The complex estimate with these parts, which come from the same samples."""
        return replace(
            real,
            value=_join_complex(real.value, imag.value),
            stderr=_unwrap_scalar(np.hypot(real.stderr, imag.stderr)),
            diagnosis_code=_unwrap_scalar(np.maximum(real.diagnosis_code, imag.diagnosis_code)),
            _parts=(real, imag),
        )

    def attach_dependence(self, dependence: Dependence) -> "Estimate":
        """For internal use. It is not a field, so `dataclasses.replace` does not copy it."""
        vars(self)["_dependence"] = dependence
        return self

    @functools.cached_property
    def _dependence(self) -> Dependence:
        value, stderr, codes, n, dof = (
            self._broadcast_rows(x).ravel()
            for x in (self.value, self.stderr, self.diagnosis_code, self.n, self.dof)
        )
        return Dependence(Source(value, stderr, codes, n, dof, None, _NO_GROUPS))

    @property
    def real(self) -> "Estimate":
        """The estimate of the real part."""
        if self._parts:
            return self._parts[0]
        return replace(self, value=self.value.real) if np.iscomplexobj(self.value) else self

    @property
    def imag(self) -> "Estimate":
        """The estimate of the imaginary part: exactly 0 for a real estimate."""
        if self._parts:
            return self._parts[1]
        imag = replace(self, value=self.value.imag, diagnosis_code=0, outside=None)
        if np.iscomplexobj(self.value):
            return imag
        return replace(imag, stderr=self.stderr.imag).attach_dependence(Dependence([]))

    def _list_parts(self) -> "tuple[Estimate, ...]":
        return (self.real, self.imag) if np.iscomplexobj(self.value) else (self,)

    def _build_operand(self) -> "Operand":
        from gpusample.propagation.operations import Operand

        n, converged, dof = (
            self._broadcast_rows(x) if np.ndim(x) else np.asarray(x)
            for x in (self.n, self.converged, self.dof)
        )
        value, stderr = np.asarray(self.value, float), np.asarray(self.stderr)
        codes = np.asarray(self.diagnosis_code)
        return Operand(value, stderr, n, converged, dof, codes, self._dependence)

    __add__, __radd__ = _define_operator(np.add), _define_operator(np.add, True)
    __sub__, __rsub__ = _define_operator(np.subtract), _define_operator(np.subtract, True)
    __mul__, __rmul__ = _define_operator(np.multiply), _define_operator(np.multiply, True)
    __truediv__, __rtruediv__ = _define_operator(np.divide), _define_operator(np.divide, True)
    __pow__, __rpow__ = _define_operator(np.power), _define_operator(np.power, True)
    __pos__, __neg__ = _define_operator(np.positive), _define_operator(np.negative)
    __abs__ = _define_operator(np.absolute)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options and ufunc in DERIVATIVES:
            result = _apply_ufunc(ufunc, inputs)
            if result is not NotImplemented:
                return result
        if any(isinstance(x, Estimate) for x in (*options.values(), *options.get("out", ()))):
            return NotImplemented
        # As for any other object, so that `array == estimate` and arrays of estimates work.
        objects = (np.asarray(x, object) if isinstance(x, Estimate) else x for x in inputs)
        return getattr(ufunc, method)(*objects, **options)

    def sum(self, axis: Axes = None, dtype: None = None, out: None = None) -> "Estimate":
        """The sum over `axis`, by default all of them. `dtype` and `out` must be None."""
        from gpusample.propagation import operations

        _reject_numpy_options(dtype, out)
        axes = self._normalize_axes(axis)
        parts = [operations.sum_axes(x._build_operand(), axes) for x in self._list_parts()]
        edges = bin_edges.remove_axes(self.edges, np.ndim(self.value), axes)
        return _build_estimate(parts, [self], edges)

    def mean(self, axis: Axes = None, dtype: None = None, out: None = None) -> "Estimate":
        """The unweighted mean over `axis`, by default all of them."""
        count = math.prod(np.shape(self.value)[x] for x in self._normalize_axes(axis))
        return self.sum(axis, dtype, out) / count

    def cumsum(self, axis: int | None = None, dtype: None = None, out: None = None) -> "Estimate":
        """The cumulative sums along `axis`, by default of the flattened elements."""
        from gpusample.propagation import operations

        _reject_numpy_options(dtype, out)
        shape = np.shape(self.value)
        if axis is None and len(shape) != 1:
            return (self[np.ones(shape, bool)] if shape else self * np.ones(1)).cumsum()
        axis = normalize_axis_index(axis or 0, len(shape))
        parts = [operations.accumulate_axis(x._build_operand(), axis) for x in self._list_parts()]
        return _build_estimate(parts, [self], self.edges)

    def _normalize_axes(self, axis: Axes) -> tuple[int, ...]:
        ndim = np.ndim(self.value)
        return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)

    @property
    def diagnosis(self) -> str | None:
        """Why `stderr` was widened or the tolerance was not met, and the remedy; else None."""
        return "\n".join(finding.explanation for finding in self._list_findings()) or None

    def _list_findings(self) -> list[Diagnosis]:
        return [Diagnosis(code) for code in np.unique(self.diagnosis_code).tolist() if code]

    def interval(self, confidence: float = 0.95) -> tuple[Any, Any]:
        """The bounds value ∓ t · stderr, with Student's t. Each is shaped as `value`.

        For a complex value they are the corners of the box of the two parts' intervals.
        """
        from scipy.special import stdtrit

        if np.iscomplexobj(self.value):
            low, high = map(
                _join_complex, self.real.interval(confidence), self.imag.interval(confidence)
            )
            return low, high
        if not validate_positive("confidence", confidence) < 1:
            raise ValueError(
                f"confidence must be between 0 and 1, such as 0.95, not {confidence!r}"
            )
        t = -stdtrit(np.maximum(self.dof, 1).astype(float), (1 - confidence) / 2)
        half_width = self.stderr * self._broadcast_rows(t)
        bounds = self.value - half_width, self.value + half_width
        return bounds if np.ndim(self.value) else (float(bounds[0]), float(bounds[1]))

    def _broadcast_rows(self, per_row: ArrayLike) -> NDArray[Any]:
        """Repeat a value for each row along the output axes."""
        output_axes = (1,) * (np.ndim(self.value) - np.ndim(per_row))
        padded = np.reshape(per_row, np.shape(per_row) + output_axes)
        return np.broadcast_to(padded, np.shape(self.value))

    def __float__(self) -> float:
        if np.iscomplexobj(self.value):
            raise TypeError("a complex estimate is not a float: use complex(), .real or .imag")
        return float(self.value)

    def __complex__(self) -> complex:
        return complex(self.value)

    def __format__(self, spec: str) -> str:
        """A numeric spec, such as .3f, applies to each number; any other, to the whole text."""
        if not re.search(r"(\.\d+|[eEfFgG%])$", spec):
            return format(str(self), spec)
        return self._format_text(lambda value, error: f"{value:{spec}} ± {error:{spec}}")

    def __getitem__(self, index: Any) -> "Estimate":
        """Some rows or outputs, indexed as `value` is."""
        if not np.ndim(self.value):
            raise TypeError("a single estimate has no rows: use .value and .stderr")
        if self._parts:
            return Estimate.from_parts(self.real[index], self.imag[index])
        selected = {
            name: _unwrap_scalar(self._broadcast_rows(array)[index])
            for name in ("value", "stderr", "n", "converged", "dof", "diagnosis_code")
            if np.ndim(array := getattr(self, name))
        }
        edges, batch_index = bin_edges.select_edges(self.edges, np.ndim(self.value), index)
        outside = None if batch_index is None else self.outside
        if outside is not None and batch_index:
            outside = outside[batch_index] if np.ndim(outside.value) else None
        dependence = self._dependence.select(np.shape(self.value), index)
        return replace(self, **selected, edges=edges, outside=outside).attach_dependence(dependence)

    def __getstate__(self) -> dict[str, Any]:
        """Plain values and arrays only, so that a pickle outlives changes to the class."""
        return {
            "version": _STATE_VERSION,
            **{name: getattr(self, name) for name in _STORED_FIELDS},
            "outside": None if self.outside is None else self.outside.__getstate__(),
            "dependence": None if self._parts else self._dependence.encode(),
            "parts": self._parts and tuple(part.__getstate__() for part in self._parts),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A state with no version holds the first six fields; the others take their defaults.
        if state.get("version", _STATE_VERSION) != _STATE_VERSION:
            raise ValueError(
                f"this Estimate was pickled in format {state['version']}: upgrade gpusample"
            )

        def restore(stored: dict[str, Any]) -> Estimate:
            parts, outside = stored.get("parts"), stored.get("outside")
            estimate = Estimate(
                **{name: stored[name] for name in _STORED_FIELDS if name in stored},
                outside=restore(outside) if outside else None,
                _parts=(restore(parts[0]), restore(parts[1])) if parts else None,
            )
            if dependence := stored.get("dependence"):
                estimate.attach_dependence(Dependence.decode(dependence))
            return estimate

        vars(self).update(vars(restore(state)))

    def __repr__(self) -> str:
        return self._format_text(format_with_error)

    def _format_text(self, format_number: Callable[[float, float], str]) -> str:
        parts = self._list_parts()
        flat_parts = [(np.ravel(part.value), np.ravel(part.stderr)) for part in parts]

        def format_element(index: SupportsIndex) -> str:
            texts = [format_number(values[index], errors[index]) for values, errors in flat_parts]
            return f"({texts[0]}) + ({texts[1]})j" if len(texts) == 2 else texts[0]

        text = np.array2string(
            np.arange(np.size(self.value)).reshape(np.shape(self.value)),
            separator=", ",
            formatter={"int": format_element},
        )
        note = self._format_note()
        return f"{text} ({note})" if note else text

    def _format_note(self) -> str:
        """Return whether the tolerance was missed, and the causes of the findings."""
        notes = [", ".join(finding.cause for finding in self._list_findings())]
        if unconverged_count := np.size(self.converged) - np.count_nonzero(self.converged):
            notes.insert(
                0, f"{unconverged_count} rows not converged" if np.ndim(self.n) else "not converged"
            )
        return ": ".join(filter(None, notes))

    def _repr_html_(self) -> str:
        min_n, max_n = np.min(self.n, initial=np.max(self.n, initial=0)), np.max(self.n, initial=0)
        count = f"{max_n:,}" if min_n == max_n else f"{min_n:,} to {max_n:,}"
        path = "fused" if self.fused else "in chunks"
        if self.fallback_reason:
            path += f": {self.fallback_reason}"
        lines = [f"n = {count}, {path}", *(x.explanation for x in self._list_findings())]
        details = "<br>".join(map(html.escape, lines))
        return f"<pre>{html.escape(repr(self))}</pre><small>{details}</small>"


def _reject_numpy_options(dtype: object, out: object) -> None:
    if dtype is not None or out is not None:
        raise TypeError(
            f"dtype and out must be None for an Estimate, not {dtype!r} and {out!r:.100}: use its "
            ".value for an array"
        )


def _build_estimate(
    parts: "Sequence[Operand]", inputs: Sequence[Estimate], edges: bin_edges.Edges
) -> Estimate:
    """`parts` has the real part of a result, and then any imaginary part."""
    fused = all(x.fused for x in inputs)
    reason = next((x.fallback_reason for x in inputs if x.fallback_reason), None)

    def build_part(part: "Operand") -> Estimate:
        value, stderr, n, converged, dof, codes = (_unwrap_scalar(np.asarray(x)) for x in part[:-1])
        estimate = Estimate(value, stderr, n, converged, fused, dof, reason, codes, edges=edges)
        return estimate.attach_dependence(part.dependence)

    return Estimate.from_parts(*map(build_part, parts)) if parts[1:] else build_part(parts[0])


def _apply_ufunc(ufunc: np.ufunc, inputs: Sequence[object]) -> Estimate:
    """Return NotImplemented unless each input is an estimate, a number or an array of numbers."""
    from gpusample.propagation import operations

    values = []
    for item in inputs:
        number = item.value if isinstance(item, Estimate) else item
        # A subclass of ndarray may have units or a mask, which would be lost.
        is_plain = (
            isinstance(number, Number | np.generic | list | tuple) or type(number) is np.ndarray
        )
        if not is_plain or (array := np.asarray(number)).dtype.kind not in "biufc":
            return NotImplemented  # type: ignore[no-any-return]
        values.append(array.astype(complex if array.dtype.kind == "c" else float, copy=False))
    result, coefficients = np.asarray(ufunc(*values)), []
    # The derivative with respect to an imaginary part is i times that for the real part.
    factors = (1, -1j if ufunc is np.conjugate else 1j)
    with np.errstate(all="ignore"):
        for item, derivative in zip(inputs, DERIVATIVES[ufunc], strict=True):
            if isinstance(item, Estimate):
                slope = np.asarray(derivative(result, *values))
                for part, factor in zip(item._list_parts(), factors, strict=False):
                    coefficients.append((part._build_operand(), slope * factor))
    extractors = (np.real, np.imag) if np.iscomplexobj(result) else (np.real,)
    parts = [
        operations.combine_linearly(extract(result), [(x, extract(y)) for x, y in coefficients])
        for extract in extractors
    ]
    estimates = [x for x in inputs if isinstance(x, Estimate)]
    edges = bin_edges.find_common_edges([x.edges for x in estimates], result.shape)
    return _build_estimate(parts, estimates, edges)
