"""An OCI archive: a tar of blobs that are named by their sha256, and an index that leads to one image's manifest."""

import json
import stat
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchkiln.image.formats.file import File
from torchkiln.image.formats.oci import read_tar
from torchkiln.system.errors import InputError
from torchkiln.system.files import sha256

MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
CONFIG_TYPE = "application/vnd.oci.image.config.v1+json"
LAYER_TYPE = "application/vnd.oci.image.layer.v1.tar+gzip"
REGULAR_FILE = stat.S_IFREG | 0o644


@dataclass(frozen=True)
class Blob:
    descriptor: dict[str, Any]
    """This has its media type, digest and size, and perhaps annotations."""
    file: File

    @classmethod
    def of(cls, media_type: str, file: File, annotations: Mapping[str, str] | None = None) -> "Blob":
        descriptor = {"mediaType": media_type, "digest": f"sha256:{sha256(file.chunks())}", "size": file.size}
        return cls(descriptor | ({"annotations": annotations} if annotations else {}), file)

    @classmethod
    def of_json(cls, media_type: str, value: object, annotations: Mapping[str, str] | None = None) -> "Blob":
        return cls.of(media_type, _json_file("", value), annotations)

    @property
    def digest(self) -> str:
        return str(self.descriptor["digest"])

    @property
    def is_intact(self) -> bool:
        return self.digest == f"sha256:{sha256(self.file.chunks())}"


@dataclass(frozen=True)
class OciImage:
    manifest: Blob
    config: Blob
    layers: Sequence[Blob]

    @classmethod
    def of(cls, config: Blob, layers: Sequence[Blob], name: str = "") -> "OciImage":
        listed = {"config": config.descriptor, "layers": [layer.descriptor for layer in layers]}
        names = dict.fromkeys(("org.opencontainers.image.ref.name", "io.containerd.image.name") if name else (), name)
        manifest = Blob.of_json(MANIFEST_TYPE, {"schemaVersion": 2, "mediaType": MANIFEST_TYPE, **listed}, names)
        return cls(manifest, config, layers)

    def members(self, name: str) -> list[File]:
        """Return the files of its archive. Docker before 25 reads only manifest.json."""
        blobs = {_path_of(blob.digest): blob.file for blob in (self.manifest, self.config, *self.layers)}
        layers = [_path_of(layer.digest) for layer in self.layers]
        return [
            _json_file("oci-layout", {"imageLayoutVersion": "1.0.0"}),
            _json_file("index.json", {"schemaVersion": 2, "manifests": [self.manifest.descriptor]}),
            _json_file(
                "manifest.json", [{"Config": _path_of(self.config.digest), "RepoTags": [name], "Layers": layers}]
            ),
            *(File(folder, stat.S_IFDIR | 0o755) for folder in ("blobs", "blobs/sha256")),
            *(File(path, REGULAR_FILE, file.size, chunks=file.chunks) for path, file in blobs.items()),
        ]


def read_archive(path: Path) -> OciImage:
    try:
        files = {file.path: file for file in read_tar(path)}

        def blob(descriptor: dict[str, Any]) -> Blob:
            return Blob(descriptor, files[_path_of(descriptor["digest"])])

        manifest = blob(json.loads(files["index.json"].read())["manifests"][0])
        listed = json.loads(manifest.file.read())
        return OciImage(manifest, blob(listed["config"]), list(map(blob, listed["layers"])))
    except (tarfile.TarError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path.name} is not a whole OCI archive", "copy it again, or build it again") from error


def _path_of(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def _json_file(path: str, value: object) -> File:
    return File(path, REGULAR_FILE).with_content(json.dumps(value).encode())
