import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.containers import RICH, busybox_layer, require, running_dockerd, running_registry
from tests.support.fuzzing import FUZZ
from tests.support.server import Server
from tests.support.slurm import running_slurm
from tests.support.user import REPOSITORY, User
from tests.support.wheels import torch_family, wheel
from torchkiln.conda.toolchain import tool
from torchkiln.project.model import Project
from torchkiln.project.settings import load_settings
from torchkiln.system.reporter import Reporter

settings.register_profile("seeded", derandomize=not FUZZ, deadline=None, database=None, max_examples=FUZZ or 200)
settings.load_profile("seeded")

RELEASES = {
    "cpu": ("2.3.1", "2.4.1", "2.5.1", "2.6.0"),
    "cu118": ("2.1.2", "2.3.1", "2.4.1", "2.5.1", "2.6.0"),
    "cu121": ("2.1.2", "2.3.1", "2.4.1", "2.5.1"),
    "rocm6.1": ("2.4.1", "2.5.1"),
    "rocm6.2": ("2.5.1",),
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The README's test command needs no root, so a test that starts one of these servers waits for --thorough."""
    for item in items:
        if {"slurm", "registry", "dockerd"} & set(item.fixturenames):
            item.add_marker(pytest.mark.thorough)
        # A file's tests run in one process, and so do all those that share a costly image.
        group = "real" if "real" in item.fixturenames else item.nodeid.partition("::")[0]
        on_the_cluster = group.startswith("tests/cluster/") and "me" in item.fixturenames
        item.add_marker(pytest.mark.xdist_group("cluster" if on_the_cluster else group))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI must have every component: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session")
def dead_address():
    """A loopback port that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(scope="session", autouse=True)
def _own_settings(request, dead_address):
    """No test reaches PyTorch's index, a server of prebuilt wheels or the user's cache. Theirs lasts between runs."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("TORCHKILN_", "SLURM_", "SBATCH_"))]:
            patch.delenv(name)
        patch.setenv("TORCHKILN_CACHE", str(request.config.cache.mkdir("torchkiln")))
        patch.setenv("TORCHKILN_TORCH_INDEX", f"{dead_address}/whl")
        patch.setenv("TORCHKILN_PYG_WHEELS", "off")
        patch.setenv("TORCHKILN_GITHUB_WHEELS", "off")
        patch.setenv("SLURM_CONF", os.devnull)  # only the tests' own cluster is ever asked
        yield


@pytest.fixture(scope="session")
def torch_index():
    """Laid out as PyTorch's is: 403s, linux_x86_64 tags, missing hashes, files on another host, stale copies."""
    with Server() as index, Server() as files:
        for variant, releases in RELEASES.items():
            made = {name: data for r in releases for py in (310, 311) for name, data in torch_family(variant, r, py)}
            for filename, content in made.items():
                hashed = not filename.startswith(("torch-2.5.1", "pytorch_triton"))
                host = files if filename.startswith("torchvision") else None
                index.publish(f"/whl/{variant}", filename, content, hashed=hashed, host=host)
            for stale in ("filelock", "requests", "markupsafe"):
                index.publish(f"/whl/{variant}", *wheel(stale, "0.0.1"))
        yield index


@pytest.fixture(scope="session")
def toolchain():
    return tool(Project(Path.cwd(), load_settings(Path.cwd(), os.environ), Reporter()), "apptainer").parent


@pytest.fixture(scope="module")
def far_away():
    """A folder that no runtime mounts by itself, as it does /tmp and the home folder."""
    with tempfile.TemporaryDirectory(dir="/run" if os.geteuid() == 0 else REPOSITORY / ".pytest_cache") as folder:
        yield Path(folder)


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def user(tmp_path, torch_index):
    """One whose PyTorch index has made-up wheels. Their images leave out the compiler, to be quick."""
    yield User(tmp_path / "project", TORCHKILN_TORCH_INDEX=f"{torch_index.url}/whl", TORCHKILN_COMPILER="false")
    shutil.rmtree(tmp_path / "project" / "out", ignore_errors=True)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, torch_index):
    """A function that gives a user a project with a small image, out/cpu.sif, which is built once for all."""
    env = {"TORCHKILN_TORCH_INDEX": f"{torch_index.url}/whl", "TORCHKILN_COMPILER": "false"}
    builder = User(tmp_path_factory.mktemp("tiny"), **env)
    with Server(missing=404) as index:
        index.publish("/simple", *wheel("ipykernel", "1.0"))
        builder.write("requirements.txt", f"--extra-index-url {index.url}/simple\ntorch==2.5.1\nipykernel\n")
        builder("build", "--flavor", "cpu", "--no-check")

    def user_in(folder):
        subprocess.run(["cp", "--archive", "--no-target-directory", builder.folder, folder], check=True)
        return User(folder, **env)

    yield user_in
    shutil.rmtree(builder.folder)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, load_settings(tmp_path, os.environ | {"TORCHKILN_CACHE": "cache"}), Reporter())


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """A user who has built the real cpu starter in an empty folder; `built` is what that printed."""
    owner = User(tmp_path_factory.mktemp("real") / "my projéct")
    owner.built = owner("build", "--flavor", "cpu")
    yield owner
    shutil.rmtree(owner.folder)


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as running:
        running.push("rich", busybox_layer(), RICH)
        yield running


@pytest.fixture(scope="session")
def dockerd(tmp_path_factory):
    with running_dockerd(tmp_path_factory.mktemp("docker")) as host:
        yield host


@pytest.fixture
def podman(tmp_path):
    """The variables of a podman that has a store of its own."""
    require("podman", "crun")
    store = tmp_path / "podman"
    (tmp_path / "storage.conf").write_text(f'[storage]\ndriver="overlay"\ngraphroot="{store}"\nrunroot="{store}/run"\n')
    with tempfile.TemporaryDirectory() as state:
        (tmp_path / "containers.conf").write_text(f'[engine]\ntmp_dir="{state}"\nevents_logger="none"\n')
        yield {"CONTAINERS_STORAGE_CONF": f"{tmp_path}/storage.conf", "CONTAINERS_CONF": f"{tmp_path}/containers.conf"}
    subprocess.run(["umount", "--lazy", store / "overlay"], capture_output=True)
    shutil.rmtree(store, ignore_errors=True)


@pytest.fixture(scope="session")
def slurm(tmp_path_factory):
    """SLURM_CONF of a cluster with two nodes, each with four pretend GPUs."""
    with running_slurm(tmp_path_factory.mktemp("slurm")) as conf:
        yield conf
