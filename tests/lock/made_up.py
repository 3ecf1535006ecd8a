"""Channels, partitions, attempts and outcomes for the tests that need neither a network nor a solver."""

from pathlib import Path
from types import SimpleNamespace

import rattler
from packaging.version import Version

from torchkiln.catalog.flavors import FLAVORS, Variant
from torchkiln.catalog.platforms import DEFAULT_PLATFORM
from torchkiln.catalog.target import Target
from torchkiln.conda.lockfile import CondaPackage
from torchkiln.lock.attempt import PipProblem, Solution
from torchkiln.lock.conflict import Conflict
from torchkiln.lock.model import PipPackage, SpecChoice
from torchkiln.lock.plan import LockPlan
from torchkiln.lock.solve.cutoff import Cutoff
from torchkiln.lock.solve.local_index import Stub
from torchkiln.lock.solve.placement import first_partition
from torchkiln.lock.solve.provided import Provided
from torchkiln.lock.torch.candidates import Candidate, CandidateSet
from torchkiln.net.index import Link
from torchkiln.spec.loader import load_spec
from torchkiln.system.errors import Unsatisfiable
from torchkiln.system.text import Origin

CHANNEL = {
    "python": {"3.11.8": [], "3.11.9": []},
    "numpy": {"1.26.4": ["python"], "2.1.0": ["python"]},
    "sympy": {"1.13.2": ["python"]},
    "six": {"1.16.0": ["python"]},
    "timm": {"1.0": ["python", "pytorch"]},
    "fancy": {"1.0": ["python", "pytorch"]},
    "lammps": {"1.0": ["libtorch"]},
    "ffmpeg": {"6.1": []},
    "mpich": {"4.2": []},
}
EXPORT = "python=3.11.9=h1_0, sympy=1.13.2=py_0, six=1.16.0=py_0, ffmpeg=6.1=h1_0"


def _record(name, version, depends):
    fields = rattler.PackageRecord(name, version, rattler.BuildString("0"), 0, "linux-64", depends=depends)
    filename = f"{name}-{version}-0.conda"
    return rattler.RepoDataRecord(fields, filename, f"file:///c/linux-64/{filename}", "file:///c")


def choice(torch="2.4.1", python="3.11", *, from_conda=False):
    build = "cuda121*" if from_conda else ""
    torch, vision = (
        Candidate(name, Version(version), Variant("cu121"), python, build=build)
        for name, version in (("torch", torch), ("torchvision", "0.19.1"))
    )
    return CandidateSet(torch, (vision,))


def split(folder, conda="", pip="", torch="2.4.1", from_conda=False):
    """The first partition of an environment.yml. Of the conda packages, only sympy has a wheel."""
    (folder / "env.yml").write_text(f"dependencies: [{conda + ', ' if conda else ''}pip: [{pip}]]")
    channels = SimpleNamespace(
        records=lambda names: {n: [_record(n, *each) for each in CHANNEL.get(n, {}).items()] for n in names},
        address_of=lambda name: f"{name}/",
    )
    spec = load_spec(folder, folder / "env.yml")
    return first_partition(spec, choice(torch, from_conda=from_conda), channels, lambda item: item.name == "sympy")


def plan(spec, flavor="cu121", **fields):
    choice = SpecChoice(path="spec")
    return LockPlan(
        name=flavor, folder=Path(), flavor=FLAVORS[flavor], spec=spec, choice=choice, existing=None, **fields
    )


def locked(name, version, *depends):
    return CondaPackage(name, version, "", "", dict.fromkeys(depends, ""), Origin(""))


def provided(name, version):
    return {name: Provided(Stub(name, version), locked(name, version))}


def link(filename, uploaded=None):
    return Link(filename, f"https://example.org/{filename}", uploaded=uploaded)


def solution(packages="", **fields):
    """A solution for Python 3.11 with these pip packages, written as in `a==1 b==2`."""
    pip = tuple(PipPackage(name=name, version=version) for name, version in (p.split("==") for p in packages.split()))
    return Solution(PipProblem(Target(DEFAULT_PLATFORM, "3.11", "2.28"), "3.11.9", Cutoff(None)), pip, **fields)


def conflict(kind, **fields):
    return Conflict(kind, Unsatisfiable("no solution"), **fields)
