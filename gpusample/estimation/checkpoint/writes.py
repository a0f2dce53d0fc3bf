"""The counters, logs, caches and scratch arrays of the user's functions.

They are no part of a job's identity. Bytecode shows the writes that happen rarely, and a trial run
shows those made through an alias or by a library.
"""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.estimation.checkpoint.accesses import Access, Mode
from gpusample.estimation.checkpoint.object_state import convert_array, hash_array, is_array
from gpusample.estimation.checkpoint.references import (
    Location,
    Reference,
    find_written_location,
    get_location,
)

_MAX_COMPARED_ELEMENTS = 4096
_ROUNDING_TOLERANCE_ULP = 64


class _ContainerSnapshot(NamedTuple):
    owner: object
    container: Collection[object]
    length: int
    scalars: dict[Hashable, object]


class _ArraySnapshot(NamedTuple):
    owner: object
    digest: str
    elements: NDArray[Any]


class _ConversionSnapshot(NamedTuple):
    reference: Reference
    digest: str
    compute_digest: Callable[[], str]


def _get_scalars(container: Collection[object]) -> dict[Hashable, object]:
    items = container.items() if isinstance(container, Mapping) else enumerate(container)
    return {key: x for key, x in list(items) if isinstance(x, int | float) and x == x}


def _select_elements(array: NDArray[Any]) -> NDArray[Any]:
    return array.flat[:: array.size // _MAX_COMPARED_ELEMENTS + 1]


def _is_overwritten(snapshot: _ArraySnapshot) -> bool:
    """Whether the array has changed, by more than the rounding error of `v /= norm(v)`."""
    array = convert_array(snapshot.owner)
    if hash_array(array) == snapshot.digest:
        return False
    old, new = snapshot.elements, _select_elements(array)
    if array.dtype.kind not in "fc" or old.shape != new.shape or old.tobytes() == new.tobytes():
        return True
    tolerance = _ROUNDING_TOLERANCE_ULP * float(np.finfo(array.dtype).eps)
    with np.errstate(all="ignore"):
        return not np.allclose(old, new, tolerance, 0, equal_nan=True)


class Writes:
    """A set of locations. It keeps their owners alive, so that their ids stay valid."""

    def __init__(self) -> None:
        self._locations: dict[Location, object] = {}
        self._containers: dict[int, _ContainerSnapshot] = {}
        self._arrays: dict[int, _ArraySnapshot] = {}
        self._conversions: dict[Location, _ConversionSnapshot] = {}
        self._input_array_ids: set[int] = set()

    def __len__(self) -> int:
        return len(self._locations)

    def __contains__(self, location: Location | None) -> bool:
        return location in self._locations

    def record_accesses(
        self, accesses: list[tuple[Access, Reference]], compute_digest: Callable[[Access], str]
    ) -> None:
        """Record the writes among one function's `accesses`.

        `compute_digest` digests the value that an access refers to when it is called.
        """
        # `if x is None: x = ...` sets a default, and x is constant from then on.
        defaults = {x.location for access, x in accesses if access.mode is Mode.TEST_NONE}
        rebound = {access.variable for access, _ in accesses if access.mode is Mode.REBIND}
        read_ids = {id(x.value) for access, x in accesses if access.mode is Mode.READ}
        for access, reference in accesses:
            if access.variable in rebound:
                continue
            location = find_written_location(reference, access.mode)
            if location is None:
                if id(reference.value) in read_ids and _assigns_one_element(access, reference):
                    self._input_array_ids.add(id(reference.value))
            elif access.mode is Mode.CONVERT:  # It is a write only if the trial run changes it.
                if location not in self._conversions:
                    recompute = functools.partial(compute_digest, access)
                    snapshot = _ConversionSnapshot(reference, recompute(), recompute)
                    self._conversions[location] = snapshot
            elif not (access.mode is Mode.ASSIGN and location in defaults):
                self._locations.setdefault(location, reference)

    def snapshot_container(self, owner: object, container: Collection[object]) -> None:
        """Store the length and scalars of `container`: `owner` itself, or its attributes."""
        if id(container) not in self._containers:
            snapshot = _ContainerSnapshot(owner, container, len(container), _get_scalars(container))
            self._containers[id(container)] = snapshot

    def snapshot_array(self, owner: object, array: NDArray[Any], digest: str) -> None:
        """Store the `digest` and some elements of `array`, which is `owner` on the host."""
        if id(owner) not in self._arrays:
            self._arrays[id(owner)] = _ArraySnapshot(owner, digest, _select_elements(array))

    def record_changes(self) -> None:
        """Record what has changed since its snapshot. A container counts whole if it has grown."""
        for owner, container, length, scalars in self._containers.values():
            if owner is container and len(container) > length:
                self._locations[id(owner), None] = owner
                continue
            for key, scalar in _get_scalars(container).items():
                if scalars.get(key, scalar) != scalar:
                    self._locations[get_location(owner, key)] = owner
        for array_id, snapshot in self._arrays.items():
            if array_id not in self._input_array_ids and _is_overwritten(snapshot):
                self._locations[array_id, None] = snapshot.owner
        for location, (reference, digest, compute_digest) in self._conversions.items():
            if compute_digest() != digest:
                self._locations[location] = reference


def _assigns_one_element(access: Access, reference: Reference) -> bool:
    """Whether `access` is like `table[0] = x`, after which the other elements still matter."""
    path = reference.remaining_path
    is_element = len(path) == 1 and isinstance(path[0].key, int) and is_array(reference.value)
    return is_element and access.mode in (Mode.ASSIGN, Mode.CONVERT)
