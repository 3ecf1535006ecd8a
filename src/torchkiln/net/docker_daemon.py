"""Reaching the Docker daemon, with the SDK's failures as ours. The SDK is slow to import, so it loads on first use."""

import io
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchkiln.system.errors import InputError, ToolFailed, Unavailable
from torchkiln.system.waiting import waiting_for

if TYPE_CHECKING:
    from docker import DockerClient

# The daemon says nothing while it unpacks a layer of several gigabytes.
_PATIENCE_SECONDS = 3600


@cache
def connect() -> "DockerClient":
    import docker
    import requests

    try:
        with waiting_for("the Docker daemon"):
            client = docker.from_env(timeout=10)
            client.ping()
    except (docker.errors.DockerException, requests.RequestException) as error:
        hint = "start one or set DOCKER_HOST; the default format, sif, needs no daemon"
        raise Unavailable("no Docker daemon answers", hint, str(error)) from error
    client.api.timeout = _PATIENCE_SECONDS
    return client


@contextmanager
def daemon(doing: str) -> Iterator["DockerClient"]:
    from docker.errors import DockerException, ImageNotFound
    from requests import RequestException

    try:
        yield connect()
    except ImageNotFound as error:
        raise InputError(
            "the Docker daemon does not have that image", "build it again", str(error.explanation)
        ) from error
    except (DockerException, RequestException) as error:
        raise ToolFailed(f"Docker failed at {doing}", "", str(getattr(error, "explanation", None) or error)) from error


def load(archive: Iterable[bytes]) -> None:
    with daemon("loading") as client:
        # An empty chunk would end the upload, and the SDK reports a failure in its output instead of raising it.
        for event in client.api.load_image(filter(None, archive)):
            if "error" in event:
                raise ToolFailed("Docker could not load the image", "is its disk full?", event["error"])


def layers_of_images(label: str) -> list[list[str]]:
    """Return the digests of the layers, lowest first, of each image that has this label."""
    with daemon("listing its images") as client:
        return [image.attrs["RootFS"]["Layers"] for image in client.images.list(filters={"label": label})]


def has_image(tag: str) -> bool:
    with daemon("listing its images") as client:
        return bool(client.api.images(tag, quiet=True))


def image_size(tag: str) -> int:
    with daemon("inspecting the image") as client:
        return int(client.images.get(tag).attrs["Size"])


def tag_as_latest(tag: str) -> None:
    with daemon("tagging the image") as client:
        client.images.get(tag).tag(tag.rpartition(":")[0], "latest")


def remove_image(tag: str) -> None:
    with suppress(InputError), daemon("removing the image") as client:
        client.images.remove(tag)


def read_file(tag: str, path: str) -> bytes:
    with _stopped_container(tag) as container:
        content = b"".join(container.get_archive(path)[0])
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        return (archive.extractfile(Path(path).name) or io.BytesIO()).read()


def export(tag: str, target: Path) -> None:
    """Write all of an image's files as one tar archive."""
    with _stopped_container(tag) as container, target.open("wb") as archive:
        archive.writelines(container.export())


@contextmanager
def _stopped_container(tag: str) -> Iterator[Any]:
    with daemon("reading the image") as client:
        container = client.containers.create(tag)
        try:
            yield container
        finally:
            container.remove()
