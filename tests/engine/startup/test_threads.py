"""A container's CPU quota sets the threads."""

from functools import partial

import pytest
import torch

from surefoot import LLM, cgroups
from surefoot.engine.startup import threads

V1 = "3:cpu,cpuacct:/docker/abc\n2:cpuset:/\n0::/"


def write_cgroups(root, membership, files):
    for name, text in {"../../../proc/self/cgroup": membership, **files}.items():
        path = (root / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/app", {"pod/app/cpu.max": "800000 100000", "pod/cpu.max": "250000 100000"}, 3),
        (V1, {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("", {}, None),
    ],
)
def test_the_quota_is_read(tmp_path, membership, files, expected):
    write_cgroups(tmp_path, membership or "1:memory:/", files)
    assert threads.cpu_quota(tmp_path) == expected


@pytest.mark.parametrize(
    ("cores", "options", "environment", "expected"),
    [(2, {}, {}, 2), (64, {}, {}, 4), (2, {"num_threads": 3}, {}, 3), (2, {}, {"OMP_NUM_THREADS": "4"}, 4)],
    ids=["quota", "generous quota", "option", "environment"],
)
def test_the_quota_lowers_only_the_default(tmp_path, monkeypatch, target, cores, options, environment, expected):
    write_cgroups(tmp_path, "0::/", {"cpu.max": f"{cores}00000 100000"})
    monkeypatch.setattr(threads, "cpu_quota", partial(threads.cpu_quota, tmp_path))
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.setenv(name, environment.get(name, ""))
    torch.set_num_threads(4)
    LLM(target, **options)
    assert torch.get_num_threads() == expected


@pytest.mark.parametrize(("quota", "expected"), [(None, 8), (3, 3), (64, 8)])
def test_usable_cores_keep_within_the_quota(monkeypatch, quota, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: quota)
    assert cgroups.num_usable_cores() == expected
