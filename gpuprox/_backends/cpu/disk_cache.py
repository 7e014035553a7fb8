"""Machine code kept on disk, so that a new process does not wait for LLVM.

A file holds a digest and then the code. Whatever goes wrong with a file or the folder, the code is compiled again.
"""

from __future__ import annotations

import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

MAX_BYTES = 32 * 2**20  # some thousands of kernels
_DIGEST_BYTES = hashlib.sha256().digest_size
_SUFFIX = ".kernel"
_WRITABLE_BY_OTHERS = 0o022


def load_or_compile(key: str, compile_it: Callable[[], bytes]) -> bytes:
    """`key` must hold everything that the machine code depends on."""
    folder = _folder()
    if folder is None:
        return compile_it()
    path = folder / (hashlib.sha256(key.encode()).hexdigest() + _SUFFIX)
    machine_code = _read(path)
    if machine_code is None:
        machine_code = compile_it()
        with suppress(OSError):
            _write(path, machine_code)
            _evict(folder)
    return machine_code


def _folder() -> Path | None:
    """None if the cache is turned off, cannot be made, or could hold code that another user wrote."""
    parent = os.environ.get("GPUPROX_CACHE_DIR", platformdirs.user_cache_dir("gpuprox", appauthor=False))
    if not parent:
        return None
    folder = Path(parent, "kernels")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    if sys.platform != "win32" and (status.st_uid != os.geteuid() or status.st_mode & _WRITABLE_BY_OTHERS):
        return None
    return folder


def _digest(path: Path, machine_code: bytes) -> bytes:
    """It covers the name too, so that a file is valid only under its own key."""
    return hashlib.sha256(path.name.encode() + machine_code).digest()


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, machine_code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    if digest != _digest(path, machine_code):
        return None
    with suppress(OSError):
        os.utime(path)  # so that it is evicted last
    return machine_code


def _write(path: Path, machine_code: bytes) -> None:
    """Renaming is atomic, so no other process sees half a file. One that is left unfinished is evicted in its turn."""
    handle, unfinished = tempfile.mkstemp(_SUFFIX, "unfinished-", path.parent)
    with open(handle, "wb") as file:
        file.write(_digest(path, machine_code) + machine_code)
    os.replace(unfinished, path)


def _evict(folder: Path) -> None:
    """Delete the least recently used files, until the others fit."""
    with os.scandir(folder) as entries:
        files = [entry for entry in entries if entry.name.endswith(_SUFFIX)]
    total_bytes = 0
    for file in sorted(files, key=lambda file: file.stat().st_mtime, reverse=True):
        total_bytes += file.stat().st_size
        if total_bytes > MAX_BYTES:
            os.unlink(file)
