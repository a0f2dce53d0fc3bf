"""`Rayleigh`, against mpmath and Mitsuba."""

import mpmath as mp
import numpy as np
from numpy.testing import assert_allclose

import gpusample as gs
from tests.support.directional import build_probabilities
from tests.support.helpers import draw, get_epsilon, import_or_skip


@mp.workdps(50)
def test_sine_and_cosine_match_cardano(dtype):
    u = np.union1d(build_probabilities(dtype), np.linspace(0, 1, 101, dtype=dtype))
    d = gs.Rayleigh().warp(np.stack([0 * u, u], axis=1))
    cosines = [2 * mp.sinh(mp.asinh(2 - 4 * mp.mpf(x)) / 3) for x in u.tolist()]
    assert_allclose(d[:, 2], np.array(cosines, float), rtol=0, atol=2 * get_epsilon(dtype))
    sines = np.array([mp.sqrt(abs(1 - x * x)) for x in cosines], float)
    assert_allclose(d[:, 0], sines, rtol=4 * get_epsilon(dtype), atol=1e-24)


def test_pdf_matches_mitsuba():
    mi = import_or_skip("mitsuba")
    mi.set_variant("scalar_rgb")
    phase, interaction = mi.load_dict({"type": "rayleigh"}), mi.MediumInteraction3f()
    interaction.wi = mi.Vector3f(0.6, 0, -0.8)
    directions = draw(gs.UniformSphere(), 20)
    expected = [
        phase.eval_pdf(mi.PhaseFunctionContext(None), interaction, d)[1] for d in directions
    ]
    assert_allclose(gs.Rayleigh(axis=(-0.6, 0, 0.8)).pdf(directions), expected, rtol=1e-6)
