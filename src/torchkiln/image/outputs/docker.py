"""A root folder as a Docker image of three layers: the base, the torch stack, and all the rest.

When only the user's packages change, a registry or a daemon already has the two large layers.
"""

import json
import os
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

from torchkiln.assets import CONTAINERS
from torchkiln.errors import ToolFailed
from torchkiln.files import CHUNK, overwrite, sha256_file
from torchkiln.image.manifest import PREFIX, Manifest
from torchkiln.image.packages.staging import Staging
from torchkiln.image.store import docker_tag
from torchkiln.net.docker_daemon import daemon
from torchkiln.project import Project
from torchkiln.reporter import Bar
from torchkiln.spec.rules import matches

_LAYERS = ("base", "torch stack", "environment")
_STACK = re.compile(r"(torch(gen|vision|audio)?|functorch|nvidia\w*|(pytorch_)?triton\w*|cusparselt)([-.].*)?")
_CONDA_STACK = ("pytorch", "torchvision", "torchaudio", "mkl")
_ENTRYPOINT = "/.singularity.d/docker-entrypoint"


def load_into_docker(project: Project, root: Path, staging: Staging, manifest: Manifest) -> None:
    overwrite(root / _ENTRYPOINT[1:], (CONTAINERS / "docker/entrypoint").read_bytes(), 0o755)
    groups = _divide(root, staging)
    archive = staging.work / "archive"
    archive.mkdir()
    with project.reporter.stage("Packing", sum(map(len, groups))) as bar:
        layers = [_write_layer(root, paths, archive / f"{number}.tar", bar) for number, paths in enumerate(groups)]
    index = [{"Config": "config.json", "RepoTags": [docker_tag(manifest)], "Layers": [path.name for path in layers]}]
    (archive / "config.json").write_text(json.dumps(_config(manifest, layers)))
    (archive / "manifest.json").write_text(json.dumps(index))
    files = sorted(archive.iterdir())
    total = sum(path.stat().st_size for path in files)
    with project.reporter.stage("Loading into Docker", total, in_bytes=True) as bar, daemon("loading") as client:
        # The SDK reports a failure in its output, not by raising.
        for event in client.api.load_image(_stream(files, bar)):
            if "error" in event:
                raise ToolFailed("Docker could not load the image", "is its disk full?", event["error"])


def _divide(root: Path, staging: Staging) -> tuple[list[Path], list[Path], list[Path]]:
    from_conda: set[str] = set()
    for path in staging.folder.glob("conda-meta/*.json"):
        name = path.stem.rsplit("-", 2)[0]
        if name in _CONDA_STACK or matches("conda.cuda", name):
            from_conda |= {f"{staging.folder}/{file}" for file in json.loads(path.read_bytes())["files"]}
    site, prefix, linker_cache = f"{staging.site_packages}/", str(staging.folder), f"{root}/etc/ld.so.cache"
    groups: tuple[list[Path], list[Path], list[Path]] = ([], [], [])
    base, stack, rest = groups
    for parent, folders, files in os.walk(root):
        folders.sort()
        for place in sorted(f"{parent}/{name}" for name in folders + files):
            top = place.removeprefix(site).partition("/")[0]
            in_environment = f"{place}/".startswith(f"{prefix}/") or place == linker_cache
            group = stack if place in from_conda or _STACK.fullmatch(top) else rest if in_environment else base
            group.append(Path(place))
    return groups


def _write_layer(root: Path, paths: list[Path], target: Path, bar: Bar) -> Path:
    def normalized(member: tarfile.TarInfo) -> tarfile.TarInfo:
        # Whatever the builder's umask was, every user can read the image. /tmp stays everyone's.
        owner = member.mode & 0o500
        member.mode = member.mode if member.mode & 0o1000 else owner | 0o200 | owner >> 3 | owner >> 6
        member.uid = member.gid = member.mtime = 0
        member.uname = member.gname = ""
        return member

    with tarfile.open(target, "w", copybufsize=CHUNK) as layer:  # type: ignore[call-overload]
        for path in paths:
            layer.add(path, str(path.relative_to(root)), recursive=False, filter=normalized)
            bar.advance()
    return target


def _config(manifest: Manifest, layers: list[Path]) -> dict[str, object]:
    moment = "1970-01-01T00:00:00Z"
    return {
        "architecture": "amd64",
        "os": "linux",
        "created": moment,
        "config": {
            "Env": [
                f"PATH={PREFIX}/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
                *("LANG=C.UTF-8", "PYTHONNOUSERSITE=1", "NVIDIA_DRIVER_CAPABILITIES=compute,utility"),
            ],
            "Entrypoint": [_ENTRYPOINT],
            "Cmd": ["python"],
            "Labels": manifest.labels,
        },
        "history": [{"created": moment, "created_by": f"torchkiln: {name}"} for name in _LAYERS],
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{sha256_file(layer)}" for layer in layers]},
    }


def _stream(files: list[Path], bar: Bar) -> Iterator[bytes]:
    """The files as one tar archive, without writing them to disk once more."""
    for path in files:
        member = tarfile.TarInfo(path.name)
        member.size = path.stat().st_size
        yield member.tobuf()
        with path.open("rb") as file:
            while chunk := file.read(CHUNK):
                yield chunk
                bar.advance(len(chunk))
        if padding := -member.size % tarfile.BLOCKSIZE:
            yield bytes(padding)
    yield bytes(2 * tarfile.BLOCKSIZE)
