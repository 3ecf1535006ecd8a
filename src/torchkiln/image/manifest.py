"""What an image says about itself."""

import re
from pathlib import Path
from typing import ClassVar

from packaging.version import Version
from pydantic import Field

from torchkiln.catalog.flavors import Variant
from torchkiln.catalog.platforms import DEFAULT_PLATFORM, find_platform
from torchkiln.project.request import naming_options
from torchkiln.spec.own_package import OwnPackage
from torchkiln.system.records import Model, Record

ENVIRONMENT = "opt/env"
PREFIX = Path("/", ENVIRONMENT)
SHARE = "share/torchkiln"
RECORDS = f"{ENVIRONMENT}/{SHARE}"
"""This folder of an image holds its manifest, its locks and bench/."""
MANIFEST_FILE = "manifest.json"
PROJECT_VARIABLE = "TORCHKILN_PROJECT"
"""This tells an image where the working copy of the project is."""
BENCH_ACROSS_NODES = 2
"""This version of bench/ is the first that knows --nodes."""
BENCH_WITH_SELFTEST = 3


class TorchBuild(Model):
    """What torch/version.py says about the build."""

    version: str
    cuda: str | None
    hip: str | None

    @property
    def release(self) -> Version:
        return Version(".".join(re.findall(r"\d+", self.version)[:2]) or "0")

    @property
    def variant(self) -> Variant:
        """Return the variant of this build. HIP's version only roughly follows ROCm's, so that may be a little off."""
        rocm = self.hip and "rocm" + ".".join(self.hip.split(".")[:2])
        return Variant(rocm or (self.cuda and f"cu{self.cuda.replace('.', '')}") or "cpu")

    def is_of(self, variant: Variant) -> bool:
        if variant.rocm:  # HIP's own number only roughly follows ROCm's
            return self.hip is not None and self.hip.split(".")[0] == variant.rocm.split(".")[0]
        return self.hip is None and self.cuda == variant.cuda

    def __str__(self) -> str:
        kind = f"ROCm {self.hip}" if self.hip else f"CUDA {self.cuda}" if self.cuda else "CPU only"
        return f"{self.version} ({kind})"


class ProjectRecord(Model):
    """What an image has of the user's own code."""

    packages: tuple[OwnPackage, ...]
    included: bool = False
    """If this is set, the image has a copy of the code. Otherwise it imports the working copy."""
    commit: str | None = None
    clean: bool | None = None
    """This says whether the copy is just what the commit holds. Outside git, neither is known."""

    def __str__(self) -> str:
        names = ", ".join(f"{package.name} {package.version}" for package in self.packages) or "the code"
        if not self.included:
            return f"{names}, imported from the working folder"
        state = (
            f"commit {self.commit[:12]}, {'clean' if self.clean else 'with changes'}" if self.commit else "no commit"
        )
        return f"{names}, included in {PREFIX}/project ({state})"


class Manifest(Record):
    added_later: ClassVar = {
        *("spec", "build_variables", "modules", "gpu_code", "gpu_arch", "compiled_here"),
        *("project", "sizes", "programs", "bench", "platform", "left_out"),
    }

    name: str
    id: str
    kind: str
    flavor: str
    variant: str
    source: str
    python: str
    torch: TorchBuild
    compress: str | None
    compiler: bool
    base: str | None = None
    """--base named this. The built-in base has None."""
    torchkiln: str
    imports: tuple[str, ...]
    """These are the modules of the packages that the spec names."""
    packages: dict[str, str]
    spec: str | None = None
    """This is the lock's hash of the spec that it was made from."""
    modules: tuple[str, ...] = ()
    """These are all the top-level modules that packages have installed."""
    build_variables: dict[str, str] = Field(default_factory=dict)
    """These variables of the builder's steered the packages that were built from source."""
    gpu_code: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """Each package whose libraries hold GPU code has the architectures of that code here."""
    compiled_here: tuple[str, ...] = ()
    """These packages came as source with GPU code, and were compiled for `gpu_arch`."""
    gpu_arch: tuple[str, ...] = ()
    project: ProjectRecord | None = None
    sizes: dict[str, int] = Field(default_factory=dict)
    """Each package's files take this many bytes when they are unpacked."""
    programs: tuple[str, ...] = ()
    """These are the files in the environment's bin/."""
    bench: int = 1
    """This is the version of the image's own bench/."""
    platform: str = DEFAULT_PLATFORM.name
    left_out: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """Another package or a working copy takes the place of these folders of each layer. "" is a whole layer."""

    @property
    def rebuild_command(self) -> str:
        options = naming_options(self.name, self.flavor, find_platform(self.platform))
        options += f" --format {self.kind}" if self.kind != "sif" else ""
        options += " --include-project" if self.project and self.project.included else ""
        return f"torchkiln build {options}"

    @property
    def tag(self) -> str:
        """Return the name by which Docker and podman know the image."""
        return f"torchkiln/{re.sub('[^a-z0-9]+', '-', self.name.lower()).strip('-')}:{self.id}"

    @property
    def labels(self) -> dict[str, str]:
        labels = {key: getattr(self, key) for key in ("name", "id", "variant", "source", "python")}
        labels |= {"torch": self.torch.version, "version": self.torchkiln}
        return {f"torchkiln.{key}": value for key, value in labels.items()}
