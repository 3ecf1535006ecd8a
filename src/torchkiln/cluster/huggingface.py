"""Filling a Hugging Face cache, for nodes that have no network."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from torchkiln.cluster.models import MODELS_MARKER, HubRepository, Kind, hub_cache
from torchkiln.net.urls import redact
from torchkiln.project.model import Project
from torchkiln.system.errors import InputError, Unavailable
from torchkiln.system.files import write_atomic
from torchkiln.system.waiting import waiting_for

# A repository often holds the same weights for several frameworks.
_NOT_FOR_TORCH = ("*.h5", "*.msgpack", "*.ot", "*.tflite", "*.onnx*", "*.gguf", "onnx/*", "openvino/*", "coreml/*")


def resolve_repository(kind: Kind, name: str, revision: str, include: Sequence[str]) -> HubRepository:
    """Return a repository at the commit that a branch or a tag has now."""
    with _asking_the_hub(kind, name), waiting_for("the Hugging Face hub"):
        commit = huggingface_hub.HfApi().repo_info(name, repo_type=kind, revision=revision or None).sha
    return HubRepository(kind=kind, name=name, commit=commit or "", include=tuple(include))


def fetch_repository(project: Project, repository: HubRepository) -> Path:
    """Put a repository's files into the cache, and return their folder."""
    hub, kind, name, commit = hub_cache(project), repository.kind, repository.name, repository.commit
    with _asking_the_hub(kind, name):
        with waiting_for("the Hugging Face hub"):
            api = huggingface_hub.HfApi()
            info = (api.model_info if kind == "model" else api.dataset_info)(name, revision=commit)
        wanted = [file.rfilename for file in info.siblings or []]
        if kind == "model" or repository.include:
            wanted = wanted_files(wanted, repository.include)
        if not wanted:
            matched = ", ".join(repository.include) or "torch"
            raise InputError(f"{name} has no file that matches {matched}", "change --include")
        write_atomic(repository.unfinished_mark(hub), "")
        patterns = list(map(glob.escape, wanted))
        huggingface_hub.snapshot_download(name, repo_type=kind, revision=commit, cache_dir=hub, allow_patterns=patterns)
    repository.unfinished_mark(hub).unlink(missing_ok=True)
    return repository.files_in(hub)


def serve_offline(project: Project, repository: HubRepository) -> None:
    """Make jobs load a fetched repository by its bare name, with no network."""
    home, hub = project.settings.models_dir, hub_cache(project)
    if repository.commit_served_by(hub) not in ("", repository.commit):
        project.reporter.note(f"offline, {repository.name} now loads as commit {repository.commit[:12]}")
    write_atomic(repository.main_in(hub), repository.commit)
    marker = (home if hub == home / "hub" else hub) / MODELS_MARKER
    write_atomic(marker, "torchkiln's jobs use this cache, with no network.\n")


@contextmanager
def _asking_the_hub(kind: Kind, name: str) -> Iterator[None]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        yield
    except errors.HFValidationError as error:
        raise InputError(f"{name!r} cannot be a {kind}'s name", f"write it as OWNER/{kind.upper()}") from error
    except errors.HfHubHTTPError as error:
        if error.response is not None and error.response.status_code in (401, 403, 404):
            hint = f"check the name and the revision; a gated or private {kind} needs HF_TOKEN"
            raise InputError(f"the hub does not give out {name}", hint, _first_line(error)) from error
        raise _no_hub(error) from error
    except Exception as error:  # its HTTP library's errors pass through
        if isinstance(error, InputError) or (isinstance(error, OSError) and error.errno):
            raise
        raise _no_hub(error) from error


def wanted_files(files: Sequence[str], include: Sequence[str]) -> list[str]:
    if include:
        return [file for file in files if any(fnmatch(file, pattern) for pattern in include)]
    safe = {Path(file).parent for file in files if file.endswith(".safetensors")}
    return [
        file
        for file in files
        if not any(fnmatch(file, pattern) for pattern in _NOT_FOR_TORCH)
        and not ("pytorch_model" in file and ".bin" in file and Path(file).parent in safe)
    ]


def _no_hub(error: Exception) -> Unavailable:
    hint = "run this on a node with a network, and without HF_HUB_OFFLINE; HF_ENDPOINT names a mirror"
    return Unavailable("the Hugging Face hub does not answer", hint, _first_line(error))


def _first_line(error: Exception) -> str:
    return redact(str(error).strip().partition("\n")[0])
