import os

import pytest

from torchkiln.system.limits import usable_cores

V2, V1 = "0::/job/step\n", "4:cpu,cpuacct:/job\n3:memory:/job\n"


@pytest.mark.parametrize(
    ("environ", "files", "cores"),
    [
        ({}, {}, 4),
        ({"SLURM_CPUS_ON_NODE": "32"}, {}, 32),
        ({"SLURM_CPUS_ON_NODE": "32", "SLURM_MEM_PER_NODE": "2048"}, {}, 5),
        ({}, {"": V2, "job/cpu.max": "150000 100000", "job/step/cpu.max": "max 100000"}, 2),
        ({}, {"": V2, "job/step/memory.max": str(100 << 20)}, 1),
        ({}, {"": V1, "cpu,cpuacct/job/cpu.cfs_quota_us": "300", "cpu,cpuacct/job/cpu.cfs_period_us": "100"}, 3),
    ],
)
def test_the_cores_that_a_build_takes(user, monkeypatch, environ, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128))
    for name, text in files.items():
        user.write(f"sys/fs/cgroup/{name}" if name else "proc/self/cgroup", text)
    assert usable_cores(environ, user.folder) == cores
