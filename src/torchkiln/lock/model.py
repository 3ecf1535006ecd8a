"""A lock: `lock.json`, `conda-lock.yml` and `requirements.txt`, read as one."""

from dataclasses import dataclass
from datetime import date
from difflib import get_close_matches
from typing import Annotated, ClassVar, Literal

from packaging.utils import canonicalize_name
from packaging.version import Version
from pydantic import Field

from torchkiln.catalog.flavors import CONDA_NAMES, Variant
from torchkiln.catalog.platforms import DEFAULT_PLATFORM, Platform, find_platform
from torchkiln.conda.lockfile import CondaPackage
from torchkiln.spec.rules import pypi_name
from torchkiln.system.errors import NotLocked
from torchkiln.system.records import Model, Record

RECORD_FILE = "lock.json"
CONDA_FILE = "conda-lock.yml"
PIP_FILE = "requirements.txt"
NVCC = "cuda-nvcc-impl"
"""This conda package is nvcc without the activation scripts."""


class PipPackage(Model):
    name: str
    version: str
    filename: str = Field(default="", pattern=r"^[^/]*$")
    """This one wheel or archive is installed. A git commit or a folder has none."""
    index: str = ""
    """`pypi`, `pytorch` or the index at this address serves the file."""
    links: str = ""
    """Otherwise this page of links serves it."""
    url: str = ""
    """Otherwise it is at this address, this git commit, or this path from the project's folder."""
    asked: str = ""
    """This is the git address as the spec gives it, with its branch or tag."""
    sha256: str = Field(default="", exclude=True)
    """This and `line` come from requirements.txt, and are not stored in lock.json."""
    line: int = Field(default=0, exclude=True)

    @property
    def from_source(self) -> bool:
        return not self.filename.endswith(".whl")

    @property
    def requirement(self) -> str:
        if self.url.startswith("."):
            return self.url
        return f"{self.name} @ {self.url}" if self.url else f"{self.name}=={self.version}"


class LockedFile(Model):
    """A compiler's conda package, or a build requirement from PyPI."""

    name: str
    version: str
    file: str
    """This is a conda package's address, or a file's name. PyPI serves it, unless `index` or `links` is stored."""
    sha256: str = Field(pattern="^[0-9a-f]{64}$")


class SourceBuild(Model):
    """All that one source package is built with. None of it enters the image."""

    source: str
    """This is the sha256 of the archive, or the hash of the folder or the git address, that was surveyed."""
    cuda: Literal["no", "optional", "required"] = "no"
    cuda_files: int = 0
    uses: tuple[str, ...] = ()
    """It is built against these packages of the lock, such as torch."""
    requires: tuple[LockedFile, ...] = ()
    compilers: tuple[LockedFile, ...] = ()

    @property
    def has_nvcc(self) -> bool:
        return any(package.name == NVCC for package in self.compilers)


class SpecChoice(Model):
    path: str
    extras: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()


class BaseChoice(Model):
    base: str
    build_args: tuple[str, ...]
    """Only the names are kept, since a value may be secret."""


class LockRecord(Record):
    added_later: ClassVar = {
        *("seals", "wider_inputs", "automatic", "as_of_is_preferred"),
        *("builds", "gpu_arch", "nvcc", "needs", "platform", "base"),
        *("further_inputs", "variables", "infer", "inferred", "prebuilt"),
    }

    format: int = 3
    """Format 2 adds `platform`, so a lock of format 1 is for x86_64. Format 3 adds `base` and `variables`."""
    platform: str = DEFAULT_PLATFORM.name
    flavor: str
    variant: str
    source: str
    python: str
    torch: dict[str, str]
    """These are the versions of torch and of the companions that are locked."""
    spec: SpecChoice
    as_of: date | None = None
    glibc: str
    inputs: str
    """This is a hash of all that the lock was made from. The lock is stale when it no longer matches."""
    conda_inputs: str
    """This is the same for the conda side alone, which is kept as it is while this matches."""
    requested: tuple[str, ...]
    """These are the packages that the spec names; a build tries to import them."""
    bases: dict[str, str] = Field(default_factory=dict)
    """This is the digest of each registry image that --base has named."""
    base: BaseChoice | None = None
    """--base last chose this. An image is built on it until --base names another."""
    pip: tuple[PipPackage, ...]
    as_of_is_preferred: bool = False
    """This says whether torchkiln chose `as_of`, which packages may then go beyond."""
    automatic: int = 0
    """This counts the locks that `auto` has made here, up to this one. The highest is the project's own."""
    wider_inputs: str | None = None
    """This is `inputs` for what older locks were not made from, such as a uv.lock, and so are not held to."""
    further_inputs: str = ""
    """This is the spec's `further_digest`. A lock without one is judged by whether it has what those lines ask for."""
    variables: dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], str] = Field(default_factory=dict)
    """The image sets these. In a value, `$NAME` is another variable, and `$$` is a dollar sign."""
    infer: bool = True
    """This is the setting of that name."""
    inferred: tuple[str, ...] = ()
    """These packages were added for the README, the Dockerfile or the code, and are not among the `requested` ones."""
    prebuilt: dict[str, str] = Field(default_factory=dict)
    """Each of these packages has a published build in place of its source. The setting named here gave the server."""
    builds: dict[str, SourceBuild] = Field(default_factory=dict)
    """Each package that comes as source has one, unless the lock is from before they were recorded."""
    needs: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """Each pip package that depends on others has their names here."""
    gpu_arch: tuple[str, ...] = ()
    """--gpu-arch last chose these."""
    nvcc: bool = False
    """This is the setting of that name."""
    seals: dict[str, str] | None = None
    """This has a hash of each entry of the other two files, which ties them to this one. Older locks lack it."""


@dataclass(frozen=True)
class Lock:
    record: LockRecord
    conda: tuple[CondaPackage, ...]
    texts: dict[str, str]
    """These are the three files, by name."""
    label: str

    @property
    def variant(self) -> Variant:
        return Variant(self.record.variant, self.platform)

    @property
    def platform(self) -> Platform:
        return find_platform(self.record.platform)

    @property
    def python_package(self) -> CondaPackage:
        return next(package for package in self.conda if package.name == "python")

    @property
    def python_series(self) -> str:
        return ".".join(self.record.python.split(".")[:2])

    @property
    def sources(self) -> list[PipPackage]:
        return [package for package in self.record.pip if package.from_source]

    @property
    def torch_release(self) -> Version:
        return Version(Version(self.record.torch["torch"]).base_version)

    @property
    def versions(self) -> dict[str, str]:
        return {package.name: package.version for package in self.conda} | {
            package.name: package.version for package in self.record.pip
        }

    def find_package(self, name: str) -> str:
        """Return the lock's name for a package, however the user spells it, and by its name for conda or for pip."""
        known = {pypi_name(each): each for each in self.versions} | {
            canonicalize_name(each): each for each in self.versions
        }
        known |= {pip: conda for pip, conda in CONDA_NAMES.items() if conda in known and pip not in known}
        if found := known.get(canonicalize_name(name)) or known.get(
            "torch" if name == "pytorch" else pypi_name(name.lower())
        ):
            return found
        nearest = get_close_matches(canonicalize_name(name), known, 1)
        hint = f"did you mean {nearest[0]}?" if nearest else f"`torchkiln add {name}` adds it"
        raise NotLocked(f"{self.label} has no package {name}", hint)

    def describe(self) -> str:
        record = self.record
        torch = ", ".join(f"{name} {version}" for name, version in record.torch.items())
        return f"{torch} ({record.variant} from {record.source}), Python {record.python}"


def changes(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """Return what differs between two sets of versions, one package to an entry."""
    lines = []
    for name in sorted(old.keys() | new.keys()):
        if name not in old:
            lines.append(f"+{name} {new[name]}")
        elif name not in new:
            lines.append(f"-{name} {old[name]}")
        elif old[name] != new[name]:
            lines.append(f"{name} {old[name]} -> {new[name]}")
    return lines
