"""What an estimate's error depends on, in a form that is cheap to index and can be pickled."""

from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from gpusample.propagation.sources import Draws, Groups, Source, SourceKind
from gpusample.util.arrays import Indices

if TYPE_CHECKING:  # `terms` loads scipy.sparse, which only arithmetic needs.
    from gpusample.propagation.terms import Term

type Encoded = dict[str, Any]


class Dependence:
    """The elements `indices` of a result, or of the terms that arithmetic gave. None means all."""

    def __init__(self, origin: "Source | list[Term]", indices: Indices | None = None) -> None:
        self._origin, self._indices = origin, indices

    def get_indices(self, shape: tuple[int, ...]) -> Indices:
        if self._indices is None:
            self._indices = np.arange(np.prod(shape, dtype=int))
        return self._indices.reshape(shape)

    def select(self, shape: tuple[int, ...], index: Any) -> "Dependence":
        return Dependence(self._origin, np.asarray(self.get_indices(shape)[index]))

    def build_terms(self, shape: tuple[int, ...], target_shape: tuple[int, ...]) -> "list[Term]":
        """Return the terms of an array in `shape`, broadcast to `target_shape`."""
        from gpusample.propagation import terms

        origin = self._origin
        if isinstance(origin, list) and self._indices is None and shape == target_shape:
            return origin
        indices = np.broadcast_to(self.get_indices(shape), target_shape).flatten()
        if isinstance(origin, Source):
            return [terms.ElementTerm(terms.build_selection(indices, len(origin.value)), origin)]
        return [replace(x, matrix=terms.select_rows(x.matrix, indices)) for x in origin]

    def encode(self) -> Encoded:
        """Return plain values and arrays."""
        if isinstance(self._origin, Source):
            return {"source": _encode_source(self._origin), "indices": self._indices}
        return {"terms": [_encode_term(x) for x in self._origin], "indices": self._indices}

    @classmethod
    def decode(cls, stored: Encoded) -> "Dependence":
        if "source" in stored:
            return cls(_decode_source(stored["source"]), stored["indices"])
        return cls([_decode_term(x) for x in stored["terms"]], stored["indices"])


def _encode_source(source: Source) -> Encoded:
    groups = source.load_groups()
    return {x.name: getattr(source, x.name) for x in fields(source)} | {
        "draws": source.draws and tuple(source.draws),
        "groups": groups if isinstance(groups, str) else tuple(groups),
        "kind": int(source.kind),
        "total": source.total and _encode_source(source.total),
    }


def _decode_source(stored: Encoded) -> Source:
    draws, groups, total = stored["draws"], stored["groups"], stored["total"]
    decoded: Encoded = {
        "draws": draws and Draws(*draws),
        "groups": groups if isinstance(groups, str) else Groups(*groups),
        "kind": SourceKind(stored["kind"]),
        "total": total and _decode_source(total),
    }
    return Source(**stored | decoded)


def _encode_term(term: "Term") -> Encoded:
    from gpusample.propagation.terms import ElementTerm

    matrix = term.matrix
    stored = {"matrix": (matrix.data, matrix.indices, matrix.indptr), "shape": matrix.shape}
    if isinstance(term, ElementTerm):
        return stored | {"source": _encode_source(term.source)}
    return stored | {"groups": (term.key, tuple(term.draws), term.sizes, term.epsilon)}


def _decode_term(stored: Encoded) -> "Term":
    from scipy import sparse

    from gpusample.propagation.terms import ElementTerm, GroupTerm

    matrix = sparse.csr_array(stored["matrix"], shape=stored["shape"])
    if "source" in stored:
        return ElementTerm(matrix, _decode_source(stored["source"]))
    key, draws, sizes, epsilon = stored["groups"]
    return GroupTerm(matrix, key, Draws(*draws), sizes, epsilon)
