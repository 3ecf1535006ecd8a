"""Filling a Hugging Face cache, for nodes that have no network."""

import os
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from torchkiln.cluster.models import MODELS_MARKER, hub_cache, unfinished_mark
from torchkiln.net.urls import redact
from torchkiln.project.model import Project
from torchkiln.system.errors import InputError, Unavailable
from torchkiln.system.files import write_atomic
from torchkiln.system.waiting import waiting_for

# A repository often holds the same weights for several frameworks.
_NOT_FOR_TORCH = ("*.h5", "*.msgpack", "*.ot", "*.tflite", "*.onnx*", "*.gguf", "onnx/*", "openvino/*", "coreml/*")


def download_model(project: Project, name: str, revision: str, include: Sequence[str]) -> Path:
    """Return the folder of the model's files."""
    home, hub = project.settings.models_dir, hub_cache(project)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        with waiting_for("the Hugging Face hub"):
            files = huggingface_hub.HfApi().model_info(name, revision=revision or None).siblings or []
        wanted = wanted_files([file.rfilename for file in files], include)
        if not wanted:
            raise InputError(f"{name} has no file that matches {', '.join(include) or 'torch'}", "change --include")
        write_atomic(unfinished_mark(hub, name), "")
        folder = huggingface_hub.snapshot_download(
            name, revision=revision or None, cache_dir=hub, allow_patterns=wanted
        )
    except errors.HFValidationError as error:
        raise InputError(f"{name!r} cannot be a model's name", "write it as OWNER/MODEL") from error
    except errors.HfHubHTTPError as error:
        if error.response is not None and error.response.status_code in (401, 403, 404):
            hint = "check the name and the revision; a gated or private model needs HF_TOKEN"
            raise InputError(f"the hub does not give out {name}", hint, _first_line(error)) from error
        raise _no_hub(error) from error
    except Exception as error:  # its HTTP library's errors pass through
        if isinstance(error, InputError) or (isinstance(error, OSError) and error.errno):
            raise
        raise _no_hub(error) from error
    unfinished_mark(hub, name).unlink(missing_ok=True)
    if revision:  # a program that names no revision asks for main, and offline only this file says what that is
        write_atomic(Path(folder).parents[1] / "refs/main", Path(folder).name)
        project.reporter.note(f"offline, {name} now loads as commit {Path(folder).name[:12]}")
    write_atomic(
        (home if hub == home / "hub" else hub) / MODELS_MARKER, "torchkiln's jobs use this cache, with no network.\n"
    )
    return Path(folder)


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
