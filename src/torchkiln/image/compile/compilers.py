"""Installing a build's locked compilers, and the variables by which a setup.py finds them and no others."""

import json
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from torchkiln.catalog.gpu_architectures import number_of
from torchkiln.conda.install import conda_artifact, install_conda
from torchkiln.conda.lockfile import CondaPackage
from torchkiln.image.compile import driver
from torchkiln.image.manifest import PREFIX
from torchkiln.image.packages.contents import site_packages
from torchkiln.image.packages.staging import Staging
from torchkiln.image.plan import BuildPlan
from torchkiln.lock.model import RECORD_FILE, LockedFile, SourceBuild
from torchkiln.net.downloads import fetch
from torchkiln.project.model import Project
from torchkiln.system.files import fingerprint, overwrite
from torchkiln.system.text import Origin

_DRIVEN = {"gcc": "gcc", "cc": "gcc", "g++": "g++", "c++": "g++", "gfortran": "gfortran"}


def install_compilers(
    project: Project, plan: BuildPlan, locked: Sequence[LockedFile], work: Path, *, offline: bool
) -> Path:
    """Return a folder with these packages. They are installed for the image's prefix, which GCC writes into links."""
    folder = work / f"compilers-{fingerprint([each.sha256 for each in locked])[:12]}"
    if not folder.exists():
        origin = Origin(f"{plan.lock.label}/{RECORD_FILE}")
        packages = [CondaPackage(each.name, each.version, each.file, each.sha256, {}, origin) for each in locked]
        artifacts = [conda_artifact(project, package) for package in packages]
        archives = fetch(project.http, project.cache, artifacts, "Downloading the compilers", offline=offline)
        with project.reporter.stage("Installing the compilers"):
            install_conda(packages, archives, folder, PREFIX, work / f"{folder.name}-unpacked")
    return folder


def compiler_variables(
    plan: BuildPlan, build: SourceBuild, staging: Staging, compilers: Path, work: Path
) -> dict[str, str]:
    """Write the stand-ins for the compilers into `work`, and return the variables that lead to them."""
    prefix, site = staging.environment, staging.root / site_packages(plan.lock)
    # Of two that fit a path, the later one counts.
    places = {
        str(staging.work): "/build",
        str(work): "/build",
        str(compilers): "/build/compilers",
        str(staging.root): "",
    }
    overwrite(work / "driver.json", json.dumps({"places": places, "targets": plan.gpu_arch}))
    for name, real in _DRIVEN.items():
        if (compilers / "bin" / real).exists():
            _stand_in(work / "bin" / name, compilers / "bin" / real, work)
    # conda-forge's torch looks for its headers where it was installed, and its wheels keep CUDA's beside them.
    headers = [prefix / "include", prefix / "include/torch/csrc/api/include"]
    headers += prefix.glob("include/python3*")  # some releases of setuptools look for Python's in /opt/env
    libraries = [*site.glob("torch/lib"), *(path.parent for path in site.glob("nvidia/*/lib/libcudart.so.*"))]
    searched = [PREFIX / "lib", *("/" / each.relative_to(staging.root) for each in libraries if "torch" in build.uses)]
    variables = {
        "CC": str(work / "bin/gcc"),
        "CXX": str(work / "bin/g++"),
        "LDFLAGS": " ".join(["-Wl,--disable-new-dtags", *(f"-Wl,-rpath,{folder}" for folder in searched)]),
        "LIBRARY_PATH": str(prefix / "lib"),
        "PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig"),
        "CMAKE_PREFIX_PATH": str(prefix),
        "OMPI_CC": str(work / "bin/gcc"),
        "MPICH_CC": str(work / "bin/gcc"),
    }
    if build.cuda != "no" and plan.lock.variant.rocm and plan.site_compiler:
        architectures = ";".join(plan.gpu_arch)
        variables |= dict.fromkeys(("PYTORCH_ROCM_ARCH", "GPU_ARCHS", "HIP_ARCHITECTURES"), architectures)
        variables |= {"ROCM_PATH": str(plan.site_compiler.home), "FORCE_CUDA": "1"}
    elif build.cuda != "no" and (build.has_nvcc or plan.site_compiler):
        toolkit = compilers if build.has_nvcc or not plan.site_compiler else plan.site_compiler.home
        variables |= _cuda_variables(plan.gpu_arch, _cuda_home(toolkit, staging, site, work), work)
        headers += [work / "cuda/include", *sorted(site.glob("nvidia/*/include"))]
    return variables | {"CPATH": os.pathsep.join(map(str, headers))}


def _cuda_home(toolkit: Path, staging: Staging, site: Path, work: Path) -> Path:
    """Lay a toolkit out as NVIDIA's installer does. Its libraries are those that the image will load."""
    home, target = work / "cuda", next(toolkit.glob("targets/*"), toolkit)
    _stand_in(home / "bin/nvcc", toolkit / "bin/nvcc", work)
    (home / "include").symlink_to(target / "include")
    (home / "lib64").mkdir()
    images = [*site.glob("nvidia/*/lib/*.so.*"), *staging.environment.glob("lib/lib[cn][uv]*.so.*")]
    own = [path for folder in ("lib*/stubs", "lib*") for path in target.glob(f"{folder}/lib*") if path.is_file()]
    links = {path.name: path for path in own} | {f"{path.name.partition('.so')[0]}.so": path for path in sorted(images)}
    for name, path in links.items():
        (home / "lib64" / name).symlink_to(path)
    return home


def _cuda_variables(targets: Sequence[str], home: Path, work: Path) -> dict[str, str]:
    numbers = ";".join(dict.fromkeys(str(number_of(target)) for target in targets))
    dotted = (re.sub(r"sm_(\d+)(\d)", r"\1.\2", target) for target in targets)
    return {
        "CUDA_HOME": str(home),
        "CUDACXX": str(home / "bin/nvcc"),
        "CUDAHOSTCXX": str(work / "bin/g++"),
        "FORCE_CUDA": "1",
        "TORCH_CUDA_ARCH_LIST": ";".join(dotted),
        **dict.fromkeys(("CUDAARCHS", "FLASH_ATTN_CUDA_ARCHS", "TCNN_CUDA_ARCHITECTURES"), numbers),
    }


def _stand_in(path: Path, real: Path, work: Path) -> None:
    command = shlex.join([sys.executable, "-IS", driver.__file__, str(work / "driver.json"), str(real)])
    overwrite(path, f'#!/bin/sh\nexec {command} "$@"\n', 0o755)
