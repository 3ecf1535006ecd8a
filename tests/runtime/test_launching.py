"""One description of a container, through every runtime. What a dry run prints is what is run."""

import json
import os
import shlex
import shutil
from pathlib import Path

import docker
import pytest

from tests.support.released import RELEASED
from tests.support.slurm import JOB
from tests.support.user import User
from torchkiln.image.outputs.docker import DockerImage
from torchkiln.image.store import find_image
from torchkiln.project.model import Project
from torchkiln.project.request import BuildRequest, LockRequest
from torchkiln.project.settings import load_settings
from torchkiln.project.sites import find_site
from torchkiln.runtime.describe import describe_run
from torchkiln.runtime.launch import launcher
from torchkiln.system.reporter import Reporter
from torchkiln.workflows.build import plan_builds, run_builds

pytestmark = pytest.mark.slow

LOOK = "import json, os, sys; print(json.dumps([os.getcwd(), os.listdir(sys.argv[1]), os.environ['HF_HUB_CACHE']]))"


@pytest.fixture(scope="module")
def me(tmp_path_factory, torch_index, far_away):
    """Their site binds a folder that no runtime would mount by itself, and they have downloaded a model."""
    top = tmp_path_factory.mktemp("launching")
    user = User(top / "my projéct", TORCHKILN_TORCH_INDEX=f"{torch_index.url}/whl", TORCHKILN_COMPILER="false")
    user.copy(RELEASED / "project")
    (far_away / "data").mkdir()
    (far_away / "data/file").touch()
    user.write("torchkiln.toml", f'site = "mine"\nmodels_dir = "models"\nsites.mine.binds = ["{far_away}/data"]\n')
    user.write("models/.torchkiln", "")
    user.project = Project(user.folder, load_settings(user.folder, os.environ | user.env), Reporter())
    # A workflow needs neither Invoke nor a terminal.
    for output in ("sif", "env"):
        request = BuildRequest(lock=LockRequest(flavor="cpu"), format=output, no_check=True)
        [result] = run_builds(plan_builds(user.project, request))
        assert result.image.path == user.folder / f"out/cpu.{output}"
    yield user
    shutil.rmtree(top)


def check_launch(me, far_away, command, image, **env):
    asked = ("--image", image, "--", "python", "-c", LOOK, far_away / "data")
    expected = [str(me.folder), ["file"], f"{me.folder}/models/hub"]
    assert json.loads(me(command, *asked, **env).stdout) == expected
    printed = me(command, "--dry-run", *asked, **env).stdout
    assert json.loads(me.shell(*shlex.split(printed), **env).stdout) == expected


@pytest.mark.parametrize("image", ["cpu", "cpu:env"])
@pytest.mark.parametrize("command", ["run", "shell"])
def test_here_and_in_a_job(me, far_away, command, image):
    check_launch(me, far_away, command, image, SLURM_JOB_ID=str(JOB), SLURMD_NODENAME="here")


def test_in_docker(me, far_away, dockerd):
    me("build", "--flavor", "cpu", "--format", "docker", "--no-check", DOCKER_HOST=dockerd)
    check_launch(me, far_away, "run", "cpu:docker", DOCKER_HOST=dockerd)


@pytest.mark.parametrize(("gpu", "mask"), [("nvidia", None), ("nvidia", "1,3"), ("nvidia", ""), ("amd", None)])
def test_dockers_dry_run_asks_for_the_same_gpus(me, dockerd, monkeypatch, gpu, mask):
    """No container can start with a GPU here, but the daemon takes the requests."""
    me("build", "--flavor", "cpu", "--format", "docker", "--no-check", DOCKER_HOST=dockerd)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if mask is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    image = DockerImage(Path(f"docker-daemon:{find_image(me.project, 'cpu:docker').tag}"))
    spec = describe_run(me.project, find_site(me.project), image).changed(gpu=gpu)
    client = docker.DockerClient(dockerd)
    with launcher(me.project, spec) as found:
        typed, options = found.command_line(["true"]), found.options
    by_hand = me.shell("docker", "create", *typed[2:], DOCKER_HOST=dockerd).stdout.strip()

    def settings(container):
        container.remove()
        host, config = container.attrs["HostConfig"], container.attrs["Config"]
        gpus = [(each["Count"], each["DeviceIDs"] or [], each["Capabilities"]) for each in host["DeviceRequests"] or ()]
        return (
            gpus,
            [each["PathOnHost"] for each in host["Devices"] or ()],
            sorted(host["Binds"]),
            sorted(config["Env"]),
            config["User"],
        )

    ours = settings(client.containers.create(image.tag, ["true"], **options))
    assert ours == settings(client.containers.get(by_hand))
    wanted = {None: [(-1, [], [["gpu"]])], "1,3": [(0, ["1", "3"], [["gpu"]])], "": []}[mask]
    assert ours[:2] == ((wanted, []) if gpu == "nvidia" else ([], ["/dev/kfd", "/dev/dri"]))
