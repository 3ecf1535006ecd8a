"""Solving the two locks that ship with torchkiln: its toolchain and its base."""

from torchkiln.assets import CONTAINERS
from torchkiln.files import write_atomic
from torchkiln.lock.channels import Channels
from torchkiln.lock.model import CONDA_FILE
from torchkiln.lock.solve.conda_solver import solve_conda, virtual_packages
from torchkiln.project import Project
from torchkiln.spec.loader import load_spec

# The toolchain runs on the host, which may be as old as CentOS 7.
_GLIBC = {"toolchain": "2.17", "base": "2.28"}


def refresh_pins(project: Project) -> None:
    for name, glibc in _GLIBC.items():
        spec = load_spec(CONTAINERS, CONTAINERS / name / "environment.yml")
        channels = Channels(project, spec.of_kind("channel"))
        virtual = virtual_packages(project.platform, glibc, None)
        text = solve_conda(project, channels, list(map(str, spec.conda)), virtual)
        write_atomic(CONTAINERS / name / CONDA_FILE, text)
