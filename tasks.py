"""torchkiln's commands, and those for working on torchkiln itself. `invoke --list` shows them."""

import sys
from pathlib import Path

from invoke import Collection

from torchkiln.__main__ import prefer_own_packages, use_utf8

use_utf8()
prefer_own_packages()

from torchkiln.catalog.platforms import find_platform
from torchkiln.cli import collection
from torchkiln.cli.command import command, passthrough_args
from torchkiln.cli.program import adopt_invoke
from torchkiln.project.model import Project
from torchkiln.system import process

adopt_invoke()


@command(
    fast="Leave out the tests that solve, build or run something real.",
    thorough="Add the longest tests, and those that need root.",
)
def test(project: Project, fast: bool = False, thorough: bool = False) -> int:
    """Run the tests that need no root. Words after -- go to pytest.

    torchkiln test --fast
    """
    chosen = "not slow and not thorough" if fast else "" if thorough else "not thorough"
    # This is one more than two cores can serve, since many tests wait for Slurm or for a download.
    return _python("pytest", "--numprocesses=3", "--dist=loadgroup", "-m", chosen, *passthrough_args())


@command()
def lint(project: Project) -> int:
    """Run ruff on all code, and strict mypy on the source.

    torchkiln lint
    """
    return max(_python("ruff", "check"), _python("ruff", "format", "--check"), _python("mypy"))


@command(platform="linux-x86_64 or linux-aarch64.")
def pins(project: Project, platform: str = "linux-x86_64") -> None:
    """Solve the locks of the toolchain and the base again.

    torchkiln pins
    """
    from torchkiln.lock.shipped_locks import refresh_pins

    refresh_pins(project.for_platform(find_platform(platform)))


@command(flavor="One whose starter lock is committed.")
def speed(project: Project, flavor: str = "cu121") -> int:
    """Time builds and starts against a hand-written definition file. It needs root.

    torchkiln speed --flavor cpu
    """
    return _python("tests.perf.build_speed", flavor)


def _python(*arguments: str) -> int:
    return process.run_attached([sys.executable, "-m", *arguments], cwd=Path(__file__).parent)


namespace = Collection(*collection.tasks.values(), test, lint, pins, speed)
