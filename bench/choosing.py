"""Draw the picture of `docs/choosing.md`. Run `python -m bench.choosing docs/choosing.png`."""

import sys
from functools import partial

import numpy as np
from matplotlib import pyplot

import gpuprox as gp

ROWS = 1000
SHAPES = {
    "linear": lambda x: x,
    "curved": lambda x: 2 * x**2,
    "periodic": lambda x: np.cos(4 * np.pi * x),
    "pure noise": np.zeros_like,
}
MEASURES = {
    "Pearson": gp.correlation,
    "Spearman": partial(gp.correlation, method="spearman"),
    "Kendall": partial(gp.correlation, method="kendall"),
    "distance": partial(gp.correlation, method="distance"),
    "xi": partial(gp.correlation, method="xi"),
    "MIC": gp.mic,
    "information, nats": partial(gp.mutual_information, base=np.e),
}


def draw(path):
    rng = np.random.default_rng(0)
    figure, axes = pyplot.subplots(
        2, len(SHAPES), figsize=(7.5, 3.1), height_ratios=(1, 2), sharey="row", layout="constrained"
    )
    for (title, shape), (points, bars) in zip(SHAPES.items(), axes.T):
        x = rng.uniform(-1, 1, ROWS)
        y = shape(x) + rng.normal(0, 0.25, ROWS)
        points.scatter(x, y - y.mean(), s=2, linewidths=0)
        points.set_title(title, fontsize="medium")
        points.set_axis_off()
        sizes = [abs(float(measure(x, y))) for measure in MEASURES.values()]
        bars.bar_label(bars.barh(list(MEASURES), sizes), fmt="{:.2f}", padding=2, fontsize="small")
        bars.set(xlim=(0, 1.35), xticks=[])
        bars.tick_params(left=False)
        bars.spines[["top", "right", "bottom"]].set_visible(False)
    axes[1, 0].invert_yaxis()
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    draw(sys.argv[1])
