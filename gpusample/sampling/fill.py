"""Drawing samples into arrays: validation of `size` and `out`, and the kernel launch."""

import math
import struct
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpusample.backends.base import Backend, BoundFormula
from gpusample.compiler.dtypes import IR_DTYPES, DType
from gpusample.compiler.ops import Value
from gpusample.distributions.base import Distribution
from gpusample.distributions.binding import bind_parameters, get_structure_key, make_template
from gpusample.distributions.evaluation import draw_sample, get_sample_dtype, pack_sample
from gpusample.distributions.parameters import get_operands, validate_float32
from gpusample.distributions.uniform import UnitCube
from gpusample.kernel.formula import Formula, SampleContext, get_cached_formula
from gpusample.kernel.operands import Operand, check_broadcast, deduplicate_operands
from gpusample.kernel.signature import InputRole, InputSpec, SampleRange
from gpusample.sampling.tensors import view_plain_tensor
from gpusample.sequences import Sequence as DrawSequence
from gpusample.sequences.base import MAX_SHORT_COUNT, BitGenerator, draw_uniforms
from gpusample.sequences.xorshift64 import XorShift64
from gpusample.util import arrays
from gpusample.util.cache import LRUCache
from gpusample.util.quantities import reject_mask_or_units
from gpusample.util.validation import validate_shape

_CACHE_SIZE = 16
_ONE_UNIFORM = UnitCube(1)


def resolve_sample_shape(
    distribution: Distribution, size: object, out: NDArray[Any] | None = None
) -> tuple[int, ...]:
    """Return the shape of the requested samples, without `event_shape`."""
    if size is not None:
        shape = validate_shape(size)
    elif out is not None:
        shape = out.shape[: max(0, out.ndim - len(distribution.event_shape))]
    else:
        return distribution.shape
    if out is not None and out.shape != shape + distribution.event_shape:
        expected = f"the shape {shape + distribution.event_shape}"
        if size is None:
            expected = f"a shape that ends in {distribution.event_shape}"
        raise ValueError(f"out must have {expected}, not {out.shape}")
    if distribution.shape:
        check_broadcast(get_operands(distribution), shape, "size")
    return shape


def get_writable_view(out: object, backend: Backend, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return `out` as an array of the back end that shares its memory. It is never a copy."""
    library_name = arrays.get_library_name(out)
    if library_name == "torch":
        if (view := view_plain_tensor(out, backend.gpu_index, dtype)) is not None:
            return view
    elif library_name.startswith("jax"):
        raise TypeError(
            "out cannot be a JAX array, which is immutable: pass the result to jax.dlpack"
        )
    if not hasattr(out, "__dlpack__"):
        raise TypeError(f"out must be a NumPy, CuPy or PyTorch array, not a {type(out).__name__}")
    if getattr(out, "requires_grad", False):
        raise ValueError("out requires grad, and samples have none: pass out.detach()")
    if type(out) is not np.ndarray:
        reject_mask_or_units("out", out)
        if arrays.has_lazy_sign(out):
            raise ValueError(
                "out has torch's negative or conjugate bit set, so its memory does not hold its "
                "values: pass a plain tensor, such as torch.empty_like(out)"
            )
    gpu_index = arrays.get_gpu_index(out)
    if gpu_index != backend.gpu_index:
        out_device = "cpu" if gpu_index is None else f"cuda:{gpu_index}"
        raise ValueError(
            f"out is on {out_device!r} and the sampler on {backend.name!r}: use Sampler(device="
            f"{out_device!r}), or move out to {backend.name!r}"
        )
    array = arrays.view_array(out)
    if array.dtype != dtype:
        owner = "sampler's" if dtype.kind == "f" else "samples'"
        raise TypeError(f"out must have the {owner} dtype {dtype}, not {array.dtype}")
    if not array.flags.c_contiguous or arrays.get_address(array) % dtype.itemsize:
        raise ValueError(
            f"out must be C-contiguous and aligned, not of strides {array.strides}: pass a whole "
            "array, or a slice of its first axis"
        )
    if gpu_index is None and not array.flags.writeable:
        raise ValueError("out is read-only: pass a writeable array, such as out.copy()")
    return array


def _build_fill_formula(
    distribution: Distribution,
    bit_generator: BitGenerator,
    inputs: tuple[InputSpec, ...],
    operand_indices: tuple[int, ...],
    float_dtype: DType,
) -> Formula:
    template = make_template(distribution)
    output_dtype = IR_DTYPES[get_sample_dtype(distribution, float_dtype.numpy)]

    def compute_sample(context: SampleContext, values: list[tuple[Value, ...]]) -> Sequence[Value]:
        bound = bind_parameters(template, (values[1 + index] for index in operand_indices))
        u = draw_uniforms(bit_generator, context, values[0], float_dtype)
        elements = pack_sample(bound, draw_sample(bound, u)[0])
        if output_dtype.is_float:
            return elements
        return [np.fmax(x, -1.0) for x in elements]  # An integer cannot hold NaN.

    return Formula(compute_sample, inputs, float_dtype, output_dtype, bit_generator.generator_spec)


def _copy_if_overlapping(array: NDArray[Any], out: NDArray[Any]) -> NDArray[Any]:
    """Return `array`, or a copy if writing `out` could change an element before it is read."""
    start, out_start = arrays.get_address(array), arrays.get_address(out)
    is_same_range = start == out_start and array.nbytes == out.nbytes
    overlaps = start < out_start + out.nbytes and out_start < start + array.nbytes
    return array.copy() if overlaps and not is_same_range else array


def _get_value_key(operand: Operand) -> Hashable:
    """Return the value's bits: -0.0 equals 0.0, but gives an axis a different frame."""
    return operand.is_traced or struct.pack("d" * len(operand.components), *operand.components)


class Filler:
    """Fills arrays from one sequence on one device. Fills return the next position."""

    def __init__(self, backend: Backend, sequence: DrawSequence, dtype: np.dtype[Any]) -> None:
        self.backend, self.sequence, self.float_dtype = backend, sequence, IR_DTYPES[dtype]
        # Only for distributions without arrays. Binding would dominate the time of a small call.
        self._bound_formulas: LRUCache[BoundFormula] = LRUCache(_CACHE_SIZE)
        # For new values of their parameters: the formula, and the value of the sequence's key.
        self._formulas: LRUCache[tuple[Formula, Value]] = LRUCache(_CACHE_SIZE)

    def locate_samples(self, position: int, draws: int, count: int) -> tuple[SampleRange, int]:
        """Return the range of the next `count` samples, and the position after them."""
        origin, first = self.sequence.locate_sample(position, draws)
        end = origin + (first + count) * draws if count else position
        self.sequence.check_capacity(position, end - position)
        return SampleRange(self.sequence.state, origin, first, count), end

    def fill(
        self, distribution: Distribution, shape: tuple[int, ...], position: int, out: NDArray[Any]
    ) -> int:
        if type(distribution) is UnitCube and isinstance(self.sequence, XorShift64):
            # This gives the same array, and the kernel need not interleave components.
            distribution, shape = _ONE_UNIFORM, (*shape, distribution.k)
        sample_range, end = self.locate_samples(position, distribution.draws, math.prod(shape))
        structure_key = None if distribution.shape else get_structure_key(distribution)
        is_short = sample_range.first + sample_range.count <= MAX_SHORT_COUNT
        # A bit generator depends only on the parity of its origin.
        formula_key = structure_key and (structure_key, is_short, sample_range.origin & 1)
        operands = get_operands(distribution)
        key = formula_key and (formula_key, *map(_get_value_key, operands))
        bound_formula = self._bound_formulas.get(key)
        if bound_formula is None:
            if cached := self._formulas.get(formula_key):
                formula, values = cached[0], [cached[1], *[x.components for x in operands]]
            else:
                generator = self._get_bit_generator(distribution.draws, sample_range, is_short)
                if not sample_range.count:
                    return end
                formula, values = self._prepare_formula(distribution, generator, shape, out)
                self._formulas.put(formula_key, (formula, values[0]))
            bound_formula = self._bound_formulas.put(key, self.backend.bind(formula, values))
        if sample_range.count:
            bound_formula.fill(sample_range, out)
        return end

    def _get_bit_generator(
        self, draws: int, sample_range: SampleRange, is_short: bool
    ) -> BitGenerator:
        if is_short:
            return self.sequence.get_short_bit_generator(draws, sample_range.origin)
        return self.sequence.get_bit_generator(draws, sample_range.origin)

    def _prepare_formula(
        self,
        distribution: Distribution,
        bit_generator: BitGenerator,
        shape: tuple[int, ...],
        out: NDArray[Any],
    ) -> tuple[Formula, list[Value]]:
        """Return the formula, and the values to bind: the sequence's key, then the parameters."""
        if any(operand.is_traced for operand in get_operands(distribution)):
            raise TypeError("dist has traced parameters and cannot be sampled: use dist.warp(u)")
        if self.float_dtype is DType.FLOAT32:
            validate_float32(distribution, with_density=False)
        unique_operands, operand_indices = deduplicate_operands(get_operands(distribution))
        pairs = [self.sequence.get_key_input(distribution.draws, None)]
        pairs += [self.backend.prepare_operand(operand, shape) for operand in unique_operands]
        inputs = tuple(spec for spec, _ in pairs)
        values = [
            _copy_if_overlapping(x, out) if spec.role is InputRole.SAMPLE_ARRAY else x
            for spec, x in pairs
        ]
        arguments = (bit_generator, inputs, operand_indices, self.float_dtype)
        structure_key = get_structure_key(distribution)
        key = structure_key and ("fill", structure_key, *arguments)
        formula = get_cached_formula(key, lambda: _build_fill_formula(distribution, *arguments))
        return formula, values

    def fill_bits(self, position: int, out: NDArray[Any]) -> int:
        sample_range, end = self.locate_samples(position, 1, out.size)
        bit_generator = self.sequence.get_bit_generator(1, sample_range.origin)
        spec, key = self.sequence.get_key_input(1, None)

        def build_formula() -> Formula:
            return Formula(
                lambda context, x: bit_generator.generate_draws(context, x[0], DType.UINT64),
                (spec,),
                DType.FLOAT64,
                DType.UINT64,
                bit_generator.generator_spec,
            )

        if sample_range.count:
            formula = get_cached_formula(("bits", bit_generator), build_formula)
            self.backend.bind(formula, [key]).fill(sample_range, out)
        return end
