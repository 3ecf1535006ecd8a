import os

import pytest

from torchkiln.cluster.monitor import FUNCTIONS

MONITOR = 'set -euo pipefail; . "$0"; kiln_monitored bash -c "until [ -e asked ]; do sleep 0.1; done; sleep 1; exit 5"'


@pytest.mark.parametrize(
    ("tool", "prints", "mask", "said"),
    [
        ("nvidia-smi", "0, 99, GPU-a\n1, 0, GPU-b", "1", "never used the GPU"),
        ("nvidia-smi", "0, 99, GPU-a\n1, 0, GPU-b", "GPU-a", "99% busy on average"),
        ("nvidia-smi", "0, [N/A], GPU-a", "0", "no GPU could be sampled"),
        ("amd-smi", "gpu,gfx_activity,umc_activity\n0,80,3\n1,0,0", "", "1 of 2 GPUs were never used"),
        ("rocm-smi", "WARNING: low power\ndevice,GPU use (%),GFX Activity\ncard0,0,203885505", "0", "never used the"),
    ],
)
def test_the_summary(user, tool, prints, mask, said):
    user.write(tool, f"#!/bin/sh\necho '{prints}'\ntouch asked\n").chmod(0o755)
    env = {"PATH": f"{user.folder}:{os.defpath}", "CUDA_VISIBLE_DEVICES": mask}
    assert said in user.shell("bash", "-c", MONITOR, FUNCTIONS, code=5, **env).stderr
