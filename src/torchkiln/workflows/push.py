"""Uploading an image to a registry. Only the blobs that it lacks are sent."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from torchkiln.image.formats.file import File
from torchkiln.image.formats.oci_archive import REGULAR_FILE, Blob, OciImage, read_archive
from torchkiln.image.outputs.image import Image
from torchkiln.net.registry import Reference
from torchkiln.net.upload import Uploader
from torchkiln.project.model import Project
from torchkiln.system.errors import InputError
from torchkiln.system.files import read_chunks
from torchkiln.system.reporter import Bar
from torchkiln.system.tasks import in_parallel, stop_if_asked

_CONNECTIONS = 4


@dataclass(frozen=True)
class Pushed:
    reference: str
    """A runtime pulls the image by this name."""
    digest: str
    bytes: int
    sent_bytes: int


def push_image(project: Project, image: Image, destination: str, *, dry_run: bool) -> Pushed:
    reference = Reference.parse(destination.removeprefix("oras://"))
    if reference.digest:
        raise InputError(f"{destination} has a digest, which only the image can decide", "give a tag, as in NAME:1")
    if not reference.host:  # a slip of the pen must not publish an image
        raise InputError(f"{destination} names no registry", f"write it out, as in docker.io/{destination}")
    contents, uploader = _contents(project, image), Uploader(project.http, reference)
    blobs = list({blob.digest: blob for blob in (*contents.layers, contents.config)}.values())
    with project.reporter.stage(f"Asking {reference.host} what it has"):
        # The first request logs in for the others.
        there = [uploader.has_blob(blobs[0].digest)]
        there += in_parallel([partial(uploader.has_blob, blob.digest) for blob in blobs[1:]], _CONNECTIONS)
    missing = [blob for blob, is_there in zip(blobs, there, strict=True) if not is_there]
    sent = sum(blob.file.size for blob in missing)
    if not dry_run:
        with project.reporter.stage("Uploading", sent, in_bytes=True) as bar:
            calls = [partial(uploader.send_blob, b.digest, b.file.size, partial(_counted, b, bar)) for b in missing]
            in_parallel(calls, _CONNECTIONS)
        uploader.send_manifest(contents.manifest.descriptor["mediaType"], contents.manifest.file.read())
    name = f"{'oras://' if image.kind == 'sif' else ''}{reference}{'' if reference.tag else ':latest'}"
    return Pushed(name, contents.manifest.digest, sum(blob.file.size for blob in blobs), sent)


def _contents(project: Project, image: Image) -> OciImage:
    if image.kind == "oci":
        return read_archive(image.path)
    if image.kind != "sif" or not image.path.is_file():
        raise InputError(
            f"{project.label(image.path)} is neither an OCI archive nor a SIF", "build it with --format oci"
        )
    # These are the types that `apptainer pull oras://` looks for.
    file = File("", REGULAR_FILE, image.size, chunks=partial(read_chunks, image.path))
    title = {"org.opencontainers.image.title": image.path.name}
    with project.reporter.stage("Reading the image"):
        layer = Blob.of("application/vnd.sylabs.sif.layer.v1.sif", file, title)
    return OciImage.of(Blob.of_json("application/vnd.sylabs.sif.config.v1+json", {}), [layer])


def _counted(blob: Blob, bar: Bar) -> Iterator[bytes]:
    for chunk in blob.file.chunks():
        stop_if_asked()
        yield chunk
        bar.advance(len(chunk))
