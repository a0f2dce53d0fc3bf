"""The sampler: a position in a sequence of draws, and the device that generates them."""

import copy
import functools
import math
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpusample.backends.base import Backend, DeviceError
from gpusample.backends.registry import open_backend, validate_device
from gpusample.compiler.dtypes import IR_DTYPES
from gpusample.distributions.base import Distribution, validate_distribution
from gpusample.distributions.evaluation import get_sample_dtype
from gpusample.distributions.parameters import get_operands, validate_float32
from gpusample.estimation.options import IntegralKeywords, IntegralOptions, validate_options
from gpusample.estimation.sampler_state import SamplerState
from gpusample.sampling.fill import Filler, get_writable_view, resolve_sample_shape
from gpusample.sampling.lock import SamplerLock
from gpusample.sequences import SEQUENCES, Sequence, xorshift_jumps
from gpusample.sequences.xorshift64 import XorShift64
from gpusample.util.arrays import mark_modified
from gpusample.util.validation import (
    Count,
    Size,
    validate_choice,
    validate_float_dtype,
    validate_integer,
    validate_shape,
)
from gpusample.walks.tally import Tally

if TYPE_CHECKING:
    from gpusample.estimate import Estimate
    from gpusample.walks.results import WalkResult

_MAX_CHILDREN = 2**24

type RandomGenerator = np.random.Generator | np.random.BitGenerator | np.random.RandomState
type Seed = Count | np.random.SeedSequence | RandomGenerator | None


def _resolve_seed(seed: Seed) -> int | np.random.SeedSequence:
    """Return a value that repeats the run. A generator supplies 128 bits, and advances."""
    if seed is None:
        return int.from_bytes(os.urandom(16))
    if isinstance(seed, np.random.SeedSequence):
        return seed
    if isinstance(seed, np.random.BitGenerator):
        seed = np.random.Generator(seed)
    if isinstance(seed, np.random.Generator | np.random.RandomState):
        return int.from_bytes(seed.bytes(16), "little")
    return validate_integer("seed", seed)


class Sampler:
    """Draws samples, estimates integrals and runs random walks, from one reproducible sequence.

    The same seed gives the same draws on every device, and two calls of n samples give those of
    one call of 2n. A call that raises leaves `position` unchanged. It is thread-safe.

    Args:
        seed: An integer of at least 0, a `numpy.random.SeedSequence`, None for fresh
            entropy, or a NumPy `Generator`, `BitGenerator` or `RandomState` to draw a seed from.
            `.seed` then holds a value that repeats the run.
        device: "auto" (a GPU if one works, else "cpu"), "cuda", "cuda:N", "cpu" (compiled, with
            SIMD and threads) or "numpy" (the plain reference).
        dtype: float32 or float64.
        sequence: "xorshift64*", "xorshift64", "philox" or "sobol".
        threads: For the CPU. The default is the cores that the process may use.
    """

    def __init__(
        self,
        seed: Seed = None,
        *,
        device: str = "auto",
        dtype: DTypeLike = "float64",
        sequence: str = "xorshift64*",
        threads: Count | None = None,
    ) -> None:
        self._device, self._dtype = validate_device(device), validate_float_dtype(dtype)
        self._threads = None if threads is None else validate_integer("threads", threads, 1)
        sequence_class = SEQUENCES[validate_choice("sequence", sequence, SEQUENCES)]
        self._is_unseeded = seed is None
        seed = _resolve_seed(seed)
        self._seed: int | np.random.SeedSequence | None = seed
        entropy = np.random.SeedSequence(seed) if isinstance(seed, int) else seed
        self._sequence: Sequence = sequence_class.from_seed(entropy)
        self._position = 0
        self._lock = SamplerLock(os.getpid())
        if device.startswith("cuda"):  # "auto" waits for the first draw, so that forks stay safe.
            self._backend = open_backend(device)

    @classmethod
    def from_state(cls, state: int, *, sequence: str = "xorshift64", **options: Any) -> Self:
        """A sampler of plain XorShift64 from a raw 64-bit state, to match other programs.

        A state of 0 becomes 0x9e3779b97f4a7c15. It takes the options of `Sampler`, and
        `sequence` may also be "xorshift64*".
        """
        if (state := validate_integer("state", state)) >= 2**64:
            raise ValueError(f"state must fit in 64 bits, not {state:#x}")
        sampler = cls(
            0,
            sequence=validate_choice("sequence", sequence, ("xorshift64", "xorshift64*")),
            **options,
        )
        sampler._seed, sampler._sequence = None, replace(sampler._sequence, key=(state,))
        return sampler

    @functools.cached_property
    def _backend(self) -> Backend:
        try:
            return open_backend(self._device, self._threads)
        except DeviceError:  # Only after unpickling: the machine lacks the GPU that was asked for.
            self._device = "auto"
            return open_backend("auto", self._threads)

    @functools.cached_property
    def _filler(self) -> Filler:
        return Filler(self._backend, self._sequence, self._dtype)

    def _set_sequence(self, sequence: Sequence) -> None:
        self._sequence = sequence
        vars(self).pop("_filler", None)

    @property
    def seed(self) -> int | np.random.SeedSequence | None:
        """The seed that repeats this run: for a child, its root's. None after `from_state`."""
        return self._seed

    @property
    def device(self) -> str:
        """The device in use: "cuda:N", "cpu" or "numpy"."""
        return self._backend.name

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the samples."""
        return self._dtype

    @property
    def sequence(self) -> str:
        """The name of the sequence."""
        return self._sequence.name

    @property
    def xp(self) -> ModuleType:
        """The module of the arrays that this sampler returns: `cupy` or `numpy`."""
        xp: ModuleType = self._backend.xp
        return xp

    @property
    def position(self) -> int:
        """The number of draws consumed so far."""
        return self._position

    def sample(self, dist: Distribution, size: Size | None = None, *, out: object = None) -> Any:
        """Draw samples: a C-contiguous array (*size, *dist.event_shape) on this device.

        On a GPU the work is queued on CuPy's current stream, and the call does not wait for it.

        Args:
            dist: The distribution. Its parameters broadcast to `size`.
            size: A count or a shape. The default is that of `out`, else of the parameters.
            out: A NumPy, CuPy or PyTorch array to fill and return, of this device and dtype.
        """
        validate_distribution("dist", dist)
        backend, dtype = self._backend, get_sample_dtype(dist, self._dtype)
        sources: list[object] = []
        if backend.gpu_index is not None:
            sources = [out, *[x.source for x in get_operands(dist)]]
        with self._lock, backend.use_device(sources):
            target = None if out is None else get_writable_view(out, backend, dtype)
            shape = resolve_sample_shape(dist, size, target)
            if target is None:
                out = target = backend.empty(shape + dist.event_shape, dtype)
            self._position = self._filler.fill(dist, shape, self._position, target)
        if out is not target:
            mark_modified(out)
        return out

    def bits(self, size: Size | None = None) -> Any:
        """Return the next raw draws: a uint64 array of shape `size`, on this device."""
        shape = () if size is None else validate_shape(size)
        with self._lock, self._backend.use_device():
            out = self._backend.empty(shape, np.dtype(np.uint64))
            self._position = self._filler.fill_bits(self._position, out)
        return out

    def sample_dask(
        self, dist: Distribution, size: Size | None = None, chunks: object = "auto"
    ) -> Any:
        """Return the result of `sample` as a lazy Dask array. `position` advances immediately.

        `chunks` is Dask's, for the axes of `size`. Each worker opens `device` for itself.
        """
        from gpusample.sampling.dask_array import build_dask_array

        shape = resolve_sample_shape(validate_distribution("dist", dist), size)
        if self._dtype == np.float32:
            validate_float32(dist, with_density=False)
        with self._lock:
            sample_range, end = self._filler.locate_samples(
                self._position, dist.draws, math.prod(shape)
            )
            start = sample_range.origin + sample_range.first * dist.draws
            self._sequence.get_bit_generator(dist.draws, start)  # Raises for too many draws.
            array = build_dask_array(
                dist, shape, chunks, start, self._sequence, self._dtype, self._device, self.xp
            )
            self._position = end
        return array

    def skip(self, draws: Count) -> Self:
        """Advance `position` by `draws` without generating them, and return this sampler."""
        draws = validate_integer("draws", draws)
        with self._lock:
            self._sequence.check_capacity(self._position, draws)
            self._position += draws
        return self

    def spawn(self, k: Count) -> list[Self]:
        """Create k samplers that never share a draw with each other, with this one, or with its
        other children. They suit MPI ranks and process pools.

        Under XorShift64 each gets a substream of the period, and raises if it would exceed it.
        """
        if (k := validate_integer("k", k)) > _MAX_CHILDREN:
            raise ValueError(
                f"k={k} exceeds the maximum of 2**24; call spawn() on the child samplers to "
                "create more"
            )
        with self._lock:
            remainder, substreams = self._sequence.spawn(k, self._position)
            children = [copy.copy(self) for _ in substreams]
            for child, substream in zip(children, substreams, strict=True):
                child._sequence, child._position = substream, 0
                child._lock = SamplerLock(None)
                if self._device.startswith("cuda"):
                    child._backend = self._backend
            self._set_sequence(remainder)
        return children

    def thread_states(self, count: Count, draws: Count = 2**32) -> Any:
        """Return states for the threads of your own kernel: uint64 (count,), on this device.

        State i starts `i · draws` draws after `position`, which advances past them all. So no two
        threads overlap while each takes at most `draws` draws. See `cuda_source`.
        """
        count, draws = validate_integer("count", count), validate_integer("draws", draws, 1)
        if not isinstance(self._sequence, XorShift64):
            raise ValueError(f"thread_states needs an XorShift64 sequence, not {self.sequence!r}")
        with self._lock, self._backend.use_device():
            self._sequence.check_capacity(self._position, count * draws)
            initial_state = np.array([self._sequence.state], np.uint64)
            first_state = xorshift_jumps.jump_states(initial_state, self._position)
            host_states = xorshift_jumps.generate_spaced_states(first_state, count, draws)[0]
            states = self._backend.asarray(host_states)
            self._position += count * draws
        return states

    def integrate(
        self,
        f: Callable[..., Any],
        dist: Distribution | tuple[Distribution, ...],
        n: Count | None = None,
        **options: Unpack[IntegralKeywords],
    ) -> "Estimate":
        """Estimate ∫ f over the support of `dist`, as the mean of f / pdf.

        The measure is solid angle for directions, the Haar measure of total 1 for rotations, and
        volume for `UnitCube`.

        Args:
            f: A function of a `Vec3`, `Quat` or `Point` for each distribution, then of `args`. It
                returns a scalar for each sample, or a tuple of them. NumPy-style arithmetic is
                fused into the kernel; anything else runs on chunks of arrays.
            dist: A distribution, or a tuple of distributions to draw jointly.
            n: The sample count for each row. With a tolerance it is the maximum, by default 2^40
                divided among the rows.
            args: Further arguments of f. Arrays among them broadcast with the parameters of `dist`
                to a batch of integrals; wrap one in `Vec3` or `Quat` to pass vectors.
            rtol, atol: Run each row until its standard error is at most max(atol, rtol · |value|).
            min_n: The sample count before a tolerance may stop a row. The default is 2^20.
            shared: Give every row the same draws (common random numbers), for smooth curves.
            host: Call f on NumPy arrays, whatever the device.
            client: A `dask.distributed.Client` whose workers do the work.
            checkpoint: A file to save progress in, and to resume from if it exists.
            progress: Whether to show a bar. The default shows one for long, interactive calls.
        """
        return self._estimate(f, dist, validate_options("integrate", n, options))

    def mean(
        self,
        f: Callable[..., Any],
        dist: Distribution | tuple[Distribution, ...],
        n: Count | None = None,
        **options: Unpack[IntegralKeywords],
    ) -> "Estimate":
        """Estimate the expectation ∫ f · pdf under `dist`. Arguments are as in `integrate`."""
        return self._estimate(f, dist, validate_options("mean", n, options))

    def _estimate(
        self, f: Callable[..., object], dist: object, options: IntegralOptions
    ) -> "Estimate":
        from gpusample.estimation.call import run_integral

        self._validate_float32(dist, options.weighted)
        return self._run_call(functools.partial(run_integral, f, dist, options))

    def histogram(
        self,
        f: Callable[..., Any],
        dist: Distribution | tuple[Distribution, ...],
        n: Count | None = None,
        *,
        bins: ArrayLike | tuple[ArrayLike, ...],
        range: object = None,
        weights: Callable[..., Any] | None = None,
        density: bool = False,
        **options: Unpack[IntegralKeywords],
    ) -> "Estimate":
        """Estimate the probability of each bin of f(sample), in one pass over `mean`'s draws.

        The result has `.edges`, and `.outside` for the samples that are in no bin.

        Args:
            f: As in `integrate`. It returns one coordinate for each axis of `bins`.
            bins, range: As in `Tally`.
            weights: A function with the arguments of f. Each sample then counts with its value.
            density: Whether to divide each bin by its width, area or volume.
            options: As in `integrate`. `rtol` is relative to the largest bin.
        """
        from gpusample.walks.call import compute_histogram

        validated, tally = validate_options("histogram", n, options), Tally(bins, range)
        self._validate_float32(dist, with_density=False)
        call = functools.partial(compute_histogram, f, dist, tally, weights, density, validated)
        return self._run_call(call)

    def simulate_walks(
        self,
        start: Callable[..., None],
        step: Callable[..., None],
        n: Count | None = None,
        *,
        tallies: Mapping[str, Tally],
        max_steps: Count = 10**6,
        converge_on: str | Collection[str] | None = None,
        **options: Unpack[IntegralKeywords],
    ) -> "WalkResult":
        """Run n random walks, and return each tally's mean score per walk as an `Estimate`.

        `position` advances by one for each walk.

        Args:
            start: `start(p, rng, *args)` creates the fields of the state `p`.
            step: `step(p, rng, tallies, *args)` updates them, scores, and calls `p.stop`.
            n: The walks of each row. With a tolerance it is the maximum.
            tallies: A `Tally` for each name that `step` scores in.
            max_steps: A walk that has not stopped after this many steps raises a ValueError.
            converge_on: The tallies that `rtol` and `atol` apply to, if there are several.
            options: As in `integrate`. A bin meets `rtol` relative to its tally's largest bin.
        """
        from gpusample.walks import call

        validated = validate_options("simulate_walks", n, options)
        declared = call.validate_tallies(tallies)
        walk = call.define_walk(start, step, validated.args, declared, max_steps, validated.host)
        return self._run_call(functools.partial(call.simulate_walks, walk, converge_on, validated))

    def sample_walks(
        self,
        start: Callable[..., None],
        step: Callable[..., None],
        n: Count,
        *,
        args: object = (),
        max_steps: Count = 10**6,
        recorded_steps: Count = 0,
        shared: bool = False,
        host: bool = False,
    ) -> dict[str, Any]:
        """Run the walks of `simulate_walks`, without scores, and return each field's final value.

        Each array is on this device, with shape (*batch, n) and then a vector's components.

        Args:
            recorded_steps: If it is k > 0, the shape is (*batch, n, k + 1, ...): the state after
                `start` and after each of the first k steps. A walk that stopped repeats its last.
        """
        from gpusample.walks import call

        walk = call.define_walk(start, step, args, None, max_steps, host)
        return self._run_call(functools.partial(call.sample_walks, walk, n, recorded_steps, shared))

    def _validate_float32(self, dist: object, with_density: bool) -> None:
        if self._dtype == np.float32:
            for value in dist if isinstance(dist, (tuple, list)) else (dist,):
                distribution = validate_distribution("dist", value)
                validate_float32(distribution, with_density=with_density, check_arrays=True)

    def _run_call[T](self, call: Callable[[SamplerState], T]) -> T:
        """Adopt the state that `call` leaves. If it raises, this sampler is unchanged."""
        with self._lock:
            state = SamplerState(
                self._sequence,
                self._position,
                self._seed,
                self._is_unseeded,
                IR_DTYPES[self._dtype],
                self._device,
                lambda: self._backend,
            )
            result = call(state)
            if state.sequence is not self._sequence:
                self._set_sequence(state.sequence)
            self._position, self._seed = state.position, state.seed
        return result

    def __getstate__(self) -> dict[str, Any]:
        """Return plain values only, so that a pickle outlives changes to the classes behind it."""
        sequence = self._sequence
        return {
            "version": 1,
            "sequence": (sequence.name, sequence.key, sequence.limit, sequence.child_count),
            "position": self._position,
            "seed": (self._seed, self._is_unseeded),
            "options": (self._device, self._dtype.name, self._threads),
            "unused_child": self._lock.owner_pid is None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != 1:
            raise ValueError(
                f"this Sampler was pickled in format {state['version']}: upgrade gpusample"
            )
        name, *fields = state["sequence"]
        self._sequence, self._position = SEQUENCES[name](*fields), state["position"]
        self._seed, self._is_unseeded = state["seed"]
        self._device, dtype, self._threads = state["options"]
        self._dtype = np.dtype(dtype)
        self._lock = SamplerLock(None if state["unused_child"] else os.getpid())

    def __repr__(self) -> str:
        return (
            f"Sampler(seed={self._seed!r}, device={self._device!r}, dtype='{self._dtype}', "
            f"sequence={self.sequence!r}) at position {self._position}"
        )
