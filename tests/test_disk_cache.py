"""Compiled kernels are kept on disk, and nothing that happens to them there changes a result."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import platformdirs
import pytest

import gpuprox as gp
from gpuprox._backends import disk_cache
from gpuprox._backends.cpu import compiled, target
from gpuprox._backends.cpu.ir import Code


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUPROX_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


@pytest.fixture
def compiles(spy):
    return spy(compiled, "_object_code")


def check_kernel(number=7, processor=None):
    """Build a kernel that stores a number, as a new process would, and run it."""
    code = Code(processor or target.host(), ["i64"])
    code.pointers[0][0] = code.index(number)
    kernel, out = compiled.Compiled(code), np.zeros(1, np.int64)
    kernel.run(out.ctypes.data)
    assert out[0] == number


def test_a_second_process_compiles_nothing(folder):
    """These calls reach the functions that kernels share, which lie at other addresses in each process."""
    script = """
import sys, numpy as np, gpuprox as gp
from gpuprox._backends.cpu import compiled
if sys.argv[1] == "again":
    compiled._object_code = None
x = np.random.default_rng(0).random((20_000, 2), "float32")
print(gp.cdist(x[:99], "cosine").sum(), gp.radius_neighbors(x, radius=0.004).indices[::99].sum())
"""
    first, again = (
        subprocess.run(
            [sys.executable, "-c", script, turn],
            cwd=Path(gp.__file__).parents[1],
            env=os.environ | {"PYTHONHASHSEED": seed},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
        ).stdout
        for turn, seed in (("first", "1"), ("again", "2"))
    )
    assert first == again != b""


def test_the_key_holds_the_code_the_processor_and_the_compiler(folder, compiles, monkeypatch):
    check_kernel()
    check_kernel()
    assert len(compiles) == 1
    check_kernel(8)
    check_kernel(processor=target.Target(target.host().cpu, "-aes"))
    monkeypatch.setattr(compiled.binding, "llvm_version_info", (99, 0, 0))
    check_kernel()
    assert len(compiles) == len(list(folder.iterdir())) == 4


@pytest.mark.parametrize("damage", ["empty", "cut short", "one bit", "another kernel"])
def test_a_damaged_file_is_replaced(damage, folder, compiles):
    check_kernel(7)
    (path,) = folder.iterdir()
    check_kernel(8)
    (other,) = set(folder.iterdir()) - {path}
    content = path.read_bytes()
    damaged = {
        "empty": b"",
        "cut short": content[:-40],
        "one bit": content[:100] + bytes([content[100] ^ 1]) + content[101:],
        "another kernel": other.read_bytes(),
    }
    path.write_bytes(damaged[damage])
    check_kernel(7)
    assert len(compiles) == 3 and path.read_bytes() == content


def test_a_read_only_cache_is_still_read(folder, compiles, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    check_kernel(7)
    monkeypatch.setattr(os, "utime", refuse)  # permissions would not stop root
    monkeypatch.setattr(os, "open", refuse)
    check_kernel(7)
    check_kernel(8)
    assert len(compiles) == 2 and len(list(folder.iterdir())) == 1


def test_a_failed_write_leaves_nothing(folder, monkeypatch):
    def refuse(*_):
        raise PermissionError  # as Windows does while another process reads the file

    monkeypatch.setattr(os, "replace", refuse)
    check_kernel()
    assert list(folder.iterdir()) == []


def test_a_folder_that_cannot_be_made(folder):
    folder.write_text("a file")
    check_kernel()


def test_the_default_folder_is_the_platform_s_own(tmp_path, monkeypatch):
    monkeypatch.delenv("GPUPROX_CACHE_DIR")
    monkeypatch.setattr(platformdirs, "user_cache_dir", lambda name, **_: str(tmp_path / name))
    check_kernel()
    assert len(list((tmp_path / "gpuprox" / "kernels").iterdir())) == 1


def test_an_empty_setting_turns_it_off(compiles, monkeypatch):
    monkeypatch.setenv("GPUPROX_CACHE_DIR", "")
    check_kernel()
    check_kernel()
    assert len(compiles) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such owners and modes")
def test_code_that_another_user_could_have_written_is_not_run(folder, compiles, monkeypatch):
    check_kernel()
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    check_kernel()
    folder.chmod(0o700)
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    check_kernel()
    assert len(compiles) == 3


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such owners and modes")
def test_a_file_that_others_can_write_is_replaced(folder, compiles):
    check_kernel()
    (path,) = folder.iterdir()
    path.chmod(0o666)
    check_kernel()
    assert len(compiles) == 2 and path.stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(sys.platform != "win32", reason="other systems go by owners and modes")
def test_a_folder_outside_the_user_s_profile_is_not_used(folder, compiles, monkeypatch):
    check_kernel()
    monkeypatch.setenv("USERPROFILE", str(folder.parent / "elsewhere"))
    check_kernel()
    assert len(compiles) == 2


def test_the_least_recently_used_are_evicted(folder, compiles, monkeypatch):
    for number in (1, 2, 3):
        check_kernel(number)
    for path in folder.iterdir():
        os.utime(path, (1e9, 1e9))
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 2.5 * path.stat().st_size)
    for number in (1, 4, 1, 4):
        check_kernel(number)
    assert len(compiles) == 4 and len(list(folder.iterdir())) == 2
