"""Counting cores under cgroup quotas."""

import os

import pytest

from memotable._native import cores


@pytest.fixture
def count(tmp_path):
    """Lay out /proc/self and a cgroup mount, and count."""

    def count(membership, root, filesystem, files):
        mount = tmp_path / "cgroup mount"
        for name, text in files.items():
            (mount / name).parent.mkdir(parents=True, exist_ok=True)
            (mount / name).write_text(f"{text}\n")
        escaped = str(mount).replace(" ", r"\040")
        (tmp_path / "cgroup").write_text(f"7:memory:/elsewhere\n{membership}\n")
        (tmp_path / "mountinfo").write_text(
            "20 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
            f"30 20 0:26 {root} {escaped} rw shared:9 - {filesystem} cgroup rw\n"
        )
        return cores.cgroup_cores(tmp_path)

    return count


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a/b/cpu.max": "max 100000"}, None),
        ({"a/b/cpu.max": "250000 100000"}, 3),
        ({"a/b/cpu.max": "1000 100000"}, 1),
        ({"a/b/cpu.max": "800000 100000", "a/cpu.max": "100000 50000"}, 2),
        ({"a/b/cpu.max": "max 100000", "cpu.max": "400000 100000", "c/cpu.max": "1 1"}, 4),
    ],
)
def test_version_2_takes_the_tightest_ancestor(count, files, expected):
    assert count("0::/a/b", "/", "cgroup2", files) == expected


@pytest.mark.parametrize(("quota", "expected"), [(-1, None), (150_000, 2)])
def test_version_1_in_a_container_that_sees_only_its_own_group(count, quota, expected):
    files = {"job/cpu.cfs_quota_us": quota, "job/cpu.cfs_period_us": 100_000}
    assert count("3:cpu,cpuacct:/docker/1f/job", "/docker/1f", "cgroup", files) == expected


def test_without_cgroups_there_is_no_quota(tmp_path):
    assert cores.cgroup_cores(tmp_path) is None


@pytest.mark.parametrize(("quota", "expected"), [(None, 6), (4, 4), (9, 6)])
def test_the_lower_of_the_affinity_and_the_quota_counts(monkeypatch, quota, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(6)), raising=False)
    monkeypatch.setattr(cores, "cgroup_cores", lambda: quota)
    monkeypatch.setattr(cores, "_limit", 0)
    assert cores.usable_cores() == expected
