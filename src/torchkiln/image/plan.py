"""What a build will be made from, and the id that follows from that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from torchkiln import __version__
from torchkiln.catalog.platforms import host_platform
from torchkiln.conda.toolchain import tool_package
from torchkiln.image.base.custom import Base
from torchkiln.image.compile.host import SiteCompiler
from torchkiln.image.manifest import PREFIX, RECORDS, ProjectRecord
from torchkiln.image.outputs.image import Image
from torchkiln.image.packages.shipped import belongs_in, shipped_files
from torchkiln.image.store import store_path
from torchkiln.lock.model import Lock, SourceBuild
from torchkiln.project.model import Project
from torchkiln.system.files import fingerprint, sha256
from torchkiln.system.records import Record

# Keys and ids hold these numbers in place of the code. tests/image/test_golden.py fails when one must be raised.
LAYER_FORMAT = 4
"""Raise this when a package becomes a layer with other bytes."""
IMAGE_FORMAT = 9
"""Raise this when the same layers become an image with other bytes."""
COMPILE_FORMAT = 1
"""Raise this when the same source and compilers give a wheel with other bytes."""
INPUTS_FILE = "inputs.json"


class BuildInputs(Record):
    """All that an image's bytes depend on. The image holds a copy, and its id is the hash of that copy."""

    formats: dict[str, int]
    options: dict[str, str | bool | None]
    files: dict[str, str]
    """This has the sha256 of the lock's files and of torchkiln's own, by their paths in the image."""

    @property
    def id(self) -> str:
        return fingerprint(self.model_dump())[:12]


@dataclass(frozen=True, kw_only=True)
class BuildPlan:
    name: str
    lock: Lock
    output: type[Image]
    out_dir: Path
    compress: str = "gzip"
    compressor: str
    """This is the sha256 of the toolchain's package that compresses the layers."""
    compiler: bool = True
    base: Base | None = None
    build_variables: dict[str, str] = field(default_factory=dict)
    """The image records these, so whatever may be secret in them is masked."""
    build_secrets: dict[str, str] = field(default_factory=dict)
    """These are the real values of the masked ones. Only the builds of source packages see them."""
    builds: Mapping[str, SourceBuild] = field(default_factory=dict)
    gpu_arch: tuple[str, ...] = ()
    site_compiler: SiteCompiler | None = None
    project: ProjectRecord | None = None
    """The files for it are among the `shipped` ones."""
    as_a_job: str = ""
    """This command runs the same build as a job. It is only advice, and no input."""
    version: str = __version__
    shipped: dict[str, bytes] = field(default_factory=shipped_files)

    @property
    def is_cross(self) -> bool:
        """Return whether the image is for another kind of CPU than the host's, so that nothing of it can run here."""
        return self.lock.platform != host_platform()

    @property
    def builtin_base(self) -> bool:
        return self.output.has_base and not self.base

    @property
    def has_compiler(self) -> bool:
        return self.compiler and self.builtin_base

    @cached_property
    def own_files(self) -> dict[str, bytes]:
        """Return the shipped files that go into this image."""
        wanted = (path for path in self.shipped if belongs_in(path, self.output, builtin_base=self.builtin_base))
        return {path: self.shipped[path] for path in wanted}

    @cached_property
    def lock_files(self) -> dict[str, bytes]:
        return {f"{RECORDS}/lock/{name}": text.encode() for name, text in self.lock.texts.items()}

    @cached_property
    def inputs(self) -> BuildInputs:
        options = {"torchkiln": self.version, "name": self.name, "kind": self.output.kind}
        if self.output.keeps_compression:
            options |= {"compress": self.compress, "compressor": self.compressor}
        if not self.output.has_base:  # a plain environment works only where it was built
            options["folder"] = fingerprint(str(self.out_dir.resolve()))
        options |= {f"${name}": value for name, value in sorted(self.build_variables.items())}
        if self.project:
            options["project"] = fingerprint(self.project.model_dump())
        formats = {"layer": LAYER_FORMAT, "image": IMAGE_FORMAT}
        if self.lock.sources:
            formats["compile"] = COMPILE_FORMAT
            options["gpu_arch"] = ",".join(self.gpu_arch)
            options["site_compiler"] = self.site_compiler.identity if self.site_compiler else ""
        return BuildInputs(
            formats=formats,
            options={**options, "compiler": self.has_compiler, "base": self.base.identity if self.base else None},
            files={path: sha256([content]) for path, content in sorted((self.lock_files | self.own_files).items())},
        )

    @cached_property
    def path(self) -> Path:
        return store_path(self.out_dir, self.name, self.output.kind, self.inputs.id)

    @property
    def prefix(self) -> Path:
        """Return the environment's path when it runs."""
        return PREFIX if self.output.has_base else self.path


def compressor_of(project: Project, compress: str, *, offline: bool) -> str:
    name = {"gzip": "libdeflate", "zstd": "zstd"}[compress]
    return tool_package(project, name, offline=offline).sha256
