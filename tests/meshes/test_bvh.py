"""The structure, depth and quality of the bounding volume hierarchy."""

import numpy as np
import pytest
import trimesh
from numpy.testing import assert_array_equal

from gpusample.meshes import bvh


def generate_boxes(name, count):
    """Return the lower and upper corners of `count` boxes."""
    rng = np.random.default_rng(1)
    centers, radii = rng.uniform(-0.5, 0.5, (count, 3)), np.full((count, 3), 0.01)
    if name == "slivers":
        radii = np.where(np.arange(3) == rng.integers(3, size=(count, 1)), 0.5, 1e-9)
    elif name == "coincident centroids":
        centers, radii = 0 * centers, rng.uniform(0, 1, (count, 3))
    elif name == "identical":
        centers = 0 * centers
    elif name == "geometric sizes":
        sizes = np.geomspace(1, 1e-60, count)[:, None]
        centers, radii = centers * sizes, radii * sizes
    elif name == "below float32 resolution":
        centers, radii = 0.7 + 1e-10 * centers, 1e-10 * radii
    elif name == "collinear":
        centers, radii = centers * [1, 0, 0], radii * [1, 0, 0]
    return centers - radii, centers + radii


def compute_areas(lower, upper):
    extent = upper - lower
    return np.vecdot(extent, np.roll(extent, 1, axis=-1))


def compute_sweep_cost(lower, upper):
    """Return the total area of the inner nodes of a recursive, unbinned SAH build."""
    if len(lower) <= 4:
        return 0
    candidates, sizes = [], np.arange(1, len(lower))
    for order in np.argsort(lower + upper, axis=0).T:
        left, right = (
            compute_areas(np.minimum.accumulate(lower[x]), np.maximum.accumulate(upper[x]))[:-1]
            for x in (order, order[::-1])
        )
        costs = left * sizes + (right * sizes)[::-1]
        candidates.append((costs.min(), np.split(order, [costs.argmin() + 1])))
    children = min(candidates, key=lambda candidate: candidate[0])[1]
    cost = compute_areas(lower.min(axis=0), upper.max(axis=0))
    return cost + sum(compute_sweep_cost(lower[x], upper[x]) for x in children)


def assert_valid_tree(tree, lower, upper, max_leaf_size):
    assert_array_equal(np.sort(tree.face_order), np.arange(len(lower)))
    is_inner = tree.children[:, 0] >= 0
    assert_array_equal(is_inner, tree.face_count > max_leaf_size)
    left, right = tree.children[is_inner].T
    assert_array_equal(tree.face_start[left], tree.face_start[is_inner])
    assert_array_equal(tree.face_start[right], tree.face_start[left] + tree.face_count[left])
    assert_array_equal(tree.face_count[left] + tree.face_count[right], tree.face_count[is_inner])
    depths = np.repeat(np.arange(tree.depth + 1), np.diff(tree.level_start))
    assert_array_equal(depths[right], depths[is_inner] + 1)
    assert tree.depth <= bvh.MAX_DEPTH
    for node, (start, count) in enumerate(zip(tree.face_start, tree.face_count, strict=True)):
        faces = tree.face_order[start : start + count]
        assert (tree.lower[node] == lower[faces].min(axis=0)).all()
        assert (tree.upper[node] == upper[faces].max(axis=0)).all()


@pytest.mark.parametrize("count", [1, 2, 5, 1000])
@pytest.mark.parametrize("max_leaf_size", [1, 4])
def test_tree_is_valid(count, max_leaf_size):
    boxes = generate_boxes("uniform", count)
    assert_valid_tree(bvh.build_tree(*boxes, max_leaf_size), *boxes, max_leaf_size)


@pytest.mark.parametrize(
    "name",
    [
        "slivers",
        "coincident centroids",
        "identical",
        "geometric sizes",
        "below float32 resolution",
        "collinear",
    ],
)
def test_adversarial_input_takes_n_log_n_work(name):
    boxes = generate_boxes(name, 4096)
    tree = bvh.build_tree(*boxes)
    assert_valid_tree(tree, *boxes, 4)
    assert tree.face_count.sum() < 3 * 4096 * 12


def test_depth_limit_forces_median_splits(monkeypatch):
    boxes = generate_boxes("geometric sizes", 1000)
    assert bvh.build_tree(*boxes).depth > 10
    monkeypatch.setattr(bvh, "MAX_DEPTH", 10)
    assert_valid_tree(bvh.build_tree(*boxes), *boxes, 4)


def test_quality_is_near_that_of_an_exact_sweep():
    parts = [trimesh.creation.torus(0.3, 0.1, 30, 15), trimesh.creation.cylinder(0.02, 1.5, 40)]
    triangles = trimesh.util.concatenate([*parts, trimesh.creation.box((2, 2, 2))]).triangles
    lower, upper = triangles.min(axis=1), triangles.max(axis=1)
    tree = bvh.build_tree(lower, upper)
    cost = compute_areas(tree.lower, tree.upper)[tree.children[:, 0] >= 0].sum()
    assert cost < 1.1 * compute_sweep_cost(lower, upper)
