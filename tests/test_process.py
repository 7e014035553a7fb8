"""The limits of the process, and what it shares with others."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import gpuprox as gp
from gpuprox._inputs import process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")


def run(code, **variables):
    program = "import os, threading, time, numpy as np, psutil, gpuprox as gp\n" + textwrap.dedent(code)
    root = Path(gp.__file__).parents[1]
    subprocess.run([sys.executable, "-c", program], env=os.environ | variables, cwd=root, timeout=200, check=True)


def test_omp_num_threads():
    run("gp.cdist(np.ones((3000, 30))); assert threading.active_count() == 1", OMP_NUM_THREADS="1")


def test_affinity(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {3})
    assert process.usable_cores() == 1


@pytest.mark.parametrize("version", process._MEMORY_CGROUPS)
def test_a_containers_memory(version, tmp_path, monkeypatch):
    controller, _, limit_file, use_file, cached_entry = version
    (tmp_path / limit_file).write_text("900000000\n")
    (tmp_path / use_file).write_text("850000000\n")
    (tmp_path / "memory.stat").write_text(f"anon 800000000\n{cached_entry} 50000000\n")
    monkeypatch.setattr(process, "_MEMORY_CGROUPS", [(controller, str(tmp_path), *version[2:])])
    assert process.free_host_bytes() == 100_000_000
    with pytest.raises(MemoryError, match="knn"):
        gp.cdist(np.ones((5000, 2)))


def test_a_limit_on_the_address_space():
    run("""
        import pytest
        gp.cdist(np.ones((2, 2)))
        psutil.Process().rlimit(psutil.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29,) * 2)
        with pytest.raises(MemoryError, match="knn"):
            gp.cdist(np.ones((12000, 2)))
    """)


def test_fork_during_compilation_and_a_damaged_cache(tmp_path):
    code = """
        import signal
        rows = np.arange(60.0).reshape(30, 2)
        compiling = threading.Thread(target=gp.mic, args=(rows,))
        compiling.start()
        time.sleep(1)
        if not os.fork():
            signal.alarm(120)
            os._exit(int(gp.mic(rows)[0, 1] < 0.99))
        assert os.wait()[1] == 0
    """
    run(code, NUMBA_CACHE_DIR=str(tmp_path))
    cached = list(tmp_path.rglob("*.nb[ic]"))
    assert cached
    for path in cached:
        path.write_bytes(b"")
    run("assert gp.mic(np.arange(30), np.arange(30)) > 0.99", NUMBA_CACHE_DIR=str(tmp_path))


def test_discarded_measures_are_freed():
    run("""
        def resident_after(caps):
            for cap in caps:
                gp.pdist(np.ones((3, 3)), gp.Measure("capped", lambda xp, a, b: xp.minimum(abs(a - b), cap)))
            return psutil.Process().memory_info().rss

        before = resident_after(range(2, 6))
        assert resident_after(range(6, 56)) - before < 20 * 2**20
    """)
