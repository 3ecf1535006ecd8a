"""A plain environment: the image's /opt/env as a folder, for a cluster with no container runtime."""

import platform
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from torchkiln.image.assembly import Assembly
from torchkiln.image.formats.file import File, walk_folder
from torchkiln.image.manifest import ENVIRONMENT, MANIFEST_FILE, SHARE
from torchkiln.image.outputs.image import Image
from torchkiln.image.outputs.reuse import Reuse
from torchkiln.image.packages.relocation import relocate, unpack
from torchkiln.lock.model import Lock
from torchkiln.project.model import Project
from torchkiln.project.settings import glibc_setting_for
from torchkiln.system.claims import scratch
from torchkiln.system.errors import InputError
from torchkiln.system.files import disk_usage, remove_tree


class PlainEnvironment(Image):
    kind, has_base, size_over_layers = "env", False, 2

    @classmethod
    def check_host(cls, lock: Lock | None) -> None:
        host = platform.libc_ver()[1]
        if lock and host and Version(host) < Version(lock.record.glibc):
            message = f"a plain environment uses this host's glibc {host}, and the lock is for {lock.record.glibc}"
            raise InputError(message, f"lock for this host: TORCHKILN_GLIBC={glibc_setting_for(host)}")

    @classmethod
    def write(cls, project: Project, assembly: Assembly, path: Path) -> None:
        reuse, packed = (
            Reuse(path.parent, assembly.manifest.name, assembly.tree),
            list(assembly.tree.files(ENVIRONMENT)),
        )
        with scratch(path.parent) as beside, project.reporter.stage("Unpacking"):
            (beside / ENVIRONMENT).mkdir(parents=True)
            files = list(relocate(packed, path))
            as_packed = {new.path for new, old in zip(files, packed, strict=True) if new is old}

            def link(file: File) -> bool:
                return file.path in as_packed and reuse.link(file, beside / file.path)

            # Clusters purge old files from their scratch disks, so these do not get an image's time of 0.
            unpack(files, beside, project.jobs, mtime=reuse.mtime, link=link)
            remove_tree(path)
            (beside / ENVIRONMENT).rename(path)
        reuse.record(path)

    def read_record(self, name: str) -> bytes:
        record = self.path / SHARE / name
        return record.read_bytes() if record.is_file() else b""

    def files(self, project: Project, work: Path, *, offline: bool) -> Iterator[File]:
        return walk_folder(self.path, f"{ENVIRONMENT}/")

    @property
    def size(self) -> int:
        return disk_usage(self.path.resolve())

    def remove(self) -> None:
        # Without its manifest, what an interruption leaves is not taken for a build.
        (self.path / SHARE / MANIFEST_FILE).unlink(missing_ok=True)
        remove_tree(self.path)
