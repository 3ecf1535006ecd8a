"""What `--base` names, and the identity of its content."""

import json
import os
import re
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchkiln.catalog.platforms import host_platform
from torchkiln.image.formats import sif
from torchkiln.image.formats.file import walk_folder
from torchkiln.project.model import Project
from torchkiln.system.cache import Bucket
from torchkiln.system.errors import InputError, StaleLock
from torchkiln.system.files import fingerprint, sha256, sha256_file, write_atomic

if TYPE_CHECKING:
    from torchkiln.net.registry import Reference


@dataclass(frozen=True)
class Base:
    label: str
    identity: str
    source: str | Path = ""
    """`apptainer build` takes this, unless there is a `definition` to build in `context`."""
    definition: str = ""
    context: Path | None = None
    digests: dict[str, str] = field(default_factory=dict)
    """These are the registry images that it stands on."""
    secrets: dict[str, str] = field(default_factory=dict)
    """The definition reads these variables. They are no part of the identity, so a new token builds nothing again."""


def find_base(
    project: Project, argument: str, locked: Mapping[str, str], build_args: Mapping[str, str], *, frozen: bool
) -> Base:
    """Find what --base names. A registry image keeps the digest in `locked`, and with `frozen` must have one."""
    written = re.sub(r"^(docker|oci)-archive:(//)?", "", argument)
    path = project.root / written
    path = path / "Dockerfile" if (path / "Dockerfile").is_file() else path
    pins = _Pins(project, locked, frozen)
    if not path.exists():
        if written != argument or re.search(r"^[./~]|\.(sif|tar|gz)$|Dockerfile", argument):
            raise InputError(f"the base {argument} does not exist", "check the path")
        from torchkiln.net.registry import Reference

        pinned, _ = pins.resolve(Reference.parse(argument))
        return Base(str(pinned), project.platform.suffixed(pinned.digest), f"docker://{pinned}", digests=pins.used)
    # Only the file's name, since the label goes into the image.
    if path.is_dir():
        if not ((path / ".singularity.d").is_dir() or os.path.lexists(path / "bin/sh")):
            raise InputError(f"{argument} has no Dockerfile and is not a root file system", "name the file itself")
        files = [[file.path, file.mode, file.target, sha256(file.chunks())] for file in walk_folder(path)]
        return Base(path.name, fingerprint(files), path)
    if sif.is_sif(path):
        return Base(path.name, sha256_file(path), path)
    if tarfile.is_tarfile(path):
        with tarfile.open(path) as archive:
            kind = "docker" if {"manifest.json", "./manifest.json"} & set(archive.getnames()) else "oci"
        return Base(path.name, sha256_file(path), f"{kind}-archive:{path}")
    if project.platform != host_platform():
        message = f"the steps of {argument} can run only on a {project.platform.name} machine, and this is not one"
        raise InputError(message, "build on the cluster, or give --base an image, an archive or a folder")
    return _from_dockerfile(project, path, pins, build_args)


def _from_dockerfile(project: Project, path: Path, pins: "_Pins", build_args: Mapping[str, str]) -> Base:
    from torchkiln.dockerfile.convert import convert_file

    # Otherwise `COPY . .` would take in the last image, and never give the same base twice.
    settings = project.settings
    ours = [
        settings.out_dir,
        settings.results_dir,
        settings.logs_dir,
        settings.cache,
        *settings.envs_dir.glob("*/lock.json"),
    ]
    ours = [each.parent if each.name == "lock.json" else each for each in ours]
    converted = convert_file(project, path, pins.resolve, build_args=build_args, also_ignored=ours)
    if converted.doubt:
        raise InputError(converted.doubt, "put a .dockerignore, which may be empty, into the right folder alone")
    for warning in converted.warnings:
        project.reporter.warn(warning)
    identity = fingerprint([converted.definition, converted.context.digest(converted.sources)])
    return Base(path.name, identity, "", converted.definition, converted.context.folder, pins.used, converted.secrets)


@dataclass
class _Pins:
    project: Project
    locked: Mapping[str, str]
    frozen: bool
    used: dict[str, str] = field(default_factory=dict)

    def resolve(self, reference: "Reference") -> "tuple[Reference, dict[str, Any]]":
        from torchkiln.net.registry import describe

        name = str(reference)
        digest = reference.digest or self.locked.get(name, "")
        if not digest and self.frozen:
            raise StaleLock(f"the lock has no digest for {name}", "build once without --locked and --offline")
        if not (digest and self._config_file(digest).exists()):
            with self.project.reporter.stage(f"Looking up {name}"):
                described = describe(self.project.http, reference.pinned(digest), self.project.platform)
            digest = digest or described.digest
            write_atomic(self._config_file(digest), json.dumps(described.config))
        self.used[name] = digest
        return reference.pinned(digest), json.loads(self._config_file(digest).read_bytes())

    def _config_file(self, digest: str) -> Path:
        """Return where an image's configuration is cached. One digest can stand for an image of each platform."""
        return self.project.cache.path(Bucket.BASES) / f"{self.project.platform.suffixed(digest[7:])}.json"
