"""Sums of products of bytes, for screening, in each processor's own instructions. All are exact."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from gpuprox._backends.base import HOST_TUNING
from gpuprox._backends.cpu.ir import Value
from gpuprox._backends.cpu.target import Target

# For each width in bits, the intrinsics that multiply bytes and add them in pairs, and that do so for 16-bit numbers.
_PAIRWISE_INTRINSICS = {
    256: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    512: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}


class ByteProducts(NamedTuple):
    """One way to compute "byte_dot", and what it asks of the bytes."""

    add: Callable[[Value, Value, Value], Value]
    """`add(total, x, y)` adds to each 32-bit lane of `total` the four products of that lane's bytes in x and y."""
    y_byte_offset: int = 128
    max_x_byte: int = 127
    pair_cost: float = HOST_TUNING.screened_pair_cost
    """As in `Tuning`. At 1, screening is no quicker than measuring."""
    min_queries: int = HOST_TUNING.min_screened_queries


def _as_bytes(words: Value) -> Value:
    return words.code.emit("i8", 4 * words.lanes, f"bitcast {words} to <{4 * words.lanes} x i8>")


def _by_vnni(total: Value, x: Value, y: Value) -> Value:
    return total.code.call(f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}", "i32", total.lanes, total, y, x)


def _by_pairs(total: Value, x: Value, y: Value) -> Value:
    of_bytes, of_pairs = _PAIRWISE_INTRINSICS[32 * total.lanes]
    pairs = total.code.call(of_bytes, "i16", 2 * total.lanes, _as_bytes(y), _as_bytes(x))
    return total + total.code.call(of_pairs, "i32", total.lanes, pairs, pairs.like(1))


def _by_sdot(total: Value, x: Value, y: Value) -> Value:
    return total.code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", "i32", 4, total, _as_bytes(y), _as_bytes(x))


def _by_shifts(total: Value, x: Value, y: Value) -> Value:
    for shift in (0, 8, 16, 24):
        total += ((x << (24 - shift)) >> 24) * ((y >> shift) & 255)
    return total


@cache
def byte_products(target: Target) -> ByteProducts:
    is_widest = target.vector_bytes == 64
    if target.has("avx512vnni" if is_widest else "avxvnni"):
        return ByteProducts(_by_vnni)
    if target.has("avx512bw" if is_widest else "avx2"):
        # vpmaddubsw saturates a sum of two products at 16 bits. With this limit, it is at most 2 · 255 · 64 < 2^15.
        # Three instructions in place of one save less on each pair, so it takes more queries to pay for the copies.
        return ByteProducts(_by_pairs, max_x_byte=64, pair_cost=0.6, min_queries=320)
    if target.has("dotprod"):
        return ByteProducts(_by_sdot, y_byte_offset=0)
    return ByteProducts(_by_shifts, pair_cost=1)
