"""Counting the cores, and sharing them."""

import io
import os

import psutil
from joblib.externals.loky.backend import context

from voxmesh.runtime.cores import ThreadAllocator, available_cores
from voxmesh.runtime.stage_table import TABLE_BYTES, StageTable


def test_a_containers_cpu_quota_bounds_the_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os.path, "exists", lambda path: path == "/sys/fs/cgroup/cpu.max")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    for quota, cores in [("250000 100000", 3), ("max 100000", 32)]:
        monkeypatch.setattr(context, "open", lambda *_, quota=quota: io.StringIO(quota), raising=False)
        assert available_cores() == cores


def test_a_lone_stage_gets_every_core_and_two_share_them(tmp_path):
    (tmp_path / "board").write_bytes(bytes(TABLE_BYTES))
    threads = []
    with open(tmp_path / "board", "r+b") as board:
        first, second = (ThreadAllocator(8, threads.append, StageTable(board.fileno()), slot) for slot in range(2))
    first.claim()
    second.claim()
    first.rest()
    second.claim()
    assert threads == [8, 4, 8]
