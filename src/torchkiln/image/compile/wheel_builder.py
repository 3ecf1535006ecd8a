"""Running one package's own build, with nothing in reach but what the lock names."""

import os
import re
import shutil
import socket
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

from torchkiln.catalog.gpu_architectures import number_of
from torchkiln.image.compile.compilers import compiler_variables, install_compilers
from torchkiln.image.compile.diagnosis import first_error, has_compiler_error
from torchkiln.image.formats.fatbin import gpu_code_under
from torchkiln.image.packages.staging import Staging
from torchkiln.image.plan import BuildPlan
from torchkiln.lock.artifacts import requirement_artifact, source_tree
from torchkiln.lock.model import PipPackage, SourceBuild
from torchkiln.net.downloads import fetch
from torchkiln.net.urls import redact
from torchkiln.project.model import Project
from torchkiln.project.uv import run_uv
from torchkiln.spec.rules import COMPILER_MEMORY
from torchkiln.system.assets import CONTAINERS
from torchkiln.system.errors import ToolFailed
from torchkiln.system.files import LOG_FILES, ignore_in_git, remove_tree
from torchkiln.system.limits import compiler_jobs
from torchkiln.system.reporter import Bar

# One compiler process can take this many GB.
_FOR_CUDA, _FOR_TORCH, _FOR_C = 3, 2, 1
_FOR_CARGO = ("CARGO_HOME", "CARGO_HTTP_PROXY", "CARGO_HTTP_CAINFO", "SSL_CERT_FILE")
# Wheels cannot hold an earlier time than 1980.
_EPOCH = "315532800"


@dataclass
class WheelBuilder:
    project: Project
    plan: BuildPlan
    staging: Staging
    package: PipPackage
    offline: bool

    def __post_init__(self) -> None:
        self.build: SourceBuild = self.plan.builds[self.package.name]
        self.log = self.project.settings.logs_dir / f"build-{self.plan.name}-{self.package.name}.log"
        self._asks_for_a_gpu = False

    def run(self) -> Path:
        """Return the wheel. A setup.py that makes no kernels because it sees no GPU is run again, and shown one."""
        ignore_in_git(self.log.parent, LOG_FILES)
        self.log.write_text("")
        try:
            wheel = self._attempt(pretend=False)
        except ToolFailed:
            if not self._asks_for_a_gpu or has_compiler_error(self.log.read_text(encoding="utf-8")):
                raise
            return self._attempt(pretend=True)
        if self._asks_for_a_gpu and not self._has_gpu_code(wheel):
            with suppress(ToolFailed):  # the first wheel then stands, and is judged as one without kernels
                return self._attempt(pretend=True)
        return wheel

    def _attempt(self, *, pretend: bool) -> Path:
        project, package, work = self.project, self.package, self.staging.work / "build"
        remove_tree(work)
        tree = source_tree(project, self.plan.lock, package, work / "tree", offline=self.offline)
        python = self._install_requirements(work)
        env = self._variables(work)
        script = (tree / "setup.py").read_bytes() if (tree / "setup.py").is_file() else b""
        self._asks_for_a_gpu = (
            "FORCE_CUDA" in env
            and b"Extension" in script
            and bool(re.search(rb"cuda\.(is_av|device_count|get_device)", script))
        )
        if pretend:
            env["TORCHKILN_PRETEND_GPU"] = str(number_of(self.plan.gpu_arch[0]))
        out = Path(mkdtemp(dir=self.staging.work))
        arguments: list[str | Path] = ["build", "--wheel", "--no-sources", "--no-build-isolation", "--offline"]
        arguments += ["--python", python, "--out-dir", out, tree]
        stage = project.reporter.stage(f"Building {package.name} from source (log: {project.label(self.log)})")
        with _no_network() as proxies, stage as bar, self.log.open("a", encoding="utf-8", buffering=1) as log:

            def on_line(line: str) -> None:
                log.write(f"{self._masked(line)}\n")
                _show_progress(bar, line)

            done = run_uv(project, arguments, work, env=env | proxies, on_line=on_line, inherit=False)
        if done.code:
            excerpt, hint = first_error(
                self._masked(done.stdout).replace(f"{tree}/", "").replace(str(self.staging.root), "")
            )
            message = f"building {package.name} {package.version} failed; the whole log is {project.label(self.log)}"
            raise ToolFailed(message, hint, excerpt)
        return next(out.glob("*.whl"))

    def _masked(self, text: str) -> str:
        for name, value in self.plan.build_secrets.items():
            text = text.replace(value, self.plan.build_variables[name])
        return redact(text)

    def _install_requirements(self, work: Path) -> Path:
        """Install the build requirements into a venv, which sees the environment if needed. Return its Python."""
        project, python = self.project, work / "tools/bin/python"
        artifacts = [requirement_artifact(project, self.plan.lock, each) for each in self.build.requires]
        files = fetch(project.http, project.cache, artifacts, "Downloading build requirements", offline=self.offline)
        steps: list[list[str | Path]] = [
            [
                "venv",
                *["--system-site-packages"] * bool(self.build.uses),
                "--python",
                self.staging.python,
                work / "tools",
            ]
        ]
        for are_wheels in (True, False):
            if batch := [file for file in files if (file.suffix == ".whl") == are_wheels]:
                steps.append(["pip", "install", "--python", python, "--no-deps", "--no-build-isolation", *batch])
        for step in steps:
            done = run_uv(project, [*step, "--offline", "--no-cache"], work)
            done.require(f"installing the build requirements of {self.package.name}")
        return python

    def _variables(self, work: Path) -> dict[str, str]:
        build, plan = self.build, self.plan
        path = [work / "bin", work / "cuda/bin", work / "tools/bin"]
        variables = {"CC": "false", "CXX": "false"}  # so that the host's are never used unnoticed
        if build.compilers:
            compilers = install_compilers(self.project, plan, build.compilers, self.staging.work, offline=self.offline)
            variables = compiler_variables(plan, build, self.staging, compilers, work)
            path.append(compilers / "bin")
        path.append(self.staging.environment / "bin")
        path += [plan.site_compiler.path.parent] if plan.site_compiler and "ROCM_PATH" in variables else []
        git = shutil.which("git")
        usual = _FOR_CUDA if build.cuda != "no" else _FOR_TORCH if "torch" in build.uses else _FOR_C
        jobs = str(compiler_jobs(os.environ, self.project.jobs, COMPILER_MEMORY.get(self.package.name, usual) << 30))
        return variables | {
            "PATH": os.pathsep.join([*map(str, path), os.defpath, *([str(Path(git).parent)] if git else [])]),
            "HOME": str(work),
            "LANG": "C.UTF-8",
            "SOURCE_DATE_EPOCH": _EPOCH,
            "PYTHONHASHSEED": "0",
            "PYTHONNOUSERSITE": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUNBUFFERED": "1",
            "PYTHONPATH": str(CONTAINERS / "compile"),
            "GIT_CEILING_DIRECTORIES": str(work),
            **dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), ""),
            **dict.fromkeys(("MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL", "CARGO_BUILD_JOBS"), jobs),
            **plan.build_variables,
            **plan.build_secrets,
        }

    def _has_gpu_code(self, wheel: Path) -> bool:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder := Path(mkdtemp(dir=self.staging.work)))
        return bool(gpu_code_under(folder))


def _show_progress(bar: Bar, line: str) -> None:
    """Follow ninja's count of finished steps, which starts again for each extension."""
    if found := re.match(r"\[(\d+)/(\d+)\] ", line):
        if found[1] == "1":
            bar.extend(int(found[2]))
        bar.advance()


@contextmanager
def _no_network() -> Iterator[dict[str, str]]:
    """Yield a proxy that refuses all. Cargo alone gets past it, since Cargo.lock holds its crates by hash."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        names = [spelt for name in ("http_proxy", "https_proxy", "all_proxy") for spelt in (name, name.upper())]
        proxies = dict.fromkeys(names, f"http://127.0.0.1:{closed.getsockname()[1]}")
        cargo = {name: value for name, value in os.environ.items() if name in _FOR_CARGO}
        cargo = {
            "CARGO_HOME": str(Path.home() / ".cargo"),
            "CARGO_HTTP_PROXY": os.environ.get("https_proxy", ""),
        } | cargo
        yield proxies | {"no_proxy": "", "NO_PROXY": "", **cargo}
