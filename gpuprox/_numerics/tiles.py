"""The walk over a matrix, a tile at a time. A tile is a block of rows by a block of columns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import NamedTuple

from array_api_compat import is_writeable_array

from gpuprox._backends.base import Backend
from gpuprox._ranges import Block
from gpuprox._types import Array


class Tile(NamedTuple):
    rows: Block
    columns: Block
    is_diagonal: bool = False  # its rows and its columns stand for the same items
    is_mirrored: bool = False  # it lies above the diagonal, and stands for its mirror image too

    @property
    def size(self) -> int:
        return (self.rows[1] - self.rows[0]) * (self.columns[1] - self.columns[0])


class FilledTile(NamedTuple):
    """A tile and its values, which may have leading axes. `mirror` is needed only if it is not their transpose."""

    tile: Tile
    values: Array
    mirror: Array | None = None

    def mirror_image(self) -> Array:
        return self.values.mT if self.mirror is None else self.mirror


def tiles_of(row_blocks: Sequence[Block], column_blocks: Sequence[Block], upper_only: bool) -> Iterator[Tile]:
    """Row by row. With `upper_only`, each row starts at a square tile on the diagonal."""
    for rows in row_blocks:
        if not upper_only:
            yield from (Tile(rows, columns) for columns in column_blocks)
            continue
        yield Tile(rows, rows, is_diagonal=True)
        diagonal_stop = rows[1]
        for start, stop in column_blocks:
            if stop > diagonal_stop:
                yield Tile(rows, (max(start, diagonal_stop), stop), is_mirrored=True)


def assemble(backend: Backend, shape: tuple[int, int], filled: Iterable[FilledTile]) -> Array:
    """The whole matrix, from its tiles in the order of `tiles_of`. If it can be written to, one is held at a time."""
    filled = iter(filled)
    first = next(filled)
    if first.tile.size == shape[0] * shape[1]:
        return first.values
    if backend.needs_gradients or not is_writeable_array(first.values):
        return _concatenated(backend, [first, *filled])
    out = backend.xp.empty((*first.values.shape[:-2], *shape), dtype=first.values.dtype, device=backend.device)
    for one in chain([first], filled):
        rows = slice(*one.tile.rows)
        columns = slice(*one.tile.columns)
        out[..., rows, columns] = one.values
        if one.tile.is_mirrored:
            out[..., columns, rows] = one.mirror_image()
    return out


def _concatenated(backend: Backend, filled: list[FilledTile]) -> Array:
    matrix = _zeros_elsewhere(backend, filled)
    if not filled[0].tile.is_diagonal:
        return matrix
    images = [one._replace(values=one.mirror_image().mT) if one.tile.is_mirrored else one for one in filled]
    images = [one._replace(values=one.values.mT) if one.tile.is_diagonal else one for one in images]
    places = backend.arange(matrix.shape[-1])
    return backend.xp.where(places[:, None] <= places, matrix, _zeros_elsewhere(backend, images).mT)


def _zeros_elsewhere(backend: Backend, filled: list[FilledTile]) -> Array:
    """The matrix of these tiles, with zeros to the left of each row of them."""
    xp = backend.xp
    blocks = []
    for _, group in groupby(filled, lambda one: one.tile.rows):
        row = list(group)
        first = row[0]
        shape = (*first.values.shape[:-1], first.tile.columns[0])
        zeros = xp.zeros(shape, dtype=first.values.dtype, device=backend.device)
        blocks.append(xp.concat([zeros, *(one.values for one in row)], axis=-1))
    return xp.concat(blocks, axis=-2)
