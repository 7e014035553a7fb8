"""Pictures. Each function draws on the axes given, or on new ones, and returns them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import count_of, is_sparse, to_host
from gpuprox._inputs.door import Data, read_data
from gpuprox._messages import optional
from gpuprox._types import Array
from gpuprox.association._mic import mine
from gpuprox.pairwise import pdist

_MAX_NAMED_TICKS = 60  # more would overlap
_MAX_NUMBERED_TICKS = 10
_MAX_TICKS_IN_SMALL_FONT = 25  # more need a smaller one
_MAX_CLUSTERED_COLUMNS = 512  # a sample of this many orders the rows about as well as all of them
_AS_TEXT = {"parse_math": False, "usetex": False}  # a name may hold "$" or "_"


def _axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    return optional("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]


def _cluster_order(matrix: np.ndarray) -> np.ndarray:
    """An order that puts similar rows together, whether they hold distances or similarities."""
    hierarchy = optional("scipy.cluster.hierarchy", "plot")
    if len(matrix) == 1:
        return np.arange(1)
    step = math.ceil(matrix.shape[1] / _MAX_CLUSTERED_COLUMNS)
    rows = np.nan_to_num(matrix[:, ::step], posinf=0, neginf=0)
    return hierarchy.leaves_list(hierarchy.linkage(pdist(rows, dtype=float), "average"))


def _display_orders(matrix: np.ndarray, cluster: bool) -> tuple[np.ndarray, np.ndarray]:
    """Of the rows and of the columns."""
    row_count, column_count = matrix.shape
    if not cluster:
        return np.arange(row_count), np.arange(column_count)
    row_order = _cluster_order(matrix)
    return row_order, row_order if row_count == column_count else _cluster_order(matrix.T)


def _downsampled(matrix: np.ndarray, row_order: np.ndarray, column_order: np.ndarray, max_size: int) -> np.ndarray:
    """The mean of the finite values in each tile. Only one block of rows is copied at a time."""
    column_starts = np.linspace(0, len(column_order), min(max_size, len(column_order)), endpoint=False).astype(int)
    image_rows = []
    for row_indices in np.array_split(row_order, min(max_size, len(row_order))):
        block = matrix[row_indices][:, column_order]
        is_finite = np.isfinite(block)
        totals = np.add.reduceat(np.where(is_finite, block, 0).sum(axis=0, dtype=float), column_starts)
        counts = np.add.reduceat(is_finite.sum(axis=0), column_starts)
        image_rows.append(np.where(counts > 0, totals / counts.clip(1), np.nan))
    return np.array(image_rows)


def _axis_names(data: Data, matrix: np.ndarray, labels: Sequence[Any] | None) -> tuple[Any, Any]:
    """The names of the rows and of the columns. Either may be None."""
    is_square = matrix.shape[0] == matrix.shape[1]
    column_names = data.names if data.schema else None
    if labels is not None:
        return labels, labels if is_square else column_names
    if column_names is None:
        return None, None
    if hasattr(data.table, "index"):
        return data.table.index, column_names
    is_symmetric = is_square and np.allclose(matrix, matrix.T, equal_nan=True)
    return column_names if is_symmetric else None, column_names


def _colour_options(image: np.ndarray) -> dict[str, Any]:
    """Signed values get a diverging colour map that is white at 0."""
    if not (image < 0).any():
        return {}
    limit = np.nanmax(abs(image))
    return {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}


def _set_ticks(axis: Any, names: Any, order: np.ndarray, rotation: int) -> None:
    max_ticks = _MAX_NUMBERED_TICKS if names is None else _MAX_NAMED_TICKS
    names = range(len(order)) if names is None else list(names)
    ticks = np.arange(0, len(order), math.ceil(len(order) / max_ticks))
    font_size = "small" if len(ticks) <= _MAX_TICKS_IN_SMALL_FONT else "xx-small"
    axis.set_ticks(ticks, [str(names[k]) for k in order[ticks]], rotation=rotation, fontsize=font_size, **_AS_TEXT)


@on_data_device
def heatmap(
    P: Array, ax: Any = None, *, labels: Sequence[Any] | None = None, cluster: bool = False, max_size: int = 1000
) -> Any:
    """A matrix of proximities, labelled by `labels` or by a table's names.

    `cluster` puts similar rows together. Beyond `max_size` a side, blocks of entries are averaged.

    >>> heatmap(gp.cdist([[0], [9], [1]]), labels="abc", cluster=True).get_xticklabels()[0].get_text()
    'b'
    """
    max_size = count_of(max_size, "max_size")
    data = read_data(P, "P")
    shape = tuple(data.array.shape[1:] if data.is_vector else data.array.shape)
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"P must be a matrix with some entries, got shape {shape}")
    row_count, column_count = shape
    if labels is not None and len(labels) != row_count:
        raise ValueError(f"labels must name each of {row_count} rows, got {len(labels)}")
    matrix = to_host(data.array.toarray() if is_sparse(data.array) else data.array)
    row_order, column_order = _display_orders(matrix, cluster)
    image = _downsampled(matrix, row_order, column_order, max_size)

    ax = _axes(ax)
    extent = -0.5, column_count - 0.5, row_count - 0.5, -0.5
    aspect = "equal" if row_count == column_count else "auto"
    drawn = ax.imshow(image, extent=extent, aspect=aspect, interpolation="nearest", **_colour_options(image))
    ax.figure.colorbar(drawn, ax=ax)
    row_names, column_names = _axis_names(data, matrix, labels)
    _set_ticks(ax.xaxis, column_names, column_order, rotation=90)
    _set_ticks(ax.yaxis, row_names, row_order, rotation=0)
    return ax


@on_data_device
def mic_grid(x: Array, y: Array, ax: Any = None, **options: Any) -> Any:
    """A scatter plot of two variables under the grid that gives their MIC. It takes the options of `mine`.

    >>> x = np.linspace(-1, 1, 99)
    >>> mic_grid(x, x**3).get_title()
    'MIC 1.00'
    """
    x_data = read_data(x, "x", vector="column")
    y_data = read_data(y, "y", vector="column")
    if not (x_data.is_vector and y_data.is_vector) or is_sparse(x_data.array) or is_sparse(y_data.array):
        raise ValueError("x and y must be dense vectors")
    result = mine(x, y, **options)
    ax = _axes(ax)
    ax.scatter(to_host(x_data.array)[:, 0], to_host(y_data.array)[:, 0], s=8, alpha=0.6, linewidths=0)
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
    shares = to_host(pca.explained_variance_ratio_)
    ax = _axes(ax)
    component_numbers = np.arange(1, len(shares) + 1)
    ax.bar(component_numbers, shares, label="each")
    ax.plot(component_numbers, shares.cumsum(), color="C1", marker=".", label="total")
    ax.set(xlabel="component", ylabel="share of the variance", ylim=(0, 1.02))
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.legend()
    return ax
