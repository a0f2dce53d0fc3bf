import matplotlib.pyplot as plt
import pytest


@pytest.fixture(autouse=True)
def use_offscreen_backend():
    plt.switch_backend("agg")
    yield
    plt.close("all")
