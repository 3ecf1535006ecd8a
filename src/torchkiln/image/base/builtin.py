"""The built-in base: locked conda-forge packages, arranged as a Linux system under /usr."""

import shutil
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import yaml

from torchkiln.catalog.platforms import Platform
from torchkiln.conda.first_use import own_lock, own_spec
from torchkiln.conda.lockfile import CondaPackage, dependency_closure, parse_conda_lock
from torchkiln.image.formats.file import walk_folder
from torchkiln.image.packages.shipped import BASE_LOCK
from torchkiln.project.model import Project
from torchkiln.system.errors import InputError
from torchkiln.system.files import overwrite, remove_tree, stays_inside

BASE_PREFIX = Path("/usr")

_COMPILER = {"binutils", "gxx", "libxcrypt", "make", "ninja"}
_GLIBC_PROGRAMS = ("bin/getconf", "bin/getent", "bin/iconv", "bin/ldd", "bin/locale", "sbin/ldconfig")
_UNUSED = ("share/doc", "share/gtk-doc", "share/info", "share/locale", "share/man", "etc/conda")
# Runtimes mount over these, and older ones cannot create them.
_FOLDERS = (".singularity.d/libs", "dev", "home", "mnt", "proc", "root", "run", "sys", "tmp", "var/tmp")
_FILES = ("etc/resolv.conf", "etc/localtime")
_LINKS = {
    "bin": "usr/bin",
    "sbin": "usr/sbin",
    "lib": "usr/lib",
    "lib64": "usr/lib64",
    "usr/bin/sh": "bash",
    "etc/ssl/cert.pem": "/usr/ssl/cacert.pem",
    "etc/ssl/certs/ca-certificates.crt": "/usr/ssl/cacert.pem",
    "etc/pki/tls/certs/ca-bundle.crt": "/usr/ssl/cacert.pem",
}


def base_files(project: Project, platform: Platform, *, offline: bool) -> dict[str, bytes]:
    """Return the spec and the lock of the base for a platform, by their paths in an image."""
    remedy = f"give --base a registry image, an archive or a folder that holds a system for {platform.machine}"
    lock = own_lock(project, "base", platform, offline=offline, remedy=remedy)
    return {
        f"{BASE_LOCK}/environment.yml": own_spec("base", platform).encode(),
        f"{BASE_LOCK}/conda-lock.yml": lock.read_bytes(),
    }


def base_packages(shipped: Mapping[str, bytes], *, compiler: bool) -> tuple[CondaPackage, ...]:
    """Return the packages of the base's lock, which is among an image's shipped files."""
    listed = yaml.safe_load(shipped[f"{BASE_LOCK}/environment.yml"])["dependencies"]
    roots = {entry.partition("=")[0] for entry in listed} - (set() if compiler else _COMPILER)
    locked = parse_conda_lock(shipped[f"{BASE_LOCK}/conda-lock.yml"].decode(), "the base's lock")
    return dependency_closure(roots, locked)


def compiler_links(shipped: Mapping[str, bytes], platform: Platform) -> dict[str, str]:
    """Return the links in the base's links.yml, with their targets. Images of earlier releases have no such file."""
    gcc = next(package.version for package in base_packages(shipped, compiler=True) if package.name == "gxx")
    names = {"conda": f"{platform.machine}-conda-linux-gnu", "usual": platform.library_triplet, "gcc": gcc}
    text = shipped.get(f"{BASE_LOCK}/links.yml", b"").decode()
    for name, value in names.items():
        text = text.replace(f"{{{name}}}", value)
    return dict(yaml.safe_load(text) or {})


def unused_patterns(shipped: Mapping[str, bytes]) -> list[str]:
    """Return the patterns in the base's unused.txt. Images of earlier releases have no such file."""
    lines = shipped.get(f"{BASE_LOCK}/unused.txt", b"").decode().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def remove_unused(root: Path, patterns: Sequence[str]) -> None:
    """Remove the files that match. Only real folders are entered, since `verify` takes the patterns from an image."""
    for file in list(walk_folder(root)):
        if file.size and any(fnmatchcase(file.path, pattern) for pattern in patterns):
            (root / file.path).unlink()


def arrange_system(root: Path, platform: Platform, links: Mapping[str, str], *, compiler: bool) -> None:
    """Turn a folder that holds the base's packages in usr/ into a root file system."""
    sysroot = root / f"usr/{platform.machine}-conda-linux-gnu/sysroot"
    _install_glibc(sysroot, root / "usr")
    if compiler:
        # Triton links with -lcuda, but --nv may bind the driver under its versioned name alone.
        (sysroot / "lib64/libcuda.so").symlink_to("/.singularity.d/libs/libcuda.so.1")
    else:
        remove_tree(sysroot.parent)
    for name in _UNUSED:
        remove_tree(root / "usr" / name)
    for name in _FOLDERS:
        (root / name).mkdir(parents=True, exist_ok=True)
    for name in ("tmp", "var/tmp"):
        (root / name).chmod(0o1777)
    for name in _FILES:
        overwrite(root / name, b"")
    for name, target in {**_LINKS, **links}.items():
        if not stays_inside((root / name).parent, root):  # `verify` takes these paths from the image
            raise InputError(f"the image lists a link outside itself: {name}", "distrust this image")
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).unlink(missing_ok=True)
        (root / name).symlink_to(target)
    if not (loader := root / "usr" / platform.loader).exists():
        loader.symlink_to(f"../lib64/{loader.name}")


def _install_glibc(sysroot: Path, usr: Path) -> None:
    libraries = sysroot / "lib64"
    for archive in libraries.glob("locale/locale-archive*"):
        archive.unlink()
    (usr / "lib64").mkdir(exist_ok=True)
    for library in libraries.glob("*.so.*"):
        shutil.copy(library, usr / "lib64")
    (libraries / "gconv").rename(usr / "lib64/gconv")
    (libraries / "locale").rename(usr / "lib/locale")
    for program in _GLIBC_PROGRAMS:
        (usr / program).parent.mkdir(exist_ok=True)
        (sysroot / "usr" / program).replace(usr / program)
