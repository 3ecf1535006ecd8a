"""One list of conda specs, and how conda-lock is run on it."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import rattler
import yaml

from torchkiln.conda.channels import Channels, runs_on
from torchkiln.conda.lockfile import CondaPackage, dependency_closure, parse_conda_lock
from torchkiln.conda.toolchain import tool
from torchkiln.lock.conflict import CondaConflict, Conflict, Kind, read_conda_lock_failure
from torchkiln.lock.model import CONDA_FILE
from torchkiln.project.memo import memoize_on_disk
from torchkiln.project.model import Project
from torchkiln.spec.conda_syntax import is_within
from torchkiln.system import process
from torchkiln.system.cache import Bucket
from torchkiln.system.errors import KilnError, Unsatisfiable
from torchkiln.system.text import Origin

_BLOCK = re.compile(r"(?m)^(?=- name: )")
# conda-lock is soon over, and collecting garbage would take a quarter of its time.
_CONDA_LOCK = "import atexit, gc; gc.disable(); atexit.register(gc.freeze); import conda_lock; conda_lock.main()"


class CondaProblem:
    """rattler picks the packages, which is quick. conda-lock then solves among those alone, and writes the lock.

    conda-lock gets the whole channels, which take it seconds to read, only if that might give a better answer.
    """

    def __init__(self, project: Project, channels: Channels, specs: Sequence[str], virtual: dict[str, str]) -> None:
        self._project, self._channels, self._specs, self._virtual = project, channels, specs, virtual
        self._picked = sorted(channels.solve(specs, virtual), key=lambda record: record.name.normalized)
        self.expected = tuple(
            CondaPackage(
                name=record.name.normalized,
                version=str(record.version),
                url=channels.stored_address(record.url),
                sha256=(record.sha256 or b"").hex(),
                depends={re.split(r"[^\w.+-]", each)[0]: "" for each in record.depends},
                origin=Origin("the new conda lock"),
            )
            for record in self._picked
        )

    def solve(self) -> str:
        """Return the text of conda-lock.yml. An earlier answer holds for as long as rattler expects the same."""
        question = [self._specs, self._virtual, self._channels.stored, [(p.url, p.sha256) for p in self.expected]]
        return memoize_on_disk(self._project, question, self._solve) if self.expected else self._solve()

    def _solve(self) -> str:
        run = partial(_run_conda_lock, self._project, self._channels, self._specs, self._virtual)
        # conda-lock makes an address of this folder without quoting it, so it cannot be in a path with a space.
        with TemporaryDirectory(prefix="torchkiln-", dir="/tmp") as temporary:
            if excerpts := self._channels.write_excerpts(self._enough_for_conda_lock(), Path(temporary)):
                with suppress(KilnError):
                    return run(excerpts, temporary)
            return run(self._channels.urls, temporary)

    def _enough_for_conda_lock(self) -> list[rattler.RepoDataRecord]:
        """Return the picks with pip, which micromamba adds to every Python, or nothing if a spec was held back.

        Where the specs cannot all have their newest release, rattler may go much further back than conda-lock does.
        """
        picked = {record.name.normalized: record for record in self._picked}
        python = ".".join(str(picked["python"].version).split(".")[:2]) if "python" in picked else ""
        wanted = {spec.name.normalized: spec for spec in map(rattler.MatchSpec, self._specs)} if picked else {}
        for name, records in self._channels.records(wanted).items():
            newer = (each for each in records if each.version > picked[name].version and wanted[name].matches(each))
            if any(not python or runs_on(each, python) for each in newer):
                return []
        return self._picked and self._channels.solve([*self._specs, "pip"], self._virtual, self._picked)


def are_the_same(first: Sequence[CondaPackage], second: Sequence[CondaPackage]) -> bool:
    return {(p.name, p.version, p.sha256) for p in first} == {(p.name, p.version, p.sha256) for p in second}


def _run_conda_lock(
    project: Project,
    channels: Channels,
    specs: Sequence[str],
    virtual: dict[str, str],
    urls: Sequence[str],
    temporary: str,
) -> str:
    """Return the lock, with the channels' stored addresses. `urls` says where conda-lock is to read each channel."""
    micromamba = tool(project, "micromamba")
    variables = {f"TORCHKILN_CHANNEL_{number}": url for number, url in enumerate(urls)}
    inputs = {
        "environment.yml": {
            "channels": [f"${{{name}}}" for name in variables],
            "platforms": [project.platform.conda_subdir],
            "dependencies": list(specs),
        },
        "virtual.yml": {"subdirs": {project.platform.conda_subdir: {"packages": virtual}}},
    }
    with project.cache.scratch() as work, project.reporter.stage("Solving the conda packages"):
        for name, content in inputs.items():
            (work / name).write_text(yaml.safe_dump(content), encoding="utf-8")
        # Given no table of names, conda-lock downloads one; it is only used for pip packages.
        (work / "names.json").write_text("{}")
        env = project.mirrors.tool_environment() | variables
        env |= {
            "MAMBA_ROOT_PREFIX": str(work / "mamba"),
            "CONDA_FLAGS": "--no-rc",
            "CONDA_OVERRIDE_CUDA": virtual.get("__cuda", ""),
            "CONDA_OVERRIDE_GLIBC": virtual["__glibc"],
            "PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path)),  # as this process finds conda-lock
            "XDG_CACHE_HOME": str(project.cache.path(Bucket.TOOL_CACHES)),
        }
        if project.mirrors.ca_bundle:
            env["MAMBA_SSL_VERIFY"] = project.mirrors.ca_bundle
        argv: process.Argv = [
            *(sys.executable, "-c", _CONDA_LOCK, "lock", "--conda", micromamba, "--file", "environment.yml"),
            *("--virtual-package-spec", "virtual.yml", "--pypi_to_conda_lookup_file", f"file://{work}/names.json"),
        ]
        done = process.capture(argv, env=env | {"TMPDIR": temporary}, cwd=work)
        if done.code:
            raise read_conda_lock_failure(done)
        text = (work / CONDA_FILE).read_text(encoding="utf-8")
    for (name, url), stored in zip(variables.items(), channels.stored, strict=True):
        text = text.replace(f"  url: {url}/", f"  url: {stored}/").replace(f"${{{name}}}", stored)
    text = re.sub(r"(?m)^(  url: )(\w+://.*)", lambda found: found[1] + _stored(channels, found[2]), text)
    return _without_implied_pip(text, specs)


def _stored(channels: Channels, url: str) -> str:
    return url if url.startswith(tuple(f"{stored}/" for stored in channels.stored)) else channels.stored_address(url)


def _without_implied_pip(text: str, specs: Sequence[str]) -> str:
    """Return the lock without the pip that micromamba adds to Python. A freeze would rather pin what that brings."""
    header, *blocks = _BLOCK.split(text)
    blocks = [block.replace("    pip: ''\n", "") if block.startswith("- name: python\n") else block for block in blocks]
    return _pruned(header + "".join(blocks), specs)


def without_replaced(text: str, specs: Sequence[str], replaced: Mapping[str, str]) -> str:
    """Return the lock without the packages that wheels of these versions replace, if all the others accept those."""
    for package in parse_conda_lock(text, CONDA_FILE):
        for name in package.depends.keys() & replaced.keys():
            if not is_within(replaced[name], needed := package.depends[name].partition(" ")[0]):
                message = f"conda's {package.name} {package.version} needs {name} {needed}, not {replaced[name]}"
                raise CondaConflict(Conflict(Kind.CONDA, Unsatisfiable(message, "loosen the pin"), concerns_torch=True))
    return _pruned(re.sub(rf"(?m)^    ({'|'.join(map(re.escape, replaced))}): .*\n", "", text), specs)


def _pruned(text: str, specs: Sequence[str]) -> str:
    """Return the lock with only the packages that the specs lead to."""
    header, *blocks = _BLOCK.split(text)
    packages = parse_conda_lock(text, CONDA_FILE)
    needed = dependency_closure((re.split(r"[ <>=!~]", spec)[0] for spec in specs), packages)
    return header + "".join(block for block, package in zip(blocks, packages, strict=True) if package in needed)
