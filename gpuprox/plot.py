"""Pictures. Each function draws on the axes given, or on new ones, and returns them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import count_of, is_sparse
from gpuprox._inputs.door import read_data
from gpuprox._messages import optional
from gpuprox._results import to_host
from gpuprox._types import Array
from gpuprox.association._mic import mine
from gpuprox.association._variables import read_columns
from gpuprox.pairwise import pdist

pyplot = optional("matplotlib.pyplot", "plot")

_MOST_LABELS = 60
_MOST_CLUSTERED_COLUMNS = 512
_AS_TEXT = {"parse_math": False, "usetex": False}


def _axes(ax: Any) -> Any:
    return pyplot.subplots(layout="constrained")[1] if ax is None else ax


def _clustered(matrix: np.ndarray) -> np.ndarray:
    """An order that puts similar rows together, whether they hold distances or similarities."""
    hierarchy = optional("scipy.cluster.hierarchy", "plot")
    rows = np.nan_to_num(matrix[:, :: -(-matrix.shape[1] // _MOST_CLUSTERED_COLUMNS)], posinf=0, neginf=0)
    return (
        hierarchy.leaves_list(hierarchy.linkage(pdist(rows, dtype=float), "average")) if len(rows) > 1 else np.arange(1)
    )


def _downsampled(matrix: np.ndarray, rows: np.ndarray, columns: np.ndarray, most: int) -> np.ndarray:
    """Means of the finite values in blocks, a band of rows at a time."""
    starts = np.linspace(0, len(columns), min(most, len(columns)), endpoint=False).astype(int)
    lines = []
    for band in np.array_split(rows, min(most, len(rows))):
        block = matrix[band][:, columns]
        finite = np.isfinite(block)
        total, count = (
            np.add.reduceat(a.sum(axis=0, dtype=float), starts) for a in (np.where(finite, block, 0), finite)
        )
        lines.append(np.where(count > 0, total / count.clip(1), np.nan))
    return np.array(lines)


@on_data_device
def heatmap(
    P: Array, ax: Any = None, *, labels: Sequence[Any] | None = None, cluster: bool = False, max_size: int = 1000
) -> Any:
    """A matrix of proximities, labelled by `labels` or by a table's names.

    `cluster` puts similar rows together. Beyond `max_size` a side, blocks of entries are averaged.

    >>> heatmap(gp.cdist([[0], [9], [1]]), labels="abc", cluster=True).get_xticklabels()[0].get_text()
    'b'
    """
    data = read_data(P, "P")
    array, single, schema = data.array, data.is_vector, data.schema
    if single or array.ndim != 2 or 0 in array.shape:
        raise ValueError(f"P must be a matrix with some entries, got shape {tuple(array.shape[single:])}")
    matrix, square = to_host(array.toarray() if is_sparse(array) else array), array.shape[0] == array.shape[1]
    if labels is not None and len(labels) != len(matrix):
        raise ValueError(f"labels must name each of {len(matrix)} rows, got {len(labels)}")
    across = labels if labels is not None and square else schema.names if schema else None
    down = (
        labels
        if labels is not None
        else getattr(P, "index", across if square and np.allclose(matrix, matrix.T, equal_nan=True) else None)
        if schema
        else None
    )
    rows = _clustered(matrix) if cluster else np.arange(len(matrix))
    columns = rows if square else _clustered(matrix.T) if cluster else np.arange(matrix.shape[1])
    image, ax = _downsampled(matrix, rows, columns, count_of(max_size, "max_size")), _axes(ax)
    reach = np.nanmax(abs(image), initial=0)
    colours = {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach} if (image < 0).any() else {}
    extent = -0.5, len(columns) - 0.5, len(rows) - 0.5, -0.5
    shown = ax.imshow(image, extent=extent, aspect="equal" if square else "auto", interpolation="nearest", **colours)
    ax.figure.colorbar(shown, ax=ax)
    for axis, names, order, turn in ((ax.xaxis, across, columns, 90), (ax.yaxis, down, rows, 0)):
        places = np.arange(0, len(order), -(-len(order) // (_MOST_LABELS if names is not None else 10)))
        names = range(len(order)) if names is None else list(names)
        size = "small" if len(places) <= 25 else "xx-small"
        axis.set_ticks(places, [str(names[k]) for k in order[places]], rotation=turn, fontsize=size, **_AS_TEXT)
    return ax


@on_data_device
def mic_grid(x: Array, y: Array, ax: Any = None, **options: Any) -> Any:
    """A scatter plot of two variables under the grid that gives their MIC. It takes the options of `mine`.

    >>> x = np.linspace(-1, 1, 99)
    >>> mic_grid(x, x**3).get_title()
    'MIC 1.00'
    """
    columns = read_columns(x, "x"), read_columns(y, "y")
    if not all(own.is_vector for own in columns):
        raise ValueError("x and y must be vectors")
    result, ax = mine(x, y, **options), _axes(ax)
    ax.scatter(*(to_host(own.values)[:, 0] for own in columns), s=8, alpha=0.6, linewidths=0)
    for edges, draw in ((result.x_edges, ax.axvline), (result.y_edges, ax.axhline)):
        for edge in () if edges is None else to_host(edges):
            draw(edge, color="C3", linewidth=0.8)
    ax.set_xlabel(str(getattr(x, "name", None) or "x"), **_AS_TEXT)
    ax.set_ylabel(str(getattr(y, "name", None) or "y"), **_AS_TEXT)
    ax.set_title(f"MIC {float(to_host(result.mic)):.2f}")
    return ax


def explained_variance(pca: Any, ax: Any = None) -> Any:
    """Each component's share of the variance, and their running total, for a fitted `PCA` or `TruncatedSVD`.

    >>> from gpuprox.features import PCA
    >>> len(explained_variance(PCA().fit([[0, 0], [2, 1], [1, 3]])).patches)
    2
    """
    if not hasattr(pca, "explained_variance_ratio_"):
        raise ValueError(f"pca must be a fitted PCA or TruncatedSVD, got {pca!r}")
    shares, ax = to_host(pca.explained_variance_ratio_), _axes(ax)
    places = np.arange(1, len(shares) + 1)
    ax.bar(places, shares, label="each")
    ax.plot(places, shares.cumsum(), color="C1", marker=".", label="total")
    ax.set(xlabel="component", ylabel="share of the variance", ylim=(0, 1.02))
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.legend()
    return ax
