"""A mesh is part of a checkpoint's identity, even where no ray of the probe meets a change."""

import numpy as np
import pytest

import gpusample as gs

VERTICES = np.vstack([np.eye(4, 3), 5 + 1e-6 * np.eye(3)])
FACES = np.array([[0, 1, 2], [0, 1, 3], [4, 5, 6]])
MOVED = np.vstack([VERTICES[:4], VERTICES[4:] + 1])
FLIPPED = np.vstack([FACES[:2], FACES[2, ::-1]])


def run_walks(mesh, path):
    def start(p, rng):
        p.direction = rng.sample(gs.UniformSphere())

    def step(p, rng, tallies):
        tallies.hits.add(1, where=mesh.intersect((0.2, 0.2, 0.2), p.direction).found)
        p.stop()

    sampler = gs.Sampler(1, device="cpu", dtype="float32")
    result = sampler.simulate_walks(start, step, 999, tallies={"hits": gs.Tally()}, checkpoint=path)
    return result["hits"]


def run_integral(mesh, path, faces=None):
    distribution = gs.UniformSurface(mesh, faces)
    return gs.Sampler(1, device="cpu").mean(lambda s: s.point.x, distribution, 999, checkpoint=path)


@pytest.mark.parametrize("run_job", [run_walks, run_integral])
def test_only_an_equal_mesh_resumes(run_job, tmp_path):
    path, mesh = tmp_path / "job", gs.Mesh(VERTICES, FACES)
    expected = run_job(mesh, path).value
    assert not mesh.is_closed  # A cached property must not change the identity.
    for equal in (mesh, gs.Mesh(VERTICES, FACES.astype(np.uint8))):
        assert run_job(equal, path).value == expected
    for other in (gs.Mesh(MOVED, FACES), gs.Mesh(VERTICES, FLIPPED)):
        with pytest.raises(ValueError, match=r"step|distribution"):
            run_job(other, path)


def test_selected_faces_are_part_of_the_identity(tmp_path):
    mesh = gs.Mesh(VERTICES, FACES)
    run_integral(mesh, tmp_path / "job", [0, 1, 2])
    with pytest.raises(ValueError, match="distribution"):
        run_integral(mesh, tmp_path / "job", [0, 1])
