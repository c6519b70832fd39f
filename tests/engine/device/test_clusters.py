"""Control groups, Slurm's tasks and file systems without locks, as files and variables that the tests set up."""

import errno
import fcntl
import math
import os
import threading
from types import SimpleNamespace

import psutil
import pytest
import torch

from endoshot.engine.cli import main
from endoshot.engine.device.machine import MEMORY_SHARE, find_rank, free_memory, usable_cores
from endoshot.loaders.common import cgroups
from endoshot.loaders.common.locks import is_held, try_lock, wait_for_lock
from endoshot.loaders.common.log import diverted
from endoshot.loaders.common.threads import thread_count

GIB = 1 << 30
SLURM_V2 = {
    "own": "0::/job/step/task",
    "job/memory.max": 8 * GIB,
    "job/memory.current": 7 * GIB,
    "job/memory.stat": f"anon {2 * GIB}\nactive_file {4 * GIB}\ninactive_file {GIB}",
    "job/step/memory.max": "max",
    "job/step/cpu.max": "450000 100000",
    "job/step/task/cpu.max": "max 100000",
}
DOCKER_V1 = {  # a container sees its own group at the top
    "own": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/",
    "memory/memory.limit_in_bytes": 8 * GIB,
    "memory/memory.usage_in_bytes": 3 * GIB,
    "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
    "cpu/cpu.cfs_quota_us": 450000,
    "cpu/cpu.cfs_period_us": 100000,
}


@pytest.fixture
def node(tmp_path, monkeypatch):
    """32 cores and 64 GiB. Call it with the files of the control groups."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(32))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB, total=64 * GIB))
    monkeypatch.setattr(cgroups, "GROUPS", tmp_path / "groups")
    monkeypatch.setattr(cgroups, "OWN_GROUPS", tmp_path / "groups/own")

    def limit(files):
        for name, text in files.items():
            (path := tmp_path / "groups" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    return limit


def gibibytes():
    return round(free_memory(torch.device("cpu")) / MEMORY_SHARE / GIB)


@pytest.mark.parametrize("files", [SLURM_V2, DOCKER_V1])
def test_the_tightest_group_counts_and_cached_files_do_not(node, files):
    assert (cgroups.core_quota(), usable_cores(), gibibytes()) == (math.inf, 32, 64)
    node(files)
    assert (usable_cores(), thread_count(), gibibytes()) == (4, 5, 6)


@pytest.mark.parametrize(
    ("place", "bound", "cores", "memory"), [(1, 32, 4, 16), (1, 3, 3, 16), (2, 32, 8, 32)]
)
def test_slurm_s_tasks_share_their_node(node, monkeypatch, place, bound, cores, memory):
    given = {"STEP_NUM_TASKS": 10, "PROCID": 5, "LOCALID": 1, "NODEID": place, "CPUS_ON_NODE": 16}
    for name, value in (given | {"STEP_TASKS_PER_NODE": "4(x2),2"}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(bound))
    assert (find_rank()[:3], usable_cores(), gibibytes()) == ((5, 10, 1), cores, memory)


def test_what_cannot_fit_is_refused_before_decoding(node, tiny, tmp_path, capsys):
    node({"own": "0::/", "memory.max": GIB, "memory.current": 0})
    assert main(tiny.words(tmp_path / "run", "--image-size", 2048)) == 2
    error = capsys.readouterr().err
    assert "does not fit into the free memory of cpu (0.8 GiB" in error and "Decoding" not in error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_is_refused_before_decoding(tiny, tmp_path, monkeypatch, capsys, number):
    def refuse(file, how):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert main(tiny.words(tmp_path / "run")) == 2
    error = capsys.readouterr().err
    assert f"{tmp_path / 'run'}: file locks (flock) do not work" in error and "Decoding" not in error


def test_a_wait_says_for_what_and_outlasts_the_lock_s_file(tmp_path):
    path, lines = tmp_path / "lock", []
    first = try_lock(path)
    assert try_lock(path) is None

    def notify(line):
        lines.append(line)
        threading.Timer(0.1, lambda: (path.unlink(), first.close())).start()

    with diverted(notify), wait_for_lock(path, "pruning"):
        assert is_held(path)
    assert lines == ["Waiting for another process that is pruning"] and not is_held(path)


@pytest.mark.parametrize(
    ("value", "alone", "launched"), [("3", 3, 3), ("4,2", 4, 4), ("1", 1, 32), ("99", 32, 32), ("", 32, 32)]
)
def test_omp_num_threads_limits_the_cores(node, monkeypatch, value, alone, launched):
    node({"own": "0::/"})
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert usable_cores() == alone
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert usable_cores() == launched
