"""The values that `plot.paths` displays."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

import gpusample as gs
from gpusample import plot

#: The second walk stops after one step, and the third pauses for one.
POSITIONS = np.array(
    [
        [(0, 0, 0), (1, 2, 3), (4, 5, 6)],
        [(0, 0, 0), (7, 8, 9), (7, 8, 9)],
        [(0, 0, 0), (0, 0, 0), (3, 2, 1)],
    ]
)
PATHS = [POSITIONS[0], POSITIONS[1, :2], POSITIONS[2]]


def list_drawn_paths(ax):
    get_data = "get_data_3d" if ax.name == "3d" else "get_data"
    return [np.transpose(getattr(line, get_data)()).tolist() for line in ax.lines]


def test_three_coordinates_are_drawn_on_3d_axes():
    ax = plot.paths(POSITIONS, view=(np.pi / 6, np.pi / 2))
    assert list_drawn_paths(ax) == [path.tolist() for path in PATHS]
    assert [line.get_markevery() for line in ax.lines] == [[2], [1], [2]]
    assert (ax.elev, ax.azim) == pytest.approx((30, 90))
    assert plot.paths(POSITIONS, ax=ax, color="k") is ax
    assert [line.get_color() for line in ax.lines[3:]] == ["k"] * 3
    ax.figure.canvas.draw()


def test_projection_from_x_equals_the_yz_plane():
    projected = plot.paths(POSITIONS, ax=plt.subplots()[1], view=(0, 0))
    for ax in projected, plot.paths(POSITIONS[..., 1:]):
        assert list_drawn_paths(ax) == [path[:, 1:].tolist() for path in PATHS]
        assert ax.get_aspect() == 1


def test_one_coordinate_is_drawn_against_the_step_index():
    assert list_drawn_paths(plot.paths(POSITIONS[:2, :, :1])) == [
        [[0, 0], [1, 1], [2, 4]],
        [[0, 0], [1, 7]],
    ]


def test_infinite_positions_are_omitted():
    ax = plot.paths([[(0, 0, 0), (1, 1, 1), (np.inf, 1, 1), (np.inf, 1, 1)]])
    ax.figure.canvas.draw()
    assert list_drawn_paths(ax) == [[[0, 0, 0], [1, 1, 1]]]


def test_recorded_walks_of_a_batch_are_subsampled_whole(device):
    def start(p, rng, length):
        p.position = gs.Vec3(0, 0, 0)

    def step(p, rng, tallies, length):
        p.position += length * rng.sample(gs.UniformSphere())
        p.stop(p.step_index == 2)

    sampler, lengths = gs.Sampler(1, device=device), np.array([1.0, 2.0])
    walks = sampler.sample_walks(start, step, 20, args=(lengths,), recorded_steps=5)
    drawn = np.array(list_drawn_paths(plot.paths(walks["position"], max_paths=4)))
    step_lengths = np.linalg.norm(np.diff(drawn, axis=1), axis=-1)
    np.testing.assert_allclose(step_lengths, [[1] * 3] * 2 + [[2] * 3] * 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("positions", "options", "error_type", "message"),
    [
        ({"position": POSITIONS}, {}, TypeError, "positions must be an array"),
        (np.ones((5, 3)), {}, ValueError, r"not \(5, 3\): .*recorded_steps=k"),
        (np.ones((5, 6, 4)), {}, ValueError, r"d = 1, 2 or 3, not \(5, 6, 4\)"),
        (np.ones((0, 6, 3)), {}, ValueError, "positions must hold at least one"),
        (POSITIONS, {"max_paths": 0}, ValueError, "max_paths .* not 0"),
        (POSITIONS, {"color": "bleu"}, ValueError, "color .* 'bleu'"),
        (POSITIONS, {"view": (30, 45)}, ValueError, "view .* radians"),
        (POSITIONS, {"ax": "left"}, TypeError, "ax must be plain 2D axes"),
    ],
)
def test_invalid_input_raises_and_opens_no_figure(positions, options, error_type, message):
    with pytest.raises(error_type, match=message):
        plot.paths(positions, **options)
    assert not plt.get_fignums()
