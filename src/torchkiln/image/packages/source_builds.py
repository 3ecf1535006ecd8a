"""Building wheels for the packages that come only as source, against the locked torch."""

import os
import re
import shlex
import shutil
from pathlib import Path
from tempfile import mkdtemp

from packaging.requirements import Requirement
from packaging.version import Version

from torchkiln import process
from torchkiln.errors import InputError, ToolFailed
from torchkiln.files import remove_tree
from torchkiln.flavors import CORE
from torchkiln.image.formats.squashfs.tree import Tree
from torchkiln.image.packages.relocation import relocate, unpack
from torchkiln.image.packages.staging import Staging
from torchkiln.image.packages.wheels import pip_artifact
from torchkiln.image.plan import BuildPlan
from torchkiln.lock.model import Lock, PipPackage
from torchkiln.net import trees
from torchkiln.net.downloads import fetch
from torchkiln.project import Project
from torchkiln.source_folders import copy_sources
from torchkiln.spec.rules import matches
from torchkiln.text import parse_toml, read_text
from torchkiln.uv import BUILD_CONSTRAINT, run_uv

_USUAL_BUILD_TOOLS = ("setuptools", "wheel", "ninja", "packaging", "psutil")
# The last build tools that take the sloppy versions in packages such as gym 0.21.
_LENIENT_TOOLS = "setuptools<66\nwheel<0.39\n"
_TOO_STRICT = re.compile(r"valid project/version|InvalidRequirement|InvalidVersion|InvalidSpecifier")


def require_gpu_compiler(lock: Lock) -> None:
    """Refuse now what would fail after gigabytes have been downloaded."""
    names = [p.name for p in lock.record.pip if p.from_source and matches("pip.gpu_sources", p.name)]
    if not names:
        return
    variant, compiler = lock.variant, _gpu_compiler(lock)
    if variant.vendor == "cpu":
        raise InputError(f"{', '.join(names)} needs a GPU build of torch", "choose a CUDA or ROCm flavor")
    if not compiler:
        found = "none is on PATH"
    elif variant.cuda:
        release = re.search(r"release (\d+)\.\d+", process.capture([compiler, "--version"]).stdout)
        if release and release[1] == variant.cuda.partition(".")[0]:
            return
        found = f"{compiler} is {release[0] if release else 'of an unknown release'}"
    else:
        return
    needed = f"a CUDA {variant.cuda} compiler (nvcc)" if variant.cuda else "a ROCm compiler (hipcc)"
    module = f"cuda/{variant.cuda}" if variant.cuda else "rocm"
    raise InputError(
        f"{', '.join(names)} comes only as source and needs {needed}; {found}",
        f"load one (module load {module}), or name a wheel built for this torch: {names[0]} @ https://...whl",
    )


def prepare_environment(project: Project, tree: Tree, staging: Staging) -> None:
    """Unpack the layers, so that a build finds the locked torch and the image's compiler."""
    files = list(tree.files())
    # Python's build settings keep /opt/env, since they become an extension's search path for libraries.
    settings = {file.path: file for file in files if "/_sysconfigdata" in file.path}
    remove_tree(staging.root)
    unpack((settings.get(file.path, file) for file in relocate(files, staging.environment)), staging.root, project.jobs)


def build_wheel(project: Project, plan: BuildPlan, staging: Staging, package: PipPackage, *, offline: bool) -> Path:
    source = _source_tree(project, plan.lock, package, Path(mkdtemp(dir=staging.work)) / "tree", offline)
    try:
        return _build(project, plan, staging, package, source, BUILD_CONSTRAINT, offline)
    except ToolFailed as error:
        if not _TOO_STRICT.search(error.detail):
            raise
        return _build(project, plan, staging, package, source, _LENIENT_TOOLS, offline)


def _build(
    project: Project, plan: BuildPlan, staging: Staging, package: PipPackage, tree: Path, limits: str, offline: bool
) -> Path:
    work = Path(mkdtemp(dir=staging.work))
    (work / "build.in").write_text(limits)
    env = _build_variables(project, plan, staging)
    common = ["--offline"] if offline else []

    def uv(*arguments: str | Path) -> None:
        done = run_uv(project, [*arguments, *common], work, env=env)
        if done.code:
            hint = "pin a version that has a wheel for this Python, take it from conda, or load a newer compiler"
            raise ToolFailed(f"building {package.name} {package.version} from source failed", hint, done.tail)

    if trees.builds_against_torch(tree):
        # The build tools go into a venv over the environment, so that it sees torch and they stay out of the image.
        python = work / "tools/bin/python"
        uv("venv", "--system-site-packages", "--python", staging.python, work / "tools")
        uv("pip", "install", "--python", python, "--constraints", "build.in", *_build_tools(tree, plan.lock))
        env["PATH"] = f"{python.parent}:{env['PATH']}"
        isolation = ["--no-build-isolation"]
    else:
        python, isolation = staging.python, ["--build-constraints", "build.in"]
    uv("build", "--wheel", "--no-sources", "--python", python, *isolation, "--out-dir", work / "dist", tree)
    return next((work / "dist").glob("*.whl"))


def _source_tree(project: Project, lock: Lock, package: PipPackage, folder: Path, offline: bool) -> Path:
    if package.filename:
        artifacts = [pip_artifact(project, lock, package)]
        [archive] = fetch(project.http, project.cache, artifacts, f"Downloading {package.filename}", offline=offline)
        return trees.package_folder(trees.unpack(archive, folder), package.url)
    if trees.is_git(package.url):
        address = trees.GitAddress.parse(package.url)
        trees.check_out(project.http, project.cache, address, folder, offline=offline)
        return trees.package_folder(folder, package.url)
    if not (project.root / package.url).is_dir():
        raise InputError(f"{package.url}, the source of {package.name}, is gone", "restore it, or lock again")
    return copy_sources(project.root / package.url, folder)


def _build_tools(tree: Path, lock: Lock) -> list[str]:
    pyproject = tree / "pyproject.toml"
    table = parse_toml(read_text(pyproject, str(pyproject)), pyproject.name) if pyproject.is_file() else {}
    declared = {Requirement(line).name.lower(): line for line in table.get("build-system", {}).get("requires", ())}
    # The locked torch, NumPy and setuptools are the ones to compile against.
    locked = {*CORE, "numpy", "setuptools"} & {*lock.versions, *lock.record.torch}
    tools = {name: name for name in _USUAL_BUILD_TOOLS} | declared
    return [line for name, line in tools.items() if name not in locked or (name == "setuptools" and line != name)]


def _build_variables(project: Project, plan: BuildPlan, staging: Staging) -> dict[str, str]:
    lock, prefix = plan.lock, staging.environment
    env = {
        # The host's compiler goes first, since its nvcc is matched to it; the image's own serves a bare host.
        "PATH": f"{prefix}/bin:{os.environ['PATH']}:{staging.root}/usr/bin",
        "CPATH": f"{prefix}/include:{prefix}/include/torch/csrc/api/include",
        "LIBRARY_PATH": f"{prefix}/lib",
        "LDFLAGS": shlex.quote(f"-Wl,-rpath,{plan.prefix}/lib"),
        "PYTHONNOUSERSITE": "1",
    }
    env |= {name: f"{env[name]}:{os.environ[name]}" for name in ("CPATH", "LIBRARY_PATH") if os.environ.get(name)}
    env["LDFLAGS"] += f" {os.environ.get('LDFLAGS', '')}"
    env["MAX_JOBS"] = os.environ.get("MAX_JOBS", str(project.jobs))
    if compiler := _gpu_compiler(lock):
        # A login node has no GPU to ask, so compile for all that this torch supports.
        known = lock.variant.architectures(Version(lock.record.torch["torch"]))
        if lock.variant.cuda:
            env["CUDA_HOME"] = str(compiler.resolve().parents[1])
            numbers = [f"{name[3:-1]}.{name[-1]}" for name in known if int(name[3:]) >= 70]
            env["TORCH_CUDA_ARCH_LIST"] = os.environ.get("TORCH_CUDA_ARCH_LIST") or ";".join(numbers or ["7.0+PTX"])
        else:
            env["PYTORCH_ROCM_ARCH"] = os.environ.get("PYTORCH_ROCM_ARCH") or ";".join(known)
    return env


def _gpu_compiler(lock: Lock) -> Path | None:
    if lock.variant.vendor == "cpu":
        return None
    name, home = ("nvcc", "CUDA_HOME") if lock.variant.cuda else ("hipcc", "ROCM_PATH")
    found = shutil.which(name, path=f"{os.environ.get(home, '')}/bin:{os.environ['PATH']}")
    return Path(found) if found else None
