"""Building and unpacking the image that --base names."""

import os
import re
import stat
import sys
from pathlib import Path

from torchkiln.conda.toolchain import tool
from torchkiln.image.base import as_mapped_root
from torchkiln.image.base.custom import Base
from torchkiln.image.formats import sif
from torchkiln.project.model import Project
from torchkiln.system import process
from torchkiln.system.cache import Bucket
from torchkiln.system.errors import NO_NAMESPACES, InputError, Unavailable
from torchkiln.system.files import fingerprint


def unpack_base(project: Project, base: Base, root: Path, *, offline: bool) -> None:
    is_image = isinstance(base.source, Path) and base.source.is_file()
    image = Path(base.source) if is_image else _as_sif(project, base, offline)
    start = sif.file_system_start(image)
    if start is None:
        raise InputError(f"the base {base.label} is encrypted or not a squashfs image", "build it again unencrypted")
    unsquashfs = tool(project, "unsquashfs", offline=offline)
    argv: process.Argv = [unsquashfs, "-no-xattrs", "-no-progress", "-offset", str(start), "-dest", root]
    with project.reporter.stage("Unpacking the base"):
        # Only root could make the device files, and a runtime brings its own.
        process.capture([*argv, "-excludes", image, "dev/*"]).require("unpacking the base")
        _make_readable(root)
    for name in ("mnt", ".singularity.d/libs"):  # runtimes mount over these, and older ones cannot create them
        if not os.path.lexists(root / name) and not (root / name).parent.is_symlink():
            (root / name).mkdir(parents=True)


def _as_sif(project: Project, base: Base, offline: bool) -> Path:
    """Return the base as a SIF. It is cached, so that changing a package does not run the Dockerfile again."""
    kept = project.cache.path(Bucket.BASES) / f"{fingerprint(base.identity)[:24]}.sif"
    with project.cache.lock_path(kept), project.cache.scratch() as work:
        if not kept.exists():
            if offline and base.digests:
                raise Unavailable(f"--offline, but the cache lacks the base {base.label}", "build once with a network")
            (work / "base.def").write_text(base.definition, encoding="utf-8")
            with project.reporter.stage(f"Building the base {base.label}"):
                _apptainer_build(project, base, work, offline)
            kept.parent.mkdir(exist_ok=True)
            (work / "base.sif").replace(kept)
    return kept


def _apptainer_build(project: Project, base: Base, work: Path, offline: bool) -> None:
    apptainer = tool(project, "apptainer", offline=offline)
    # A site's binds have no mount points in an image that is being built.
    env = {
        name: value for name, value in os.environ.items() if not re.match("(APPTAINER|SINGULARITY)_(BIND|MOUNT)", name)
    }
    env |= base.secrets
    env |= project.mirrors.network_variables | {
        "APPTAINER_CACHEDIR": str(project.cache.path(Bucket.TOOL_CACHES) / "apptainer"),
        "APPTAINER_TMPDIR": str(work),
        "PATH": f"{apptainer.parent}:{env.get('PATH', os.defpath)}",
    }
    start: process.Argv = [sys.executable, "-I", as_mapped_root.__file__] if _root_lacks_capabilities() else []
    quick = f"-comp zstd -Xcompression-level 1 -processors {project.jobs} -mem 512M"

    is_remote = str(base.source).startswith("docker://")
    choice = ["--arch", project.platform.oci_architecture] if is_remote else []

    def attempt(*options: str) -> process.ProcessResult:
        argv = [*start, apptainer, "build", "--mksquashfs-args", quick, *choice, *options, work / "base.sif"]
        return process.capture([*argv, base.source or work / "base.def"], env=env, cwd=base.context or work)

    done = attempt()
    # The host's fakeroot cannot load in an image with another C library.
    if done.code and re.search(r"faked|fakeroot: |libfakeroot|libs/fakeroot", done.tail):
        done = attempt("--ignore-fakeroot-command")
    if done.code and base.definition and NO_NAMESPACES.search(done.tail):
        hint = "build the Dockerfile elsewhere, and give --base its SIF or archive"
        raise Unavailable("this host blocks user namespaces, which a Dockerfile's steps need", hint, done.tail)
    done.require(f"building the base {base.label}", "`torchkiln convert` shows the definition that was run")


def _root_lacks_capabilities() -> bool:
    held = re.search(r"CapPrm:\s*(\w+)", Path("/proc/self/status").read_text())
    count = int(Path("/proc/sys/kernel/cap_last_cap").read_text()) + 1
    return os.geteuid() == 0 and held is not None and int(held[1], 16) != (1 << count) - 1


def _make_readable(root: Path) -> None:
    """Let the owner read every file, which some bases do not allow."""
    root.chmod(0o755)
    for parent, folders, files in os.walk(root):
        for names, needed in ((folders, 0o700), (files, 0o400)):
            for path in (Path(parent, name) for name in names):
                mode = path.lstat().st_mode
                if mode & needed != needed:
                    path.chmod(stat.S_IMODE(mode) | needed)
