"""Running uv with the user's network and none of their other options."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import tomli_w
from uv import find_uv_bin

from torchkiln.project.model import Project
from torchkiln.system import process
from torchkiln.system.cache import Bucket

# Many older setup.py files import pkg_resources, which setuptools 81 and later lack.
BUILD_CONSTRAINT = "setuptools<81"


def run_uv(
    project: Project,
    arguments: process.Argv,
    work: Path,
    *,
    indexes: Sequence[str] = (),
    metadata: Sequence[dict[str, object]] = (),
    env: dict[str, str] | None = None,
    inherit: bool = True,
    on_line: Callable[[str], None] | None = None,
) -> process.ProcessResult:
    """Run uv in `work`. A package comes from the first of `indexes` that has it, else from PyPI.

    `metadata` is taken on trust for the packages that it names. Without `inherit`, uv gets none of the user's
    variables. `on_line` gets each line that it prints, on either stream.
    """
    # In a private file, since any user of a login node can read a command line.
    config = work / "uv.toml"
    defaults = [(url, False) for url in indexes] + [(project.mirrors.pip_index, True)]
    entries = [{"url": url, "default": default} for url, default in defaults]
    config.write_text(tomli_w.dumps({"index": entries, "dependency-metadata": list(metadata)}), encoding="utf-8")
    no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    environment = (project.mirrors.tool_environment() if inherit else {}) | {
        **dict.fromkeys(("NO_PROXY", "no_proxy"), f"127.0.0.1,{no_proxy}"),
        "TMPDIR": str(work),
        "UV_CACHE_DIR": str(project.cache.path(Bucket.TOOL_CACHES) / "uv"),
        "UV_CONCURRENT_DOWNLOADS": "16",  # its usual 50 are no quicker, and a name server may drop so many look-ups
        "UV_CONCURRENT_INSTALLS": str(project.jobs),
        "UV_CONFIG_FILE": str(config),
        "UV_HTTP_TIMEOUT": "180",
        "UV_NO_PROGRESS": "1",
        "UV_NO_WRAP": "1",
        "UV_PYTHON_DOWNLOADS": "never",
        "UV_SYSTEM_CERTS": "1",
        "RAYON_NUM_THREADS": str(project.jobs),
    }
    argv = [find_uv_bin(), "--color", "never", *arguments]
    return process.capture(argv, env=environment | (env or {}), cwd=work, on_line=on_line, merge_stderr=bool(on_line))
