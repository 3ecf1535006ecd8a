"""Programs from conda-forge that only the tests need."""

import os
import subprocess

from torchkiln.net.mirrors import find_mirrors


def certificates():
    """micromamba does not read the usual variables that name a CA bundle."""
    return {"MAMBA_SSL_VERIFY": bundle} if (bundle := find_mirrors(os.environ).ca_bundle) else {}


def conda_create(toolchain, prefix, *packages):
    """Install packages unless an earlier run has, and return the folder of their programs."""
    if not (prefix / "conda-meta/history").exists():
        create = [toolchain / "micromamba", "create", "-qy", "-r", prefix.with_name("mamba"), "-p", prefix]
        channel = ["--override-channels", "-c", "conda-forge"]
        subprocess.run([*create, *channel, *packages], env=os.environ | certificates(), check=True)
    return prefix / "bin"
