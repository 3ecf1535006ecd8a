"""An image in the Docker daemon. The file in out/ holds only its manifest.

The layers are grouped into three, so that a registry or a daemon has the two large ones already when only the
user's packages change.
"""

import hashlib
import json
import re
import stat
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from torchkiln.files import write_atomic
from torchkiln.image.assembly import BASE_LAYER, Assembly
from torchkiln.image.formats import oci
from torchkiln.image.formats.file import File
from torchkiln.image.manifest import MANIFEST_FILE, RECORDS
from torchkiln.image.outputs.image import Image
from torchkiln.image.outputs.variables import VARIABLES
from torchkiln.image.packages.shipped import DOCKER_ENTRYPOINT
from torchkiln.lock.model import Lock
from torchkiln.net import docker_daemon
from torchkiln.project import Project
from torchkiln.reporter import Bar
from torchkiln.spec.rules import matches

FOREIGN = "docker-daemon:"
"""This goes before the name of any image in the daemon, to make an image argument of it."""

_LAYERS: tuple[str, ...] = ("base", "torch stack", "environment")
_TORCH_STACK = re.compile(r"pip:(torch(vision|audio)?|nvidia.*|.*triton.*)|pytorch|torchvision|torchaudio|mkl")


class DockerImage(Image):
    kind, runtime, size_over_layers = "docker", "docker", 0
    has_entrypoint = True

    @classmethod
    def check_host(cls, lock: Lock | None) -> None:
        docker_daemon.connect()

    @classmethod
    def write(cls, project: Project, assembly: Assembly, path: Path) -> None:
        found = oci.group_files(list(assembly.tree.files()), _group_of)
        groups = {name: found[name] for name in _LAYERS if name in found}
        total = sum(file.size for files in groups.values() for file in files)
        with project.reporter.stage("Loading into Docker", total, in_bytes=True) as bar:
            docker_daemon.load(oci.tar_chunks(_archive(assembly, cls(path, assembly.manifest).tag, groups, bar)))
        write_atomic(path, assembly.manifest.to_json())

    def read_record(self, name: str) -> bytes:
        return (
            self.path.read_bytes() if name == MANIFEST_FILE else docker_daemon.read_file(self.tag, f"/{RECORDS}/{name}")
        )

    def files(self, project: Project, work: Path, *, offline: bool) -> Iterator[File]:
        docker_daemon.export(self.tag, work / "root.tar")
        return oci.read_tar(work / "root.tar")

    @property
    def size(self) -> int:
        return docker_daemon.image_size(self.tag)

    @property
    def is_whole(self) -> bool:
        return super().is_whole and docker_daemon.has_image(self.tag)

    @property
    def tag(self) -> str:
        if not self.manifest:
            return str(self.path).removeprefix(FOREIGN)
        return self.manifest.tag

    def link_as(self, short_name: Path) -> None:
        super().link_as(short_name)
        docker_daemon.tag_as_latest(self.tag)

    def remove(self) -> None:
        docker_daemon.remove_image(self.tag)
        super().remove()


def _group_of(package: str) -> str:
    if _TORCH_STACK.fullmatch(package) or matches("conda.cuda", package):
        return "torch stack"
    return "base" if package == BASE_LAYER else "environment"


def _archive(assembly: Assembly, tag: str, groups: dict[str, list[File]], bar: Bar) -> Iterator[File]:
    """Yield the members of an archive for `docker load`. The layers are hashed as they are sent."""
    digests = {name: hashlib.sha256() for name in groups}

    def layer(name: str) -> Iterator[bytes]:
        for chunk in oci.tar_chunks(groups[name]):
            digests[name].update(chunk)
            bar.advance(len(chunk))
            yield chunk

    for name, files in groups.items():
        yield File(f"{name}.tar", stat.S_IFREG | 0o644, oci.tar_size(files), chunks=partial(layer, name))
    labels = assembly.manifest.labels
    settings = {"Env": VARIABLES, "Entrypoint": [f"/{DOCKER_ENTRYPOINT}"], "Cmd": ["python"], "Labels": labels}
    config = oci.image_config(assembly.platform, settings, {name: each.hexdigest() for name, each in digests.items()})
    index = [{"Config": "config.json", "RepoTags": [tag], "Layers": [f"{name}.tar" for name in groups]}]
    for name, content in (("config.json", config), ("manifest.json", index)):
        yield File(name, stat.S_IFREG | 0o644).with_content(json.dumps(content).encode())
