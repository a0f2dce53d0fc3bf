"""Sending a job to Dask workers, with each of its meshes as a task of its own.

A mesh's key is its digest. So it reaches a worker once, and the worker builds its tree once,
although a job with a checkpoint starts several runners.
"""

import io
import pickle
import warnings
from collections.abc import Sequence
from typing import Any

from gpusample.estimation.options import DaskClient, DaskFuture
from gpusample.meshes.mesh import Mesh, get_digest


def serialize_job(job: object, client: DaskClient) -> tuple[bytes, list[DaskFuture[Mesh]]]:
    """Return a pickle of `job` that refers to its meshes by index, and the meshes' futures."""
    import cloudpickle

    indices: dict[Mesh, int] = {}

    def get_mesh_index(_: object, value: object) -> int | None:
        return indices.setdefault(value, len(indices)) if type(value) is Mesh else None

    buffer = io.BytesIO()
    type("Pickler", (cloudpickle.Pickler,), {"persistent_id": get_mesh_index})(buffer).dump(job)
    return buffer.getvalue(), [_submit_mesh(mesh, client) for mesh in indices]


def _submit_mesh(mesh: Mesh, client: DaskClient) -> DaskFuture[Mesh]:
    constructor, arguments = mesh.__reduce__()
    with warnings.catch_warnings():  # Scattered data would be lost with the worker that holds it.
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(constructor, *arguments, key=f"Mesh-{get_digest(mesh)}", pure=True)


class _Unpickler(pickle.Unpickler):
    meshes: Sequence[Mesh]

    def persistent_load(self, index: int) -> Mesh:
        return self.meshes[index]


def deserialize_job(payload: bytes, meshes: Sequence[Mesh]) -> Any:
    unpickler = _Unpickler(io.BytesIO(payload))
    unpickler.meshes = meshes
    return unpickler.load()
