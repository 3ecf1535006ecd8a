"""Reaching the Docker daemon, with the SDK's failures as ours."""

import io
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import docker
import requests
from docker.errors import DockerException, ImageNotFound

from torchkiln.errors import InputError, ToolFailed, Unavailable

# The daemon says nothing while it unpacks a layer of several gigabytes.
_PATIENCE_SECONDS = 3600


@cache
def connect() -> docker.DockerClient:
    try:
        client = docker.from_env(timeout=10)
        client.ping()
    except (DockerException, requests.RequestException) as error:
        hint = "start one or set DOCKER_HOST; the default format, sif, needs no daemon"
        raise Unavailable("no Docker daemon answers", hint, str(error)) from error
    client.api.timeout = _PATIENCE_SECONDS
    return client


@contextmanager
def daemon(doing: str) -> Iterator[docker.DockerClient]:
    try:
        yield connect()
    except ImageNotFound as error:
        raise InputError(
            "the Docker daemon does not have that image", "build it again", str(error.explanation)
        ) from error
    except (DockerException, requests.RequestException) as error:
        raise ToolFailed(f"Docker failed at {doing}", "", str(getattr(error, "explanation", None) or error)) from error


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
    with daemon("removing the image") as client, suppress(ImageNotFound):
        client.images.remove(tag)


def read_file(tag: str, path: Path) -> bytes:
    with daemon("reading the image") as client:
        container = client.containers.create(tag)
        try:
            with tarfile.open(fileobj=io.BytesIO(b"".join(container.get_archive(str(path))[0]))) as archive:
                return (archive.extractfile(path.name) or io.BytesIO()).read()
        finally:
            container.remove()
