"""Closed meshes, a brute-force intersector and diffuse bounces, for tests and benchmarks."""

import math

import numpy as np

import gpusample as gs


def build_torus(face_count):
    """Return the vertices and faces of a torus of about `face_count` faces, wound outwards."""
    tube_count = round(math.sqrt(face_count / 5))
    ring_count = round(face_count / (2 * tube_count))
    i, j = np.indices((ring_count, tube_count)).reshape(2, -1)
    ring, tube = 2 * np.pi * i / ring_count, 2 * np.pi * j / tube_count
    radius = 1 + 0.4 * np.cos(tube)
    vertices = np.stack([radius * np.cos(ring), radius * np.sin(ring), 0.4 * np.sin(tube)], axis=1)
    a, b, c, d = (
        (i + di) % ring_count * tube_count + (j + dj) % tube_count
        for di, dj in ((0, 0), (1, 0), (1, 1), (0, 1))
    )
    return vertices, np.stack([a, b, c, a, c, d], axis=1).reshape(-1, 3)


def build_prism(polygon, height=1.0):
    """Extrude a counterclockwise polygon, all of which its first vertex sees. It winds outwards."""
    count = len(polygon)
    vertices = np.array([(x, y, z) for z in (0, height) for x, y in polygon], float)
    faces = [(0, i + 1, i) for i in range(1, count - 1)]
    faces += [(count, count + i, count + i + 1) for i in range(1, count - 1)]
    for i in range(count):
        j = (i + 1) % count
        faces += [(i, j, count + j), (i, count + j, count + i)]
    return vertices, np.array(faces)


def build_star(tip_count=5):
    """Return a prism with sharp concave edges at its tips, and sharp ridges between them."""
    angles = np.pi * np.arange(2 * tip_count) / tip_count
    radii = np.tile([1.0, 0.25], tip_count)
    outline = np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=1)
    vertices, faces = build_prism([(0, 0), *outline, outline[0]], 0.7)
    # The polygon starts at the center, so remove the two coincident walls that lead there.
    is_center = ~vertices[:, :2].any(axis=1)
    is_wall = np.ptp(vertices[faces, 2], axis=1) > 0
    return vertices, faces[~(is_wall & is_center[faces].any(axis=1))]


def split_edges(vertices, faces):
    """Split each face at a point of its first edge, and close that T-junction with a sliver."""
    a, b, c = faces.T
    middle = len(vertices) + np.arange(len(faces))
    split_faces = np.stack([a, middle, c, middle, b, c, a, b, middle], axis=1).reshape(-1, 3)
    return np.vstack([vertices, 0.3 * vertices[a] + 0.7 * vertices[b]]), split_faces


def rotate_obliquely(vertices):
    """Apply a fixed rotation, after which no coordinate is exact in float32."""
    return vertices @ np.array([[2, -1, 2], [2, 2, -1], [-1, 2, 2]]) / 3


@np.errstate(all="ignore")
def intersect_all_faces(mesh, origins, directions):
    """Return the distance (rays, faces) of each hit or inf, by Möller-Trumbore in float64."""
    a, b, c = mesh.vertices[mesh.faces].swapaxes(0, 1)
    directions = np.asarray(directions, float)[:, None]
    directions = directions / np.linalg.norm(directions, axis=2, keepdims=True)
    offsets = np.asarray(origins, float)[:, None] - a
    p, q = np.cross(directions, c - a), np.cross(offsets, b - a)
    pairs = (offsets, p), (directions, q), (c - a, q)
    u, v, distances = np.array([np.vecdot(*pair) for pair in pairs]) / np.vecdot(b - a, p)
    return np.where((u >= 0) & (v >= 0) & (u + v <= 1) & (distances > 0), distances, np.inf)


def build_mitsuba_scene(mi, vertices, faces):
    """Return a scene of one mesh, with its tree built, in the current variant of Mitsuba."""
    tensors = mi.TensorXu(faces.astype(np.uint32)), mi.TensorXf(vertices.astype(np.float32))
    return mi.load_dict({"type": "scene", "mesh": mi.Mesh("mesh", *tensors, face_normals=True)})


def build_bounce_walk(mesh, bounce_count):
    """Return `start` and `step` of diffuse bounces inside a mesh that winds outwards.

    The tally `hits` counts each face's hits, and `lost` the rays that miss or come from outside.
    """

    def start(p, rng):
        source = rng.sample(gs.UniformSurface(mesh))
        p.point, p.face, p.normal = source.point, source.face, -source.normal

    def step(p, rng, tallies):
        direction = rng.sample(gs.CosineHemisphere(axis=p.normal))
        hit = mesh.intersect(p.point, direction, exclude=p.face)
        is_lost = ~hit.found | hit.front
        tallies.lost.add(1, where=is_lost)
        p.stop(is_lost)
        tallies.hits.add(1, at=hit.face)
        p.point, p.face, p.normal = hit.point, hit.face, hit.normal
        p.stop(p.step_index == bounce_count - 1)

    return start, step


def simulate_bounces(sampler, mesh, walk_count, bounce_count, **options):
    tallies = {"hits": gs.Tally(mesh.face_count), "lost": gs.Tally()}
    return sampler.simulate_walks(
        *build_bounce_walk(mesh, bounce_count),
        walk_count,
        tallies=tallies,
        progress=False,
        **options,
    )


def count_lost_walks(result):
    return round(result["lost"].value * result.n)
