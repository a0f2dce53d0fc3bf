"""Diffuse bounces as a symbolic loop in Mitsuba, which uses Embree on a CPU and OptiX on a GPU.

It asks only for the preliminary intersection, and gathers the face's normal from a table. That is
faster than `ray_intersect` and `spawn_ray`.
"""

import drjit as dr
import mitsuba as mi
import numpy as np

from tests.support.rays import build_mitsuba_scene


def select_variant(device):
    """Raise ImportError if Mitsuba has no variant that runs on `device`."""
    mi.set_variant("cuda_ad_mono" if device == "cuda" else "llvm_ad_mono")


def build_simulator(mesh, bounce_count, device):
    """Return a function of n, which gives each face's hits per walk, and the lost walks."""
    select_variant(device)
    scene = build_mitsuba_scene(mi, mesh.vertices, mesh.faces)
    (shape,) = scene.shapes()
    inward_normals = mi.Float(np.pad(-mesh.normals, ((0, 0), (0, 1))).astype(np.float32).ravel())

    def simulate(n):
        hits, rng = dr.zeros(mi.UInt32, mesh.face_count), mi.PCG32(n)

        def draw_point(rng):
            return mi.Point2f(rng.next_float32(), rng.next_float32())

        def step(is_inside, index, rng, point, normal):
            local = mi.warp.square_to_cosine_hemisphere(draw_point(rng))
            offset = (1 + dr.max(dr.abs(point))) * mi.math.RayEpsilon  # as in spawn_ray
            ray = mi.Ray3f(dr.fma(normal, offset, point), mi.Frame3f(normal).to_world(local))
            hit = scene.ray_intersect_preliminary(ray, coherent=False)
            normal = dr.gather(mi.Vector4f, inward_normals, hit.prim_index, hit.is_valid()).xyz
            is_inside = hit.is_valid() & (dr.dot(normal, ray.d) < 0)
            dr.scatter_add(hits, 1, hit.prim_index, is_inside)
            return is_inside, index + 1, rng, ray(hit.t), mi.Vector3f(normal)

        source = shape.sample_position(0, draw_point(rng))
        state = dr.full(mi.Bool, True, n), mi.UInt32(0), rng, source.p, -mi.Vector3f(source.n)
        is_inside, *_ = dr.while_loop(
            state, lambda is_inside, i, *_: is_inside & (i < bounce_count), step, mode="symbolic"
        )
        is_lost = ~is_inside
        dr.eval(hits, is_lost)  # One launch computes both.
        return hits.numpy() / n, int(dr.count(is_lost)[0])

    return simulate
