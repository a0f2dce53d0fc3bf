"""`Mesh.intersect` against brute force and Mitsuba, and its watertightness."""

import gc
import weakref

import numpy as np
import pytest

import gpusample as gs
from gpusample.backends.registry import open_backend
from gpusample.compiler import loop_evaluation
from gpusample.compiler.ops import Op
from gpusample.meshes import bvh
from gpusample.meshes.mesh import get_surface
from gpusample.meshes.slivers import find_proxies
from gpusample.meshes.splitting import build_face_boxes
from tests.support import offline, rays, sass
from tests.support.exported_kernels import build_caller_source
from tests.support.helpers import assert_within, draw, get_epsilon, import_or_skip

TORUS = gs.Mesh(*rays.build_torus(400))
SQUARE = gs.Mesh([(0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0)], [(0, 1, 2), (0, 2, 3)])
STAR_VERTICES, STAR_FACES = rays.build_star()
CLOSED_MESHES = {
    "torus": rays.build_torus(400),
    "star": (STAR_VERTICES, STAR_FACES),
    "oblique star": (rays.rotate_obliquely(STAR_VERTICES), STAR_FACES),
    "T-junctions": rays.split_edges(rays.rotate_obliquely(STAR_VERTICES), STAR_FACES),
    "wedge of 3°": rays.build_prism([(0, 0), (1, 0.1), (1, 0.153)]),
}
UP, DOWN = (0, 0, 1), (0, 0, -1)


def draw_rays(count, dtype):
    """Origins lie inside and outside the meshes, and directions have any length."""
    origins, targets = np.random.default_rng(1).normal(size=(2, count, 3)) * [[[1.5]], [[0.5]]]
    return origins.astype(dtype), (targets - origins).astype(dtype)


def intersect_on(device, mesh, origins, directions, **options):
    """Return a hit with host arrays, from the back end of `device`."""
    backend = open_backend(device)
    with backend.use_device():
        hit = mesh.intersect(backend.asarray(origins), backend.asarray(directions), **options)
    assert isinstance(hit.face, backend.xp.ndarray)
    return type(hit)(**{name: gs.asnumpy(x) for name, x in vars(hit).items()})


def assert_equals_brute_force(hit, mesh, origins, directions):
    distances = rays.intersect_all_faces(mesh, origins, directions)
    distance = distances.min(axis=1)
    found = distance < np.inf
    face = np.where(found, distances.argmin(axis=1), -1)
    unit = gs.Vec3(directions.astype(float)).normalized().array
    is_front = found & (np.vecdot(mesh.normals[face], unit) < 0)
    normal = mesh.normals[face] * np.where(found, np.where(is_front, 1, -1), np.nan)[:, None]
    point = origins + unit * np.where(found, distance, np.nan)[:, None]
    assert found.any()
    assert hit.distance.dtype == hit.point.dtype == hit.normal.dtype == origins.dtype
    for actual, expected in ((hit.found, found), (hit.face, face), (hit.front, is_front)):
        np.testing.assert_array_equal(actual, expected, strict=True)
    for actual, expected in ((hit.distance, distance), (hit.point, point), (hit.normal, normal)):
        np.testing.assert_allclose(actual, expected, 0, 1000 * get_epsilon(origins.dtype))


def test_hits_equal_brute_force(device, dtype):
    origins, directions = draw_rays(1001, dtype)
    hit = intersect_on(device, TORUS, origins, directions)
    assert_equals_brute_force(hit, TORUS, origins, directions)


@pytest.mark.parametrize("face_count", [1, 4, 5, 17, 300])
def test_overlapping_faces_equal_brute_force(face_count, dtype):
    """Nearly every box contains the ray, which fills the stack."""
    vertices = np.random.default_rng(face_count).normal(size=(3 * face_count, 3))
    mesh = gs.Mesh(vertices, np.arange(len(vertices)).reshape(-1, 3))
    origins, directions = draw_rays(500, dtype)
    assert_equals_brute_force(mesh.intersect(origins, directions), mesh, origins, directions)


def test_long_oblique_faces_are_split_and_equal_brute_force(dtype):
    angles = np.linspace(0, 2 * np.pi, 100, endpoint=False)
    vertices, faces = rays.build_prism(np.stack([np.cos(angles), np.sin(angles)], axis=1), 3)
    mesh = gs.Mesh(rays.rotate_obliquely(vertices - (0, 0, 1.5)), faces)
    origins, directions = draw_rays(1001, dtype)
    assert_equals_brute_force(mesh.intersect(origins, directions), mesh, origins, directions)
    boxes = build_face_boxes(get_surface(mesh), np.arange(mesh.face_count))
    assert len(boxes.faces) > 5 * mesh.face_count


def test_deepest_tree_fits_the_stack():
    """Each face is half the size of the previous one, and the ray enters all their boxes."""
    sizes = 0.5 ** np.arange(3 * bvh.MAX_DEPTH)
    vertices = (sizes[:, None, None] * [(1, -1, -1), (1, 2, -1), (1, -1, 2)]).reshape(-1, 3)
    mesh = gs.Mesh(vertices, np.arange(len(vertices)).reshape(-1, 3))
    for device in ("numpy", "cpu"):  # NumPy checks the stack's bounds.
        hit = intersect_on(device, mesh, np.array([[0.3, 0, 0], [2, 0, 0]]), -np.eye(3)[[0, 0]])
        assert hit.face.tolist() == [2, 0]
        assert intersect_on(device, mesh, -np.eye(3)[:1], np.eye(3)[:1]).found


def test_hits_agree_with_mitsuba():
    mi = import_or_skip("mitsuba")
    mi.set_variant("scalar_rgb")
    scene = rays.build_mitsuba_scene(mi, TORUS.vertices, TORUS.faces)
    origins, directions = draw_rays(500, np.float32)
    directions = gs.Vec3(directions).normalized().array
    expected = [
        scene.ray_intersect(mi.Ray3f(*ray)) for ray in zip(origins, directions, strict=True)
    ]
    hit = TORUS.intersect(origins, directions)
    assert hit.face.tolist() == [x.prim_index if x.is_valid() else -1 for x in expected]
    np.testing.assert_allclose(hit.distance, [x.t for x in expected], 0, 1e-4)


def test_results_do_not_depend_on_the_other_rays(dtype):
    origins, directions = draw_rays(1000, dtype)
    order = np.random.default_rng(2).permutation(1000)[:333]
    whole, part = (TORUS.intersect(origins[x], directions[x]) for x in (slice(None), order))
    for name, values in vars(part).items():
        np.testing.assert_array_equal(values, getattr(whole, name)[order], name)


def test_one_ray_and_broadcasting():
    hit = SQUARE.intersect((0.75, 0.25, 2), (0, 0, -5))
    assert (hit.found, hit.distance, hit.face, hit.front) == (True, 2, 0, True)
    assert (tuple(hit.point), tuple(hit.normal)) == ((0.75, 0.25, 0), UP)
    limits = np.array([[2], [1.999], [-1]])
    hit = SQUARE.intersect([(0.25, 0.75, -2), (2, 2, -2)], UP, max_distance=limits)
    assert hit.face.tolist() == [[1, -1], [-1, -1], [-1, -1]]
    assert hit.normal.shape == (3, 2, 3)
    assert SQUARE.intersect(np.empty((0, 3)), UP).face.shape == (0,)


def test_ties_go_to_the_lower_face(dtype):
    grid = np.indices((9, 9)).reshape(2, -1).T / 8
    cells = (9 * np.arange(8)[:, None] + np.arange(8)).reshape(-1, 1, 1)
    faces = np.random.default_rng(1).permutation(
        (cells + np.array([(0, 9, 10), (0, 10, 1)])).reshape(-1, 3)
    )
    mesh = gs.Mesh(np.pad(grid, ((0, 0), (0, 1))), faces)
    origins = np.pad(np.indices((17, 17)).reshape(2, -1).T / 16, ((0, 0), (0, 1))) + UP
    origins, directions = origins.astype(dtype), np.tile(DOWN, (len(origins), 1)).astype(dtype)
    assert_equals_brute_force(mesh.intersect(origins, directions), mesh, origins, directions)


def test_exclude_skips_the_face_and_its_duplicates():
    vertices = np.vstack([SQUARE.vertices, SQUARE.vertices + UP])
    mesh = gs.Mesh(vertices, [(0, 1, 2), (2, 1, 0), (4, 5, 6), (0, 0, 1)])
    for height in (-1e-6, -0.5):  # on the face within rounding, and away from it
        hit = mesh.intersect((0.75, 0.25, height), UP, exclude=np.array([-1, 0, 1, 2, 3]))
        assert hit.face.tolist() == [0, 2, 2, 0, 0]
        np.testing.assert_allclose(hit.distance[1], 1 - height, 1e-14)


def test_leaving_a_face_does_not_shorten_distances():
    """The origin is lifted by half a percent of this slab's thickness."""
    slab = gs.Mesh(*rays.build_prism([(-1, -1), (1, -1), (1, 1), (-1, 1)], 2e-4))
    origins = np.array([(0.5, -0.2, 0)] * 2, np.float32)
    hit = slab.intersect(origins, (0.6, 0, 0.8), exclude=0, max_distance=[2.499e-4, 2.501e-4])
    np.testing.assert_allclose(hit.distance, [np.inf, 2.5e-4], 1e-5)
    assert np.isnan([hit.point[0], hit.normal[0]]).all()


def test_histogram_and_chunked_integrand_equal_arrays():
    def find_distance(d):
        return TORUS.intersect((1, 0, 0), d).distance

    def find_distance_on_arrays(d):
        return TORUS.intersect((1, 0, 0), d.array).distance

    def create_sampler(device="cpu"):
        return gs.Sampler(1, device=device)

    expected = find_distance_on_arrays(gs.Vec3(create_sampler().sample(gs.UniformSphere(), 999)))
    histogram = create_sampler().histogram(find_distance, gs.UniformSphere(), 999, bins=[0, 0.5, 3])
    np.testing.assert_allclose(histogram.value * 999, np.histogram(expected, [0, 0.5, 3])[0])
    chunked = create_sampler("cuda").mean(find_distance_on_arrays, gs.UniformSphere(), 999)
    assert (histogram.fused, chunked.fused) == (True, False)
    np.testing.assert_allclose(chunked.value, expected.mean(), 1e-12)


def test_cuda_source_embeds_the_mesh():
    class FaceNormal(gs.DirectionLaw):
        draws = 2

        def transform(self, u):
            return -TORUS.intersect((1, 0, 0), gs.UniformSphere().transform(u)).normal

        def density(self, d):
            return 1 + 0 * d.z

    sampler = gs.Sampler(1, device="cuda")
    arguments = sampler.thread_states(32, 10), sampler.xp.empty((160, 3)), sampler.xp.empty((160,))
    source = build_caller_source(FaceNormal(), np.float64)
    sampler.xp.RawKernel(source, "distribution_run")((1,), (32,), arguments)
    np.testing.assert_allclose(gs.asnumpy(arguments[1]), draw(FaceNormal(), 160), 0, 1e-14)


def test_distant_origin_keeps_its_accuracy():
    direction = np.array([[0.6, 0, -0.8]])
    hit = SQUARE.intersect((0.75, 0.25, 0) - 1e11 * direction, direction)
    np.testing.assert_allclose(hit.point, [(0.75, 0.25, 0)], 0, 1e-4)
    assert abs(hit.point[0, 2]) < 1e-14
    np.testing.assert_allclose(hit.distance, 1e11, 1e-15)


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_origin_at_any_distance_hits_the_near_side(device, dtype):
    """The spacing of floats at these origins grows past the size of the mesh."""
    cube = gs.Mesh(*rays.build_prism([(0, 0), (1, 0), (1, 1), (0, 1)], 1))
    heights = np.geomspace(10, 1e30, 500)
    origins = gs.Vec3(0.7, 0.2, heights).array.astype(dtype)
    hit = intersect_on(device, cube, origins, np.tile(DOWN, (500, 1)).astype(dtype))
    np.testing.assert_allclose(hit.point, [(0.7, 0.2, 1)] * 500, 0, 1e-6)
    np.testing.assert_allclose(hit.distance, heights - 1, 1e-6)


@pytest.mark.parametrize(
    "intersect",
    [
        lambda u: SQUARE.intersect((u, 0.5, 1), DOWN),
        lambda u: SQUARE.intersect(np.array([0, 0.5, 1]), [u, 0, -1]),
        lambda u: SQUARE.intersect((0.7, 0.5, 1), DOWN, max_distance=1 + u),
    ],
)
def test_listed_components_give_vec3_with_and_without_a_trace(intersect):
    fused, chunked = (
        gs.Sampler(1, device="cpu").mean(lambda u: intersect(u).point.x, gs.Uniform(), 99, host=x)
        for x in (False, True)
    )
    assert (fused.fused, chunked.fused) == (True, False)
    np.testing.assert_allclose(chunked.value, fused.value, 1e-12)


def test_origins_on_a_long_face_do_not_move_along_it():
    vertices, faces = rays.build_prism([(0, 0), (1, 0), (1, 2e-4), (0, 2e-4)], 0.01)
    x = np.linspace(0.03, 0.99, 50)
    origins = np.stack([x, 1e-4 * x, 0 * x], axis=1).astype(np.float32)
    hit = gs.Mesh(vertices, faces).intersect(origins, UP, exclude=np.zeros(50))
    np.testing.assert_allclose(hit.point[:, 0], x, 0, 1e-6)


def test_grazing_rays_do_not_hit_a_coplanar_neighbour(dtype):
    mesh, x = gs.Mesh(rays.rotate_obliquely(SQUARE.vertices), SQUARE.faces), np.linspace(0, 1, 999)
    origins = rays.rotate_obliquely(np.stack([x, x, 0 * x], axis=1)).astype(dtype)
    for slope in (1e-5, -1e-5):
        direction = rays.rotate_obliquely(np.array([-1, 1, slope]))
        assert not mesh.intersect(origins, direction, exclude=0).found.any()


def draw_boundary_points(mesh, faces, rng):
    """Return a point of each face. Most lie on an edge or at a vertex."""
    weights = rng.random((len(faces), 3)) * (rng.random((len(faces), 3)) < 0.6)
    weights[~weights.any(axis=1), 0] = 1
    weights /= weights.sum(axis=1, keepdims=True)
    return np.einsum("ij,ijk->ik", weights, mesh.vertices[mesh.faces[faces]])


@pytest.mark.parametrize("name", CLOSED_MESHES)
def test_rays_between_vertices_and_edges_stay_inside(name, dtype):
    mesh, rng = gs.Mesh(*CLOSED_MESHES[name]), np.random.default_rng(1)
    faces, target_faces = rng.choice(np.flatnonzero(mesh.areas > 1e-9), (2, 20_000))
    origins, targets = (draw_boundary_points(mesh, x, rng) for x in (faces, target_faces))
    is_inward = np.vecdot(targets - origins, mesh.normals[faces]) < -1e-5
    faces, origins, targets = faces[is_inward], origins[is_inward], targets[is_inward]
    hit = mesh.intersect(origins.astype(dtype), (targets - origins).astype(dtype), exclude=faces)
    assert hit.found.all()
    assert not hit.front.any()

    # From the middle of a face, the origin does not move, and the ray meets the edge exactly.
    origins = mesh.vertices[mesh.faces[faces]].mean(axis=1).astype(dtype)
    hit = mesh.intersect(origins, (targets - origins).astype(dtype), exclude=faces)
    assert hit.found.all()
    assert not hit.front.any()
    assert (mesh.areas[hit.face] > 1e-9).all()


@pytest.mark.parametrize("name", ["star", "torus"])
def test_float64_rays_do_not_leak_through_junctions_rounded_to_float32(name):
    vertices, faces = rays.split_edges(*CLOSED_MESHES[name])
    mesh, rng = (
        gs.Mesh(np.float32(rays.rotate_obliquely(vertices)), faces),
        np.random.default_rng(1),
    )
    faces, target_faces = rng.choice(np.flatnonzero(mesh.areas > 1e-6), (2, 5000))
    origins, targets = (draw_boundary_points(mesh, x, rng) for x in (faces, target_faces))
    is_inward = np.vecdot(targets - origins, mesh.normals[faces]) < -1e-5
    hit = mesh.intersect(origins, targets - origins + ~is_inward[:, None], exclude=faces)
    assert (hit.found & ~hit.front)[is_inward].all()


def test_thin_slab_in_float32_keeps_its_side_faces():
    """They are slivers, but far taller than the rounding of z near 0."""
    slab = gs.Mesh(
        np.float32([(0, 0, 0), (1, 0, 0), (0.5, 0, 1e-8), (0, 1, 0)]), [(0, 1, 2), (1, 0, 3)]
    )
    assert slab.intersect(np.array([[0.5, -1, 5e-9]]), (0, 1, 0)).face == 0


def test_sliver_is_reported_as_the_neighbour_that_spans_it():
    """Faces 0 and 1 are nested slivers on the long edge of face 2."""
    vertices = [(0, 0, 0), (1, 0, 0), (0.5, 0, 0), (0.2, 0, 0), (0.5, -1, 0), (0.5, 1, 0)]
    faces = [(0, 1, 3), (3, 1, 2), (1, 0, 4), (0, 3, 5), (3, 2, 5), (2, 1, 5)]
    assert find_proxies(get_surface(gs.Mesh(vertices, faces)), 1e-9).faces[:2].tolist() == [2, 2]


def test_ray_in_the_plane_of_a_wall_stays_inside(dtype):
    """The junctions are nested, and the rays meet them from the extension of a wall's plane."""
    mesh, rng = gs.Mesh(*rays.split_edges(*CLOSED_MESHES["T-junctions"])), np.random.default_rng(1)
    faces = rng.choice(np.flatnonzero(mesh.areas > 1e-6), 100_000)
    targets, normals = draw_boundary_points(mesh, faces, rng), mesh.normals[faces]
    center = rays.rotate_obliquely(np.array([0, 0, 0.35]))
    origins = center + rng.normal(0, 0.1, targets.shape)
    origins -= normals * np.vecdot(origins - targets, normals)[:, None]
    is_inside = mesh.intersect(center, origins - center).distance > 1.01 * np.linalg.norm(
        origins - center, axis=1
    )
    origins, directions = (x[is_inside].astype(dtype) for x in (origins, targets - origins))
    hit = mesh.intersect(origins, directions)
    assert hit.found.all()
    assert not hit.front.any()


@pytest.mark.parametrize("name", CLOSED_MESHES)
@pytest.mark.parametrize(("unit", "offset"), [(1e-9, 0), (1e6, 0), (1, 3000), (1e-3, 1e6)])
def test_closed_mesh_loses_no_walk_in_float32(name, unit, offset):
    vertices, faces = CLOSED_MESHES[name]
    mesh = gs.Mesh((vertices + offset) * unit, faces)
    result = rays.simulate_bounces(gs.Sampler(1, device="cpu", dtype="float32"), mesh, 1000, 50)
    assert result.fused
    assert rays.count_lost_walks(result) == 0


def test_bounces_agree_between_devices_and_paths(device):
    def simulate(device, **options):
        sampler = gs.Sampler(1, device=device, dtype="float32")
        return rays.simulate_bounces(sampler, TORUS, 300, 3, **options)

    result = simulate(device)
    assert result.fused == (device != "numpy")
    np.testing.assert_array_equal(result["hits"].value, simulate("cpu", host=True)["hits"].value)


def test_stopped_walks_skip_the_search():
    def start(p, rng):
        p.direction = rng.sample(gs.UniformSphere())

    def step(p, rng, tallies):
        p.stop(p.direction.z > 0)
        tallies.hits.add(SQUARE.intersect((0, 0, 1), p.direction).found)
        p.stop()

    def simulate(sampler):
        return sampler.simulate_walks(start, step, 10**4, tallies={"hits": gs.Tally()})

    assert_within(simulate(gs.Sampler(1, device="cpu"))["hits"], 1 / 24)
    nodes = offline.capture_kernel(simulate)[1].kernel.program.nodes
    (loop,) = (node for node in nodes if node.op is Op.NESTED_LOOP)
    is_live = nodes[nodes[loop.args[0]].args[1]]
    assert nodes[nodes[is_live.args[0]].args[0]].op is Op.STATE  # the walk's status


def test_integrand_with_a_batch_of_origins(device):
    """The square subtends 1/24 of the sphere from above its corner, and 1/6 from its center."""
    origins = gs.Vec3(np.array([(0, 0, 1), (0.5, 0.5, 0.5), (0.5, 0.5, 1e6)]))
    estimate = gs.Sampler(1, device=device, dtype="float32").mean(
        lambda d, origin: SQUARE.intersect(origin, d).found,
        gs.UniformSphere(),
        5000,
        args=(origins,),
    )
    assert estimate.fused == (device != "numpy")
    assert_within(estimate, [1 / 24, 1 / 6, 0])
    assert estimate.stderr[2] > 0  # No ray hit, but one might have.


def test_numpy_device_evaluates_with_numpy(monkeypatch):
    calls, evaluate_loop = [], loop_evaluation.evaluate_loop
    monkeypatch.setattr(
        loop_evaluation, "evaluate_loop", lambda *args: calls.append(1) or evaluate_loop(*args)
    )
    rays.simulate_bounces(gs.Sampler(1, device="numpy"), TORUS, 10, 1)
    assert calls


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("direction", (0, 0, 0), r"direction must be finite and not zero, not \(0.0, 0.0, 0.0\)"),
        ("direction", (0, np.nan, 1), "direction must be finite and not zero, not .*nan.*"),
        ("direction", (0, np.inf, 1), "direction must be finite and not zero, not .*inf.*"),
        ("origin", (np.inf, 0, 0), "origin must be finite.*inf.*"),
        ("origin", (0, 0, np.nan), "origin must be finite.*nan.*"),
        ("max_distance", np.nan, "max_distance must be a number or inf, not nan"),
        *(("exclude", x, f"exclude must be -1 or .* below 2, not {x}") for x in (2.0, -2.0, 0.5)),
    ],
)
def test_invalid_ray_in_an_array_raises(name, value, message):
    arguments = {"origin": np.ones((9, 3)), "direction": np.ones((9, 3))}
    arguments |= {"exclude": np.zeros(9), "max_distance": np.ones(9)}
    arguments[name][7] = value
    with pytest.raises(ValueError, match=f"{message} in row 7"):
        SQUARE.intersect(**arguments)


def intersect_square(u):
    """The ray is zero where u < 0.1, and otherwise hits face 0."""
    return SQUARE.intersect((0.7, 0.2, 1), (0, 0, np.where(u < 0.1, 0, -u)))


#: Each adds 1 to the first bin for a valid ray.
SCORE_ARGUMENTS = {
    "found": lambda hit: {"value": 1, "at": 0, "where": hit.found},
    "index": lambda hit: {"value": 1, "at": hit.face},
    "comparison": lambda hit: {"value": 1, "at": 0, "where": hit.face == 0},
    "arithmetic": lambda hit: {"value": 1, "at": 0, "where": (hit.face + 1) // 2 < 1},
    "selection": lambda hit: {"value": 1, "at": np.where(hit.distance > 9, 1, hit.face)},
    "value": lambda hit: {"value": hit.face + 1, "at": 0},
    "float": lambda hit: {"value": 1 - 0.5 * hit.face, "at": 0},
    "table": lambda hit: {"value": gs.Table([1.0, 2.0])[hit.face], "at": 0},
}


@pytest.mark.parametrize(
    ("device", "name"),
    [("cpu", "found"), ("cpu", "value"), *(("numpy", x) for x in SCORE_ARGUMENTS)],
)
def test_invalid_ray_in_a_step_is_reported_unless_stopped(device, name):
    def start(p, rng, stop_below):
        p.u = rng.random()

    def step(p, rng, tallies, stop_below):
        p.stop(p.u < stop_below)
        arguments = SCORE_ARGUMENTS[name](intersect_square(p.u))
        tallies.hits.add(arguments.pop("value"), **arguments)
        p.stop()

    def simulate(stop_below):
        return gs.Sampler(1, device=device).simulate_walks(
            start, step, 500, tallies={"hits": gs.Tally(2)}, args=(stop_below,)
        )

    assert_within(simulate(0.1)["hits"], [0.9, 0])
    with pytest.raises(ValueError, match=r"walk \d+ failed in step 0.*direction must be finite"):
        simulate(0.0)


def test_invalid_ray_in_an_integrand_raises_one_error_on_every_path():
    def f(u):
        hit = intersect_square(u[0])
        return hit.found, hit.face == 0

    messages = set()
    for device, host in [("cpu", False), ("cpu", True), ("numpy", False)]:
        with pytest.raises(ValueError, match=r"nan at sample.*direction must be finite") as error:
            gs.Sampler(1, device=device).mean(f, gs.UnitCube(1), 500, host=host)
        messages.add(str(error.value))
    assert len(messages) == 1


def test_invalid_ray_among_some_samples_raises():
    def f(u):
        values, is_selected = np.zeros(len(u[0])), np.asarray(u[0]) < 0.5
        values[is_selected] = intersect_square(u[0][is_selected]).found
        return values

    with pytest.raises(ValueError, match="direction must be finite"):
        gs.Sampler(1, device="numpy").mean(f, gs.UnitCube(1), 500)


def test_mesh_beyond_the_range_of_float32_raises():
    mesh = gs.Mesh(SQUARE.vertices * 1e-40, SQUARE.faces)
    assert mesh.intersect((2e-41, 1e-41, 1e-40), DOWN).found
    with pytest.raises(TypeError, match="change its units, or use float64"):
        mesh.intersect(np.ones((2, 3), np.float32), DOWN)


def test_tables_stay_on_the_device_until_the_mesh_is_deleted(emulator):
    mesh, (origins, directions) = gs.Mesh(TORUS), draw_rays(9, np.float32)
    origins, directions = map(open_backend("cuda").asarray, (origins, directions))
    for upload_count in (2, 0):
        emulator.log.clear()
        mesh.intersect(origins, directions)
        assert emulator.log.count(("upload",)) == upload_count
    table = weakref.ref(mesh._intersector.get_packed_mesh(origins.dtype).tree)
    del mesh
    gc.collect()
    assert table() is None


def test_nvrtc_keeps_the_search_in_registers():
    import_or_skip("cupy")
    text = offline.capture_source(lambda s: rays.simulate_bounces(s, TORUS, 9, 9), dtype="float32")
    oldest, compiled = (offline.compile_offline(text, architecture) for architecture in (75, 90))
    assert oldest.spilled_bytes == compiled.spilled_bytes == 0
    wide_loads = [x for x in sass.disassemble(compiled.cubin) if "LDG.E.128" in x.text]
    assert len(wide_loads) >= 7 + 10  # a node and a leaf
