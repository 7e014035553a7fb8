"""Rows of presence, as the words that kernels count or as zeros and ones."""

from __future__ import annotations

from typing import Any

from gpuprox._types import Array, DType, Namespace, dtype_name


def check_packed(rows: Array, bits: int, argument: str) -> None:
    if dtype_name(rows) != "uint8":
        raise TypeError(f"with bits={bits}, {argument} must hold the uint8 bytes of packbits, got {dtype_name(rows)}")
    if rows.shape[-1] != (size := -(-bits // 8)):
        raise ValueError(f"with bits={bits}, {argument} must have {size} bytes in a row, got {rows.shape[-1]}")


def unpacked(xp: Namespace, rows: Array, bits: int, device: Any) -> Array:
    places = xp.asarray([128 >> k for k in range(8)], dtype=xp.uint8, device=device)
    return xp.reshape((rows[..., None] & places) != 0, (*rows.shape[:-1], 8 * rows.shape[-1]))[..., :bits]


def presence(xp: Namespace, rows: Array, real: DType) -> Array:
    present = xp.astype(xp.astype(rows, xp.bool), real)
    return xp.where(xp.isnan(rows), xp.nan, present) if xp.isdtype(rows.dtype, "real floating") else present


def _padded(xp: Namespace, rows: Array, unit: int) -> Array:
    """A copy in C order, with zeros up to a multiple of `unit` columns."""
    out = xp.zeros((*rows.shape[:-1], -(-rows.shape[-1] // unit) * unit), dtype=rows.dtype)
    out[..., : rows.shape[-1]] = rows
    return out


def words(xp: Namespace, rows: Array, bits: int | None, word: DType, word_bits: int) -> Array:
    """For NumPy and CuPy. With `bits`, rows are bytes already, and what follows the last bit is cleared."""
    if bits is None:
        flags = _padded(xp, rows.astype(bool, copy=False), word_bits)
        return xp.packbits(flags.ravel()).view(word).reshape(*rows.shape[:-1], flags.shape[-1] // word_bits)
    if bits % word_bits or not rows.flags.c_contiguous:
        rows = _padded(xp, rows, word_bits // 8)
        rows[..., (bits - 1) // 8] &= 255 << (-bits % 8) & 255
    return rows.view(word)
