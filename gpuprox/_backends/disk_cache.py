"""Machine code kept on disk, so that a new process does not wait for LLVM or NVRTC.

A file holds a digest and then the code. Whatever goes wrong with a file or the folder, the code is compiled again.
"""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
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
    with suppress(OSError, RuntimeError):  # the second if the user has no home
        parent = os.environ.get("GPUPROX_CACHE_DIR")
        if parent is None:
            parent = platformdirs.user_cache_dir("gpuprox", appauthor=False)
        if not parent:
            return None
        folder = Path(parent, "kernels").expanduser()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(folder, folder.stat()):
            return folder
    return None


def _is_private(path: Path, status: os.stat_result) -> bool:
    """Whether only this user can write there."""
    if sys.platform == "win32":  # it has no such owners and modes, but it keeps other users out of a profile
        return path.resolve().is_relative_to(Path.home().resolve())
    return status.st_uid == os.geteuid() and not status.st_mode & _WRITABLE_BY_OTHERS


def _digest(path: Path, machine_code: bytes) -> bytes:
    """It covers the name too, so that a file is valid only under its own key."""
    return hashlib.sha256(path.name.encode() + machine_code).digest()


def _read(path: Path) -> bytes | None:
    try:
        with open(path, "rb") as file:
            if not _is_private(path, os.fstat(file.fileno())):  # the folder may not always have been private
                return None
            digest, machine_code = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    if digest != _digest(path, machine_code):
        return None
    with suppress(OSError):
        os.utime(path)  # so that it is evicted last
    return machine_code


def _write(path: Path, machine_code: bytes) -> None:
    """Renaming is atomic, so no other process sees half a file. One that a crash leaves is evicted in its turn."""
    # Not by `tempfile`, which on Windows tries one name after another for hours in a folder that denies writing.
    unfinished = path.with_stem(f"unfinished-{os.urandom(8).hex()}")
    try:
        with open(unfinished, "xb", opener=partial(os.open, mode=0o600)) as file:
            file.write(_digest(path, machine_code) + machine_code)
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


def _evict(folder: Path) -> None:
    """Delete the least recently used files, until the others fit."""
    with os.scandir(folder) as entries:
        files = [entry for entry in entries if entry.name.endswith(_SUFFIX)]
    total_bytes = 0
    for file in sorted(files, key=lambda file: file.stat().st_mtime, reverse=True):
        total_bytes += file.stat().st_size
        if total_bytes > MAX_BYTES:
            os.unlink(file)
