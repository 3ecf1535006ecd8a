"""An OCI archive, for podman, skopeo, Docker and registries.

A large package is a layer of its own, and the small ones share layers by a hash of their names. A change to one package
therefore changes one layer, and the others are taken from an earlier archive, as a registry has them already.
"""

import gzip
import hashlib
import io
import os
import shutil
import stat
import tarfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torchkiln.image.assembly import BASE_LAYER, OWN_LAYER, RECORDS_LAYER, Assembly
from torchkiln.image.formats import oci
from torchkiln.image.formats.file import File
from torchkiln.image.formats.oci_archive import CONFIG_TYPE, LAYER_TYPE, REGULAR_FILE, Blob, OciImage, read_archive
from torchkiln.image.formats.squashfs.codec import BLOCK
from torchkiln.image.manifest import RECORDS
from torchkiln.image.outputs.image import Image
from torchkiln.image.outputs.variables import variables_with_gpus
from torchkiln.image.packages.relocation import unpack
from torchkiln.image.packages.shipped import DOCKER_ENTRYPOINT
from torchkiln.project.model import Project
from torchkiln.system.cache import Bucket
from torchkiln.system.claims import scratch
from torchkiln.system.errors import InputError
from torchkiln.system.files import fingerprint, read_chunks, write_atomic
from torchkiln.system.reporter import Bar
from torchkiln.system.tasks import in_parallel, stop_if_asked

# Docker takes at most 125 layers.
_LARGE, _MOST_LARGE, _SHARED_LAYERS = 24 << 20, 64, 48
_LARGEST_RECORDS = 16 << 20
_DAMAGE = (OSError, EOFError, zlib.error, tarfile.TarError)


class OciArchive(Image):
    kind, size_over_layers = "oci", 2
    has_entrypoint = is_one_file = True

    @classmethod
    def write(cls, project: Project, assembly: Assembly, path: Path) -> None:
        name, files = f"localhost/{assembly.manifest.tag}", list(assembly.tree.files())
        found = oci.group_files(files, _grouping(files))
        groups = {name: found[name] for name in sorted(found, key=lambda name: (name == RECORDS_LAYER, name))}
        with scratch(path.parent) as beside:
            with project.reporter.stage("Packing", sum(file.size for file in files), in_bytes=True) as bar:
                packer = _Packer(assembly, _earlier_layers(path.parent), project.cache.path(Bucket.LAYERS), beside, bar)
                layers = in_parallel([partial(packer.layer, each) for each in groups.values()], project.jobs)
            contents = {name: content for name, (content, _) in zip(groups, layers, strict=True)}
            image = OciImage.of(_config(assembly, contents), [blob for _, blob in layers], name)
            with (beside / "draft").open("wb") as draft:
                draft.writelines(oci.tar_chunks(image.members(name)))
                draft.flush()
                os.fsync(draft.fileno())
            (beside / "draft").chmod(0o444)
            (beside / "draft").replace(path)

    def read_record(self, name: str) -> bytes:
        with suppress(InputError, IndexError, KeyError, *_DAMAGE):
            last = read_archive(self.path).layers[-1]
            if last.file.size < _LARGEST_RECORDS:  # else it is someone else's
                with tarfile.open(fileobj=io.BytesIO(last.file.read())) as records:
                    return found.read() if (found := records.extractfile(f"{RECORDS}/{name}")) else b""
        return b""

    def files(self, project: Project, work: Path, *, offline: bool) -> Iterator[File]:
        layers = read_archive(self.path).layers
        calls = [partial(_files_of, layer, work / f"{number}.tar") for number, layer in enumerate(layers)]
        by_path = {file.path: file for files in in_parallel(calls, project.jobs) for file in files}
        return (by_path[path] for path in sorted(by_path))

    def unpacked(self, project: Project) -> Path:
        """Return a copy of its files in the cache, which Apptainer can start."""
        image = read_archive(self.path)
        folder = project.cache.path(Bucket.UNPACKED) / fingerprint(image.manifest.digest)[:24]
        with project.cache.lock_path(folder), project.cache.scratch() as work:
            if not folder.exists():
                with project.reporter.stage(f"Unpacking {project.label(self.path)} for Apptainer, once"):
                    files = list(self.files(project, work, offline=True))
                    if not (_is_a_tree(files) and all(layer.is_intact for layer in image.layers)):
                        raise InputError(f"{project.label(self.path)} is damaged", "copy it again, or build it again")
                    unpack(files, work / "root", project.jobs)
                folder.parent.mkdir(exist_ok=True)
                (work / "root").rename(folder)
        return folder


def _config(assembly: Assembly, contents: dict[str, str]) -> Blob:
    settings = {
        "Env": variables_with_gpus(assembly.manifest),
        "Entrypoint": [f"/{DOCKER_ENTRYPOINT}"],
        "Cmd": ["python"],
        "Labels": assembly.manifest.labels,
    }
    return Blob.of_json(CONFIG_TYPE, oci.image_config(assembly.platform, settings, contents))


def _grouping(files: Sequence[File]) -> Callable[[str], str]:
    sizes = Counter[str]()
    for file in files:
        sizes[file.layer] += file.size
    alone = {name for name, size in sizes.most_common(_MOST_LARGE) if size > _LARGE}
    alone |= {BASE_LAYER, OWN_LAYER, RECORDS_LAYER}
    return lambda name: name if name in alone else f"small packages {zlib.crc32(name.encode()) % _SHARED_LAYERS}"


def _earlier_layers(folder: Path) -> dict[str, Blob]:
    found: dict[str, Blob] = {}
    for path in folder.glob("*.oci.tar"):
        with suppress(InputError):
            found |= {layer.digest: layer for layer in read_archive(path).layers}
    return found


@dataclass(frozen=True)
class _Packer:
    assembly: Assembly
    earlier: dict[str, Blob]
    notes: Path
    """This folder remembers which digests each set of files has given."""
    work: Path
    bar: Bar

    def layer(self, files: Sequence[File]) -> tuple[str, Blob]:
        """Return the sha256 of the files' tar archive, and that archive compressed."""
        note = self.notes / f"{self.assembly.key_of(files)}.layer.oci"
        with suppress(OSError, ValueError, KeyError):
            content, digest = note.read_text().split()
            if self.earlier[digest].is_intact:
                self.bar.advance(sum(file.size for file in files))
                return content, self.earlier[digest]
        plain, path = hashlib.sha256(), self.work / note.name
        with path.open("wb") as packed:
            for block in _in_blocks(oci.tar_chunks(files)):
                stop_if_asked()
                plain.update(block)
                packed.write(self.assembly.tree.codec.gzip_member(block))
                self.bar.advance(len(block))
        blob = Blob.of(LAYER_TYPE, File("", REGULAR_FILE, path.stat().st_size, chunks=partial(read_chunks, path)))
        write_atomic(note, f"{plain.hexdigest()} {blob.digest}\n")
        return plain.hexdigest(), blob


def _in_blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = bytearray()
    for chunk in chunks:
        rest += chunk
        while len(rest) >= BLOCK:
            yield bytes(rest[:BLOCK])
            del rest[:BLOCK]
    if rest:
        yield bytes(rest)


def _files_of(layer: Blob, plain: Path) -> list[File]:
    """Return a layer's files. A damaged layer has none, so `verify` names them as missing."""
    packed = plain.with_suffix(".gz")
    with packed.open("wb") as file:
        file.writelines(layer.file.chunks())
    try:
        with gzip.open(packed) as source, plain.open("wb") as target:
            shutil.copyfileobj(source, target)
        return [replace(file, layer=plain.stem) for file in oci.read_tar(plain)]
    except (gzip.BadGzipFile, EOFError, zlib.error, tarfile.TarError):
        return []
    finally:
        packed.unlink()


def _is_a_tree(files: Sequence[File]) -> bool:
    """Return whether the files can be unpacked without writing through a link or outside the folder."""
    folders = {"", *(file.path for file in files if stat.S_ISDIR(file.mode))}
    return all(f.path.rpartition("/")[0] in folders and not {"", ".", ".."} & set(f.path.split("/")) for f in files)
