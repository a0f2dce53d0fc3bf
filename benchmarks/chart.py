"""Draw docs/performance.png from the file that `benchmarks.cpu --json` saves."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

from tests.support.offline import CORE_DISTRIBUTIONS

COLORS = {
    "gpusample": "#c8452c",
    "Dr.Jit": "#23466b",
    "Mitsuba": "#4a7bb0",
    "JAX": "#7ea6c9",
    "SciPy": "#8a8a8a",
    "NumPy": "#c4c4c4",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    default_output = Path(__file__).parents[1] / "docs/performance.png"
    parser.add_argument("--output", type=Path, default=default_output, help="the image file")
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    labels = [*CORE_DISTRIBUTIONS, "cos³ by hemisphere", "algebraic"]
    seconds = {
        (row["work"], row["dtype"]): row["seconds"]
        for row in results["core"] + results["integrals"]
    }
    figure, axes = plt.subplots(
        1, 2, figsize=(9, 5.2), sharex=True, sharey=True, layout="constrained"
    )
    for ax, dtype in zip(axes, ("float32", "float64"), strict=True):
        for bar_index, (name, color) in enumerate(COLORS.items()):
            measured_indices = [
                i for i, label in enumerate(labels) if name in seconds[label, dtype]
            ]
            speeds = [10 / seconds[labels[i], dtype][name] for i in measured_indices]
            bars = ax.barh(
                [i + (bar_index - 2.5) / 7 for i in measured_indices],
                speeds,
                1 / 7,
                color=color,
                label=name,
            )
            ax.bar_label(bars, fmt="%.0f", fontsize=7, padding=2)
        ax.set(title=dtype, xlabel="million samples per second", xmargin=0.1)
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].set_yticks(
        range(len(labels)), [x if x in CORE_DISTRIBUTIONS else f"∫ {x}" for x in labels]
    )
    axes[0].invert_yaxis()
    handles = {bars.get_label(): bars for ax in axes for bars in ax.containers if len(bars)}
    axes[1].legend(
        handles=[handles[x] for x in COLORS if x in handles], frameon=False, loc="upper right"
    )
    figure.savefig(options.output, dpi=110)


if __name__ == "__main__":
    main()
