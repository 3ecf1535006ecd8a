"""The little that a source build takes from the host: packages' own switches, and a compiler that cannot be locked."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchkiln.lock.model import Lock, SourceBuild
from torchkiln.system import process
from torchkiln.system.errors import InputError
from torchkiln.system.files import fingerprint

# These are switches such as DS_BUILD_OPS=1 and APEX_CUDA_EXT=1, and packages' own lists of architectures.
_SWITCH = re.compile(
    r"(CMAKE_ARGS|(?!PYTORCH_ROCM_ARCH=)\w+_ARCH(S|ITECTURES))=.+"
    r"|((\w+_)?(BUILD|FORCE_CUDA|FORCE_ONLY|USE|WITH|ENABLE)(_\w+)?|\w+_EXT)=(?i:[01]|true|false|on|off)"
)
_FOR_THE_HOSTS_COMPILER = ("CC", "CXX", "FC", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "NVCC_FLAGS")


@dataclass(frozen=True)
class SiteCompiler:
    """The site's hipcc, or its nvcc for a CUDA whose nvcc conda-forge lacks."""

    path: Path
    identity: str
    """This is a hash of what it says its version is."""

    @property
    def home(self) -> Path:
        return self.path.parents[1]


def switches(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in sorted(environ.items()) if _SWITCH.fullmatch(f"{name}={value}")}


def ignored_variables(environ: Mapping[str, str]) -> list[str]:
    return [name for name in _FOR_THE_HOSTS_COMPILER if environ.get(name)]


def refuse_cross_compiling(lock: Lock, builds: Mapping[str, SourceBuild]) -> None:
    """Refuse any package that is not plain Python built by plain Python, as it would depend on the host's CPU."""
    native = [
        name
        for name, build in builds.items()
        if build.compilers or build.uses or any(lock.platform.machine in each.file for each in build.requires)
    ]
    if native:
        raise cannot_cross_compile(lock, native)


def cannot_cross_compile(lock: Lock, names: Sequence[str]) -> InputError:
    message = f"{', '.join(names)} must be built from source on a {lock.platform.name} machine, and this is not one"
    return InputError(message, "build on the cluster, with the same lock, or take a version that has a wheel")


def find_site_compiler(lock: Lock, builds: Mapping[str, SourceBuild]) -> SiteCompiler | None:
    """Return the one that some package needs. Refuse now what would fail after gigabytes have been downloaded."""
    lacking = {name: build for name, build in builds.items() if build.cuda != "no" and not build.has_nvcc}
    if not lacking:
        return None
    cuda = lock.variant.cuda
    program, home = ("nvcc", "CUDA_HOME") if cuda else ("hipcc", "ROCM_PATH")
    problem = "none is on PATH"
    if found := shutil.which(program, path=f"{os.environ.get(home, '')}/bin:{os.environ['PATH']}"):
        version = process.capture([found, "--version"]).stdout
        release = re.search(r"release (\d+)\.\d+", version)
        if not cuda or (release and release[1] == cuda.partition(".")[0]):
            return SiteCompiler(Path(found).resolve(), fingerprint(re.findall(r"\d+(?:\.\d+)+", version))[:12])
        problem = f"{found} is {release[0] if release else 'of an unknown release'}"
    if required := [name for name, build in lacking.items() if build.cuda == "required"]:
        needed = f"a CUDA {cuda} compiler (nvcc), which conda-forge lacks" if cuda else "a ROCm compiler (hipcc)"
        remedy = f"module load cuda/{cuda}), or take a flavor of CUDA 12 or later" if cuda else "module load rocm)"
        message = f"{', '.join(required)} comes only as source and needs {needed}; {problem}"
        raise InputError(message, f"load the site's ({remedy}")
    return None
