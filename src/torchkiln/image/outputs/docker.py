"""An image in the Docker daemon. The file in out/ holds only its manifest.

The layers are grouped into three, so that a registry or a daemon has the two large ones already when only the
user's packages change. They are not sent again then.
"""

import hashlib
import json
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path

from torchkiln.image.assembly import BASE_LAYER, Assembly
from torchkiln.image.formats import oci
from torchkiln.image.formats.file import File
from torchkiln.image.manifest import MANIFEST_FILE, RECORDS
from torchkiln.image.outputs.image import Image
from torchkiln.image.outputs.variables import VARIABLES
from torchkiln.image.packages.shipped import DOCKER_ENTRYPOINT
from torchkiln.lock.model import Lock
from torchkiln.net import docker_daemon
from torchkiln.project.model import Project
from torchkiln.spec.rules import matches
from torchkiln.system.cache import Bucket
from torchkiln.system.errors import ToolFailed
from torchkiln.system.files import write_atomic
from torchkiln.system.reporter import Bar

FOREIGN = "docker-daemon:"
"""This goes before the name of any image in the daemon, to make an image argument of it."""

_LAYERS: tuple[str, ...] = ("base", "torch stack", "environment")
_TORCH_STACK = re.compile(r"pip:(torch(vision|audio)?|nvidia.*|.*triton.*)|pytorch|torchvision|torchaudio|mkl")


class DockerImage(Image):
    kind, size_over_layers = "docker", 0
    has_entrypoint = True

    @classmethod
    def check_host(cls, lock: Lock | None) -> None:
        docker_daemon.connect()

    @classmethod
    def write(cls, project: Project, assembly: Assembly, path: Path) -> None:
        found = oci.group_files(list(assembly.tree.files()), _group_of)
        groups = {name: found[name] for name in _LAYERS if name in found}
        store = project.cache.path(Bucket.LAYERS)
        notes = {name: store / f"{assembly.key_of(files)}.layer.docker" for name, files in groups.items()}
        load = partial(_load, project, assembly, cls(path, assembly.manifest).tag, groups)
        digests = {}
        if present := _in_the_daemon(notes):
            with suppress(ToolFailed):  # a daemon that keeps its images in containerd wants every layer
                digests = load(present)
        for name, digest in (digests or load({})).items():
            write_atomic(notes[name], digest)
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


def _in_the_daemon(notes: dict[str, Path]) -> dict[str, str]:
    """Return the sha256 of the lowest layers that the daemon has. A note holds that of a layer that was once sent."""
    known = {name: notes[name].read_text() for name in takewhile(lambda name: notes[name].exists(), notes)}
    images = docker_daemon.layers_of_images("torchkiln.id")
    while known and [f"sha256:{digest}" for digest in known.values()] not in (each[: len(known)] for each in images):
        known.popitem()
    return known


def _load(
    project: Project, assembly: Assembly, tag: str, groups: dict[str, list[File]], present: dict[str, str]
) -> dict[str, str]:
    """Send the image without the layers that are `present`. Return the sha256 of every layer."""
    digests, missing = dict(present), {name: files for name, files in groups.items() if name not in present}

    def layer(name: str, bar: Bar) -> Iterator[bytes]:
        digest = hashlib.sha256()
        for chunk in oci.tar_chunks(groups[name]):
            digest.update(chunk)
            bar.advance(len(chunk))
            yield chunk
        digests[name] = digest.hexdigest()

    def members(bar: Bar) -> Iterator[File]:
        for name, files in missing.items():
            yield File(f"{name}.tar", stat.S_IFREG | 0o644, oci.tar_size(files), chunks=partial(layer, name, bar))
        labels = assembly.manifest.labels
        settings = {"Env": VARIABLES, "Entrypoint": [f"/{DOCKER_ENTRYPOINT}"], "Cmd": ["python"], "Labels": labels}
        config = oci.image_config(assembly.platform, settings, digests)
        index = [{"Config": "config.json", "RepoTags": [tag], "Layers": [f"{name}.tar" for name in groups]}]
        for name, content in (("config.json", config), ("manifest.json", index)):
            yield File(name, stat.S_IFREG | 0o644).with_content(json.dumps(content).encode())

    if present:
        project.reporter.note(f"Docker has {len(present)} of the {len(groups)} layers already")
    total = sum(file.size for files in missing.values() for file in files)
    with project.reporter.stage("Loading into Docker", total, in_bytes=True) as bar:
        docker_daemon.load(oci.tar_chunks(members(bar)))
    return digests
