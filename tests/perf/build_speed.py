"""Times torchkiln and a hand-written definition file on the same packages: `invoke speed`.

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
from functools import partial
from pathlib import Path

import psutil

from tests.perf import peers
from tests.support.containers import AS_ROOT, debian_layer, running_dockerd
from tests.support.disks import xfs
from tests.support.user import REPOSITORY, User
from torchkiln.conda.install import conda_address
from torchkiln.conda.toolchain import tool
from torchkiln.project.model import Project
from torchkiln.project.settings import load_settings
from torchkiln.system.reporter import Reporter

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
FIRST_RELEASE = "e44e291"
SMALL_PACKAGES = (
    "cachetools",
    "colorama",
    "humanize",
    "inflection",
    "six",
    "tabulate",
    "termcolor",
    "toolz",
    "cycler",
    "decorator",
    "mdurl",
)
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
    """torchkiln, with a project and a cache of its own."""

    def __init__(self, user, flavor):
        self.user, self.flavor, self.building = user, flavor, ("build", "--flavor", flavor, "--no-check")
        self.cache, self.image = Path(user.env["TORCHKILN_CACHE"]), user.folder / f"out/{flavor}.sif"
        user("lock", "--flavor", flavor)
        for other in {"cpu", "cu118", "cu121"} - {flavor}:  # `add` would solve their locks too
            shutil.rmtree(user.folder / "envs" / other, ignore_errors=True)
        self.more = iter(SMALL_PACKAGES)

    def time(self, *arguments, **env):
        return measure(self.user, *self.user.program, *arguments, **env)

    def time_a_build(self, *options, **env):
        return self.time(*self.building, *options, **env)

    def empty_the_cache(self):
        for folder in (*(self.cache / name for name in ("downloads", "layers", "tool-caches")), self.image.parent):
            shutil.rmtree(folder, ignore_errors=True)

    def build(self, case, *options, **env):
        report(case, *self.time_a_build(*options, **env))

    def time_a_first_lock(self, python="3.11"):
        spec = self.user.write(
            "other/environment.yml", f"dependencies: [python={python}, scipy, pip: [torch, transformers]]"
        )
        for made in (self.user.folder / "envs/cu128", self.cache / "notes"):  # which caches conda-lock's answer
            shutil.rmtree(made, ignore_errors=True)
        return self.time("lock", "--flavor=cu128", "--source=pypi", f"--spec={spec}")

    def time_one_more_package(self):
        adding, building = self.time("add", next(self.more)), self.time_a_build()
        self.user("clean", "--builds")
        return adding[0] + building[0], max(adding[1], building[1])

    def add_a_package(self):
        spec, last = self.user.folder / "envs/environment.yml", "      - torchaudio"
        spec.write_text(spec.read_text().replace(last, f"      - {next(self.more)}\n{last}"))

    def time_a_plain_copy(self, *options):
        """What the disk allows at this moment. The image is in the page cache, as the packed packages are."""
        self.user.shell("dd", f"if={self.image}", "of=/dev/null", "bs=4M")
        reading = measure(self.user, "dd", f"if={self.image}", "of=copy", "bs=4M", "conv=fsync", *options)
        (self.user.folder / "copy").unlink()
        return reading


def report(case, seconds, peak=0):
    print(f"{case:<52}{seconds:8.2f} s" + f"{peak / 1e9:7.2f} GB" * bool(peak), flush=True)


def in_turns(cases, rounds):
    """Report each case's median. They take turns, so that the machine's drift meets all alike."""
    readings = [[reading() for reading in cases.values()] for _ in range(rounds)]
    for case, its_readings in zip(cases, zip(*readings, strict=True), strict=True):
        report(case, *statistics.median_low(its_readings))


def time_a_start(user, *argv):
    start = time.perf_counter()
    printed = user.shell(*argv).stdout
    return [float(printed) if IMPORT in argv else time.perf_counter() - start]


def first_builds(kiln, project):
    (seconds, peak), baseline = build_baseline(kiln.user, project, kiln.flavor)
    report("baseline: build", seconds, peak)
    kiln.empty_the_cache()
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    report("empty cache, one core", *measure(kiln.user, *one_core, *kiln.user.program, *kiln.building))
    kiln.empty_the_cache()
    kiln.build("empty cache, --compress zstd", "--compress=zstd")
    kiln.empty_the_cache()
    kiln.build("empty cache")
    program = partial(time_a_start, kiln.user, *kiln.user.program)
    in_turns({"nothing changed": partial(program, *kiln.building), "--version": partial(program, "--version")}, 9)
    images = {"torchkiln": kiln.image, "baseline": baseline}
    print(*(f"{title}: {image.stat().st_size / 1e9:.3f} GB" for title, image in images.items()), sep="\n")
    return images


def starts(kiln, images, apptainer):
    kiln.user.env["PATH"] = f"{os.environ['PATH']}:{apptainer.parent}"
    kiln.user("wrap", "--output", ".kiln")
    mine = partial(time_a_start, kiln.user)
    bare, program = partial(mine, apptainer, "--quiet", "exec", "--userns"), partial(mine, *kiln.user.program)
    cases = {
        "bare: true": partial(bare, kiln.image, "true"),
        "run -- true": partial(program, "run", "--image", kiln.flavor, "--", "true"),
        "bare: python -c pass": partial(bare, kiln.image, "python", "-c", "pass"),
        "wrapper: python -c pass": partial(mine, ".kiln/bin/python", "-c", "pass"),
        "--help": partial(program, "--help"),
    }
    in_turns(cases, 9)

    def run_after_a_change():
        os.utime(kiln.user.folder)
        return cases["run -- true"]()

    in_turns({"run -- true, after a change in the project": run_after_a_change}, 9)
    in_turns({f"{title}: import torch": partial(bare, sif, "python", "-c", IMPORT) for title, sif in images.items()}, 5)


def first_release(top):
    """Return a user of the first release, which runs on this release's dependencies."""
    user = User(top / "project", TORCHKILN_CACHE=top / "cache", PYTHONPATH=top / "src")
    user.shell("git", "-C", REPOSITORY, "archive", "--output", top / "release.tar", FIRST_RELEASE)
    user.shell("tar", "--extract", "--file", top / "release.tar", "--directory", top)
    return user


def beside_the_peers(kiln, project):
    lock, start = kiln.user.read_lock(kiln.flavor), time.perf_counter()
    peers.download_alone(project, lock)
    report("downloading alone", time.perf_counter() - start)
    for peer in (peers.unpacking, peers.uv, peers.pixi):
        user, cases = peer(project, lock, kiln.user.folder.with_name("peer"))
        for case, argv in cases.items():
            report(case, *measure(user, *argv))
        shutil.rmtree(user.folder)


def second_project(kiln, package, *options):
    """Time a project that has the first one's torch and one other package, with the cache that the first has filled."""
    user, lock = User(kiln.user.folder.with_name("second"), **kiln.user.env), kiln.user.read_lock(kiln.flavor)
    user.write("requirements.txt", f"torch=={lock.torch_release}\n{package}\n")
    user.write(".python-version", lock.python_series)
    shutil.rmtree(kiln.cache / "notes")  # which caches conda-lock's answer
    reading = measure(user, *user.program, *kiln.building, "--source", lock.record.source, *options)
    shutil.rmtree(user.folder)
    return reading


def first_locks(kiln):
    kiln.time_a_first_lock("3.12")  # which warms the caches
    first = Contestant(first_release(kiln.user.folder.with_name("first")), kiln.flavor)
    first.time_a_first_lock("3.12")
    in_turns({"first lock": kiln.time_a_first_lock, "first lock, release 0.1": first.time_a_first_lock}, 5)
    shutil.rmtree(first.user.folder.parent)
    shutil.rmtree(kiln.user.folder / "other")  # the starter is refused beside another file that asks for torch


def small_changes(kiln):
    cases = {
        "one package added": kiln.time_one_more_package,
        "a second project, as of today": lambda: second_project(kiln, next(kiln.more), "--as-of=today"),
        "a plain copy": kiln.time_a_plain_copy,
        "a copy past the page cache": partial(kiln.time_a_plain_copy, "oflag=direct"),
    }
    in_turns(cases, 3)
    shutil.rmtree(kiln.user.folder / "out")


def on_xfs(kiln):
    with xfs(kiln.user.folder.with_name("disk"), 16) as disk:
        shutil.copytree(kiln.cache / "layers", disk / "layers")
        (kiln.cache / "layers").rename(kiln.cache / "kept")
        (kiln.cache / "layers").symlink_to(disk / "layers")
        (kiln.cache / "work").rmdir()
        (kiln.cache / "work").symlink_to(disk)
        os.sync()
        before = shutil.disk_usage(disk).used
        kiln.add_a_package()
        kiln.build("one package added, on XFS", TORCHKILN_OUT_DIR=str(disk / "out"))
        print(f"  it took {(shutil.disk_usage(disk).used - before) / 1e6:.0f} MB of that disk")
        (kiln.cache / "work").unlink()
        (kiln.cache / "layers").unlink()
        (kiln.cache / "kept").rename(kiln.cache / "layers")


def other_formats(kiln):
    for kind in ("env", "oci", "docker"):
        with ExitStack() as stack:
            env = {}
            if kind == "docker":
                (folder := kiln.user.folder.with_name("docker")).mkdir()
                env["DOCKER_HOST"] = stack.enter_context(running_dockerd(folder))
            kiln.build(f"--format {kind}, from packed layers", "--format", kind, **env)
            kiln.add_a_package()
            kiln.build(f"--format {kind}, one package added", "--format", kind, **env)
            shutil.rmtree(kiln.user.folder / "out")


def main(flavor="cu121"):
    with tempfile.TemporaryDirectory(prefix="torchkiln-speed-") as name:
        top = Path(name)
        kiln = Contestant(User(top / "project", TORCHKILN_CACHE=top / "cache"), flavor)
        project = Project(kiln.user.folder, load_settings(kiln.user.folder, kiln.user.env), Reporter())
        first_locks(kiln)  # which also installs the toolchain
        images = first_builds(kiln, project)
        starts(kiln, images, tool(project, "apptainer"))
        images["baseline"].unlink()
        report("a second project, as of its torch", *second_project(kiln, "einops"))
        small_changes(kiln)
        on_xfs(kiln)
        other_formats(kiln)
        beside_the_peers(kiln, project)


if __name__ == "__main__":
    main(*sys.argv[1:])
