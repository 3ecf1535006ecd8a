"""One list of conda specs, and how conda-lock is run on it."""

import json
import os
import re
import sys
from collections.abc import Sequence
from functools import partial
from tempfile import TemporaryDirectory

import yaml

from torchkiln.conda.channels import Channels
from torchkiln.conda.lockfile import CondaPackage, dependency_closure, parse_conda_lock
from torchkiln.conda.toolchain import tool
from torchkiln.lock.model import CONDA_FILE
from torchkiln.net.mirrors import MIRROR_HINT
from torchkiln.project.memo import memoize_on_disk
from torchkiln.project.model import Project
from torchkiln.system import process
from torchkiln.system.cache import Bucket
from torchkiln.system.errors import KilnError, ToolFailed, Unavailable, Unsatisfiable
from torchkiln.system.text import Origin


class CondaProblem:
    """conda-lock solves it, in several seconds. rattler is quick, and tells what conda-lock is likely to answer."""

    def __init__(self, project: Project, channels: Channels, specs: Sequence[str], virtual: dict[str, str]) -> None:
        self._project, self._channels, self._specs, self._virtual = project, channels, specs, virtual
        self.expected = tuple(
            CondaPackage(
                name=record.name.normalized,
                version=str(record.version),
                url=channels.stored_address(record.url),
                sha256=(record.sha256 or b"").hex(),
                depends={re.split(r"[^\w.+-]", each)[0]: "" for each in record.depends},
                origin=Origin("the new conda lock"),
            )
            for record in sorted(channels.solve(specs, virtual), key=lambda record: record.name.normalized)
        )

    def solve(self) -> str:
        """Return the text of conda-lock.yml. An earlier answer holds for as long as rattler expects the same."""
        run = partial(_run_conda_lock, self._project, self._channels, self._specs, self._virtual)
        question = [self._specs, self._virtual, self._channels.stored, [(p.url, p.sha256) for p in self.expected]]
        return memoize_on_disk(self._project, question, run) if self.expected else run()

    def was_expected(self, text: str | None) -> bool:
        return text is not None and _identities(parse_conda_lock(text, CONDA_FILE)) == _identities(self.expected)


def _identities(packages: Sequence[CondaPackage]) -> set[tuple[str, str, str]]:
    return {(package.name, package.version, package.sha256) for package in packages}


def _run_conda_lock(project: Project, channels: Channels, specs: Sequence[str], virtual: dict[str, str]) -> str:
    micromamba = tool(project, "micromamba")
    variables = {f"TORCHKILN_CHANNEL_{number}": url for number, url in enumerate(channels.urls)}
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
            *(sys.executable, "-m", "conda_lock", "lock", "--conda", micromamba, "--file", "environment.yml"),
            *("--virtual-package-spec", "virtual.yml", "--pypi_to_conda_lookup_file", f"file://{work}/names.json"),
        ]
        # conda-lock makes an address of this folder without quoting it, so it cannot be in a path with a space.
        with TemporaryDirectory(prefix="torchkiln-", dir="/tmp") as small:
            done = process.capture(argv, env=env | {"TMPDIR": small}, cwd=work)
        if done.code:
            raise _failure(done)
        text = (work / CONDA_FILE).read_text(encoding="utf-8")
    for name, stored in zip(variables, channels.stored, strict=True):
        text = text.replace(f"${{{name}}}", stored)
    text = re.sub(r"(?m)^(  url: )(\w+://.*)", lambda found: found[1] + _stored(channels, found[2]), text)
    return _without_implied_pip(text, specs)


def _stored(channels: Channels, url: str) -> str:
    return url if url.startswith(tuple(f"{stored}/" for stored in channels.stored)) else channels.stored_address(url)


def _without_implied_pip(text: str, specs: Sequence[str]) -> str:
    """micromamba makes Python depend on pip, which brings in packages that a freeze would rather pin itself."""
    header, *blocks = re.split(r"(?m)^(?=- name: )", text)
    blocks = [block.replace("    pip: ''\n", "") if block.startswith("- name: python\n") else block for block in blocks]
    packages = parse_conda_lock(header + "".join(blocks), CONDA_FILE)
    needed = dependency_closure((spec.split()[0] for spec in specs), packages)
    return header + "".join(block for block, package in zip(blocks, packages, strict=True) if package in needed)


def _failure(done: process.ProcessResult) -> KilnError:
    output = done.stdout + done.stderr
    # conda-lock shows the solver's JSON log, and then a traceback of its own.
    logged = [json.loads(message) for message in re.findall(r'"message": (".*"),?$', output, re.MULTILINE)]
    lines = max(logged, key=len, default=output.partition("Traceback")[0] or done.tail).strip().splitlines()
    if '"solver_problems"' in output:
        # The top of the solver's tree names the packages that clash; the rest lists every build it tried.
        top = [line.strip()[:200] for line in lines if re.match(r"\s*[├└]", line)]
        top = top[:20] + [line for line in top[20:] if "__glibc" in line][:1]
        message = "the conda packages cannot be installed together"
        return Unsatisfiable(message, "loosen or remove a pin", "\n".join(top or lines[:20]))
    if re.search(r"Download error|Transfer finalized|[Ss]ubdir .* not loaded", output):
        return Unavailable("conda-lock could not read the channels", MIRROR_HINT, "\n".join(lines[:3]))
    return ToolFailed(f"conda-lock failed with exit code {done.code}", "", "\n".join(lines[-12:]))
