import os
import threading

import pytest

from evt.build import parallel


@pytest.mark.parametrize(("cores", "gigabytes", "workers"), [(16, 8, 2), (3, 128, 3), (8, 1, 1)])
def test_cores_and_memory_both_bound_the_builds(monkeypatch, cores, gigabytes, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    monkeypatch.setattr(parallel, "_available_memory", lambda: gigabytes * 10**9)
    assert parallel.count_workers() == workers


def test_builds_overlap_and_are_counted(monkeypatch, capsys):
    monkeypatch.setattr(parallel, "count_workers", lambda: 3)
    barrier = threading.Barrier(3, timeout=30)
    parallel.build_each(lambda _: barrier.wait(), "abc", "testing")
    assert "evt: testing: 3 of 3 ready" in capsys.readouterr().err
