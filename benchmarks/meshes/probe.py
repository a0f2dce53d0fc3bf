"""Build one mesh's tables in this new process, and print the time and memory as JSON."""

import json
import sys
import time

import numpy as np

import gpusample as gs
from benchmarks.walks.probe import read_peak_memory
from gpusample.meshes.mesh import get_surface
from gpusample.meshes.packing import pack_mesh
from tests.support.rays import build_torus


def main(face_count):
    vertices, faces = build_torus(int(face_count))
    start_time = time.perf_counter()
    packed = pack_mesh(get_surface(gs.Mesh(vertices, faces)), np.dtype(np.float32))
    report = {"face_count": len(faces), "seconds": time.perf_counter() - start_time}
    table_bytes = packed.tree.array.nbytes + packed.records.array.nbytes
    print(json.dumps(report | {"peak_bytes": read_peak_memory(), "table_bytes": table_bytes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
