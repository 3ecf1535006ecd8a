"""Times torchkiln, its first release and a hand-written definition file on the same packages: `invoke speed`.

It needs root, debootstrap for the baseline's Debian, xfsprogs, Docker, and about 40 GB of disk.
"""

import io
import os
import shutil
import statistics
import sys
import tarfile
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.support.containers import AS_ROOT, debian_layer, running_dockerd
from tests.support.disks import xfs
from tests.support.released import released_user
from tests.support.user import REPOSITORY, User
from torchkiln.conda.install import conda_address
from torchkiln.conda.toolchain import tool
from torchkiln.project import Project
from torchkiln.reporter import Reporter
from torchkiln.settings import load_settings

BASELINE = """\
Bootstrap: localimage
From: debian

%files
    {micromamba} /usr/local/bin/micromamba
    conda.txt /opt/conda.txt
    requirements.txt /opt/requirements.txt

%post
    export MAMBA_SSL_VERIFY=/etc/ssl/certs/ca-certificates.crt PIP_CERT=/etc/ssl/certs/ca-certificates.crt
    micromamba create --yes --root-prefix /opt/mamba --prefix /opt/env --file /opt/conda.txt
    export PIP_CONFIG_FILE=/dev/null PIP_INDEX_URL={index}
    /opt/env/bin/pip install --no-cache-dir --no-deps -r /opt/requirements.txt
    rm -rf /opt/mamba

%environment
    export PATH=/opt/env/bin:$PATH
"""
SMALL_PACKAGES = ("humanize", "idna", "six", "tabulate", "termcolor", "toolz")
IMPORT = "import time; start = time.perf_counter(); import torch; print(time.perf_counter() - start)"


def measure(user, *argv, **env):
    """Seconds, and the most memory that the command and its children held at one time."""
    os.sync()
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        child = psutil.Popen(argv, cwd=user.folder, env=os.environ | user.env | env, stdout=log, stderr=log)
        while True:
            try:
                code = child.wait(0.25)
                break
            except psutil.TimeoutExpired:
                peak = max(peak, sum(map(resident, child.children(recursive=True))) + resident(child))
        seconds = time.perf_counter() - start
        log.seek(0)
        assert code == 0, log.read()
    return seconds, peak


def resident(process):
    try:
        return process.memory_info().rss
    except psutil.Error:
        return 0


def build_baseline(user, project, flavor):
    builder = User(user.folder.with_name("baseline"))
    lock = user.read_lock(flavor)
    (cache := REPOSITORY / ".pytest_cache/d/debian").mkdir(parents=True, exist_ok=True)
    with tarfile.open(fileobj=io.BytesIO(debian_layer(cache))) as debian:
        debian.extractall(builder.folder / "debian", filter="fully_trusted")
    addresses = [conda_address(project, package.url) for package in lock.conda]
    builder.write("conda.txt", "\n".join(["@EXPLICIT", *addresses, ""]))
    builder.write("requirements.txt", lock.texts["requirements.txt"])
    builder.write("image.def", BASELINE.format(micromamba=tool(project, "micromamba"), index=project.mirrors.pip_index))
    apptainer = tool(project, "apptainer")
    env = {"PATH": f"{apptainer.parent}:{os.environ['PATH']}", "APPTAINER_TMPDIR": str(builder.folder)}
    return measure(builder, *AS_ROOT, apptainer, "build", "image.sif", "image.def", **env), builder.folder / "image.sif"


class Contestant:
    """One torchkiln, with a project and a cache of its own."""

    def __init__(self, title, user, flavor):
        self.title, self.user, self.flavor = title, user, flavor
        self.cache, self.image = Path(user.env["TORCHKILN_CACHE"]), user.folder / f"out/{flavor}.sif"
        user("lock", "--flavor", flavor)
        self.more = iter(SMALL_PACKAGES)

    def time(self, case, *arguments, times=1, **env):
        seconds, peak = statistics.median_low(
            measure(self.user, *self.user.program, *arguments, **env) for _ in range(times)
        )
        report(f"{self.title}: {case}", seconds, peak)

    def build(self, case, *options, **more):
        self.time(case, "build", "--flavor", self.flavor, "--no-check", *options, **more)

    def add_a_package(self):
        spec, last = self.user.folder / "envs/environment.yml", "      - torchaudio"
        spec.write_text(spec.read_text().replace(last, f"      - {next(self.more)}\n{last}"))

    def copy_the_image(self, folder):
        """What the disk allows at this moment."""
        report(
            "  a plain copy", *measure(self.user, "dd", f"if={self.image}", f"of={folder}/copy", "bs=4M", "conv=fsync")
        )
        (folder / "copy").unlink()


def report(case, seconds, peak=0):
    print(f"{case:<52}{seconds:8.2f} s" + f"{peak / 1e9:7.2f} GB" * bool(peak), flush=True)


def in_turns(commands, rounds=7):
    """Report each command's median. They take turns, so that the machine's drift meets all alike."""
    readings = {case: [] for case in commands}
    for _ in range(rounds):
        for case, (user, *argv) in commands.items():
            start = time.perf_counter()
            printed = user.shell(*argv).stdout
            readings[case].append(float(printed) if IMPORT in argv else time.perf_counter() - start)
    for case, seconds in readings.items():
        report(case, statistics.median(seconds))


def first_builds(new, old, project):
    (seconds, peak), baseline = build_baseline(new.user, project, new.flavor)
    report("baseline: build", seconds, peak)
    for each in (new, old):
        for name in ("downloads", "layers", "tool-caches"):
            shutil.rmtree(each.cache / name, ignore_errors=True)
        each.build("empty cache")
        each.build("nothing changed", times=3)
    images = {new.title: new.image, old.title: old.image, "baseline": baseline}
    print(*(f"{title}: {image.stat().st_size / 1e9:.3f} GB" for title, image in images.items()), sep="\n")
    return images


def starts(new, old, images, apptainer):
    new.user.env["PATH"] = old.user.env["PATH"] = f"{os.environ['PATH']}:{apptainer.parent}"
    new.user("wrap", "--output", ".kiln")
    bare = (new.user, apptainer, "--quiet", "exec", "--userns")
    commands = {
        "bare: true": (*bare, new.image, "true"),
        "bare: python -c pass": (*bare, new.image, "python", "-c", "pass"),
    }
    commands["wrapper: python -c pass"] = (new.user, ".kiln/bin/python", "-c", "pass")
    for each in (new, old):
        commands[f"{each.title}: run -- true"] = (
            each.user,
            *each.user.program,
            "run",
            "--image",
            each.flavor,
            "--",
            "true",
        )
        commands[f"{each.title}: --help"] = (each.user, *each.user.program, "--help")
    in_turns(commands)
    in_turns({f"{title}: import torch": (*bare, image, "python", "-c", IMPORT) for title, image in images.items()}, 5)


def first_locks(*contestants):
    """The first spec only warms the caches."""
    for case, python in (("warming up", "3.12"), ("first lock", "3.11"), ("the same lock in another project", "3.11")):
        for each in contestants:
            spec = each.user.write(
                "other/environment.yml", f"dependencies: [python={python}, scipy, pip: [torch, transformers]]"
            )
            each.time(case, "lock", "--flavor=cu128", "--source=pypi", f"--spec={spec}")
            shutil.rmtree(each.user.folder / "envs/cu128")


def small_changes(new, old):
    for each in (new, old):
        for case in ("a first package added", "one package added"):
            each.add_a_package()
            each.build(case)
        each.copy_the_image(each.user.folder)
        shutil.rmtree(each.user.folder / "out")


def on_xfs(new):
    with xfs(new.user.folder.with_name("disk"), 16) as disk:
        shutil.copytree(new.cache / "layers", disk / "layers")
        (new.cache / "layers").rename(new.cache / "kept")
        (new.cache / "layers").symlink_to(disk / "layers")
        (new.cache / "work").rmdir()
        (new.cache / "work").symlink_to(disk)
        os.sync()
        before = shutil.disk_usage(disk).used
        new.add_a_package()
        new.build("one package added, on XFS", TORCHKILN_OUT_DIR=str(disk / "out"))
        print(f"  it took {(shutil.disk_usage(disk).used - before) / 1e6:.0f} MB of that disk")
        (new.cache / "work").unlink()
        (new.cache / "layers").unlink()
        (new.cache / "kept").rename(new.cache / "layers")


def other_formats(new):
    for kind in ("env", "oci", "docker"):
        with ExitStack() as stack:
            env = {}
            if kind == "docker":
                (folder := new.user.folder.with_name("docker")).mkdir()
                env["DOCKER_HOST"] = stack.enter_context(running_dockerd(folder))
            new.build(f"--format {kind}, from packed layers", "--format", kind, **env)
            new.add_a_package()
            new.build(f"--format {kind}, one package added", "--format", kind, **env)
            shutil.rmtree(new.user.folder / "out")


def main(flavor="cu121"):
    with tempfile.TemporaryDirectory(prefix="torchkiln-speed-") as name:
        top = Path(name)
        new = Contestant("today", User(top / "new", TORCHKILN_CACHE=top / "new-cache"), flavor)
        old = Contestant("e44e291", released_user(top / "old", top / "site", TORCHKILN_CACHE=top / "old-cache"), flavor)
        project = Project(new.user.folder, load_settings(new.user.folder, new.user.env), Reporter())
        first_locks(new, old)  # which also installs the toolchains
        images = first_builds(new, old, project)
        starts(new, old, images, tool(project, "apptainer"))
        images["baseline"].unlink()
        small_changes(new, old)
        shutil.rmtree(old.cache)
        on_xfs(new)
        other_formats(new)


if __name__ == "__main__":
    main(*sys.argv[1:])
