"""Times torchkiln and a hand-written definition file on the same packages, in one run: `invoke speed`.

It needs root and debootstrap for the baseline's Debian, and about 30 GB of disk.
"""

import io
import os
import shutil
import statistics
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.containers import AS_ROOT, debian_layer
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


def main(flavor="cu121"):
    with tempfile.TemporaryDirectory(prefix="torchkiln-speed-") as folder:
        user = User(Path(folder, "project"), TORCHKILN_CACHE=Path(folder, "cache"))
        project = Project(user.folder, load_settings(user.folder, user.env), Reporter())
        user("lock", "--flavor", flavor)
        (baseline, peak), theirs = build_baseline(user, project, flavor)

        def report(case, seconds, peak):
            print(f"{case:<32}{seconds:7.2f} s{baseline / seconds:8.1f} times faster{peak / 1e9:7.2f} GB", flush=True)

        def build(case, *options, times=1):
            argv = [*user.program, "build", "--flavor", flavor, "--no-check", *options]
            report(case, *statistics.median_low(measure(user, *argv) for _ in range(times)))

        def copy(image):
            """What the disk allows at this moment."""
            report("  a plain copy of the image", *measure(user, "dd", f"if={image}", "of=copy", "bs=4M", "conv=fsync"))
            (user.folder / "copy").unlink()

        def add(line, before):
            spec = user.folder / "envs/environment.yml"
            spec.write_text(spec.read_text().replace(before, line + before))

        def empty_the_cache():
            for name in ("downloads", "layers", "tool-caches"):
                shutil.rmtree(project.settings.cache / name, ignore_errors=True)

        report("baseline", baseline, peak)
        empty_the_cache()
        build("empty cache")
        ours = (user.folder / f"out/{flavor}.sif").rename(user.folder / "first.sif")
        build("nothing changed", times=5)
        report("--help", *measure(user, *user.program, "--help"))
        add("      - humanize\n", "      - torchaudio")
        build("one pip package added")
        copy(ours)
        add("  - tomli-w\n", "  - pip:")
        build("one conda package added")
        copy(ours)
        shutil.rmtree(user.folder / "out")
        empty_the_cache()
        build("empty cache, zstd", "--compress", "zstd")
        print(
            f"size: {ours.stat().st_size / 1e9:.2f} GB, {ours.stat().st_size / theirs.stat().st_size:.2f} of baseline"
        )
        readings = [[float(user.python(str(image), IMPORT)) for image in (ours, theirs)] for _ in range(7)]
        new, old = map(statistics.median, zip(*readings, strict=True))
        print(f"import torch: {new:.2f} s, {new / old:.2f} of baseline")


if __name__ == "__main__":
    main(*sys.argv[1:])
