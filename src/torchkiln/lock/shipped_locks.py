"""Solving the two locks that ship with torchkiln: its toolchain and its base."""

import yaml

from torchkiln.conda.channels import Channels, virtual_packages
from torchkiln.conda.first_use import GLIBC, own_spec
from torchkiln.lock.model import CONDA_FILE
from torchkiln.lock.solve.conda_problem import CondaProblem
from torchkiln.project.model import Project
from torchkiln.spec.model import Address
from torchkiln.spec.rewrite import COMMUNITY
from torchkiln.system.assets import CONTAINERS
from torchkiln.system.files import write_atomic
from torchkiln.system.text import Origin


def refresh_pins(project: Project) -> None:
    """Solve them for the project's platform."""
    for name, glibc in GLIBC.items():
        dependencies = yaml.safe_load(own_spec(name, project.platform))["dependencies"]
        channels = Channels(project, [Address("channel", COMMUNITY, Origin(""))])
        text = CondaProblem(project, channels, dependencies, virtual_packages(project.platform, glibc, None)).solve()
        write_atomic(CONTAINERS / project.platform.suffixed(name) / CONDA_FILE, text)
