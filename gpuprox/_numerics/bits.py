"""Rows of presence and absence: packed into the words that kernels count, or as zeros and ones."""

from __future__ import annotations

from typing import Any

from gpuprox._types import Array, DType, Namespace, dtype_name


def check_packed(rows: Array, bits: int, argument: str) -> None:
    if dtype_name(rows) != "uint8":
        raise TypeError(f"with bits={bits}, {argument} must hold the uint8 bytes of packbits, got {dtype_name(rows)}")
    if rows.shape[-1] != (size := -(-bits // 8)):
        raise ValueError(f"with bits={bits}, {argument} must have {size} bytes in a row, got {rows.shape[-1]}")


def unpacked(xp: Namespace, rows: Array, bits: int, device: Any) -> Array:
    masks = xp.asarray([128 >> k for k in range(8)], dtype=xp.uint8, device=device)
    return xp.reshape((rows[..., None] & masks) != 0, (*rows.shape[:-1], 8 * rows.shape[-1]))[..., :bits]


def presence(xp: Namespace, rows: Array, dtype: DType) -> Array:
    """1 for a value that is not 0. NaN stays."""
    present = xp.astype(xp.astype(rows, xp.bool), dtype)
    return xp.where(xp.isnan(rows), xp.nan, present) if xp.isdtype(rows.dtype, "real floating") else present


def _padded(xp: Namespace, rows: Array, unit: int) -> Array:
    """A copy in C order, with zeros up to a multiple of `unit` columns."""
    out = xp.zeros((*rows.shape[:-1], -(-rows.shape[-1] // unit) * unit), dtype=rows.dtype)
    out[..., : rows.shape[-1]] = rows
    return out


def packed_words(xp: Namespace, rows: Array, dtype: str, bits: int | None = None) -> Array:
    """For NumPy and CuPy. With `bits`, rows are packed bytes already, and what follows the last bit is cleared."""
    word_bits = xp.iinfo(dtype).bits
    if bits is None:
        present = _padded(xp, rows.astype(bool, copy=False), word_bits)
        return xp.packbits(present.ravel()).view(dtype).reshape(*rows.shape[:-1], present.shape[-1] // word_bits)
    if bits % word_bits or not rows.flags.c_contiguous:
        rows = _padded(xp, rows, word_bits // 8)
        rows[..., (bits - 1) // 8] &= 255 << (-bits % 8) & 255
    return rows.view(dtype)
