"""Each case is converted, built by plain Apptainer and run. ENGINE=spython scores that engine instead."""

import json
import os
import subprocess
from types import SimpleNamespace

import pytest

from tests.dockerfile.cases import CASES, build_options, serve_files
from tests.support.containers import AS_ROOT, PLAIN, busybox_layer, debian_layer, write_archive
from tests.support.user import User

pytestmark = [pytest.mark.slow, pytest.mark.thorough]


@pytest.fixture(scope="module")
def builder(toolchain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    env = {"PATH": f"{toolchain}:{os.environ['PATH']}", "APPTAINER_CACHEDIR": str(folder)}
    archive = write_archive(folder / "base.tar", busybox_layer(), PLAIN)
    User(folder, **env).shell("apptainer", "build", "base.sif", f"docker-archive:{archive}")
    return SimpleNamespace(env=env, base=folder / "base.sif")


def build(builder, user, scratch, *options, start=AS_ROOT, code=0, **env):
    """The image and the log. Stand-ins take the place of the host's /tmp, and must keep their file."""
    definition = user("convert", "Dockerfile", "--engine", os.environ.get("ENGINE", "torchkiln"), *options).stdout
    local = f"Bootstrap: localimage\nFrom: {builder.base}"
    (scratch / "case.def").write_text(definition.replace("Bootstrap: docker\nFrom: localhost/base:1", local))
    (scratch / "tmp").mkdir()
    (scratch / "tmp/mine").touch()
    binds = f"--bind={scratch}/tmp:/tmp,{scratch}/tmp:/var/tmp"
    argv = [*start, "apptainer", "build", "--sandbox", binds, scratch / "image", scratch / "case.def"]
    done = user.shell(*argv, code=code, **env)
    assert (scratch / "tmp/mine").exists()
    return scratch / "image", done.stdout + done.stderr


@pytest.mark.parametrize("folder", sorted(CASES.iterdir()), ids=lambda folder: folder.name)
def test_case(folder, builder, registry, server, tmp_path):
    case = json.loads((folder / "case.json").read_text())
    serve_files(server)
    user = User(folder, **builder.env)
    secrets = {f"BUILD_SECRET_{name.upper()}": file for name, file in case.get("secrets", {}).items()}
    options = build_options(folder, registry, server)
    image, log = build(builder, user, tmp_path, *options, code=255 * ("build_fails" in case), **secrets)
    assert case.get("build_fails", "") in log
    elsewhere = User(tmp_path, **builder.env)
    for check in case["checks"]:
        argv = ["apptainer", check["mode"], "--userns", "--cleanenv", "--no-home", "--no-mount=tmp,cwd", "--pwd=/"]
        assert elsewhere.shell(*argv, image, *check["args"]).stdout == check["stdout"]
    if "labels" in case:
        labels = json.loads((image / ".singularity.d/labels.json").read_text())
        assert labels.items() >= case["labels"].items()


def test_with_one_mapped_id_root_runs_the_step_and_says_so(builder, tmp_path):
    image, log = build(builder, User(CASES / "user_switch", **builder.env), tmp_path, start=["unshare", "-r"])
    assert "warning: cannot become worker, so root runs this step" in log
    assert (image / "out").read_text() == "0 /home/worker\n0 /root\n"


def test_with_one_mapped_id_files_stay_roots_and_the_step_succeeds(builder, tmp_path):
    image, log = build(builder, User(CASES / "run_chown_one_id", **builder.env), tmp_path, start=["unshare", "-r"])
    assert "all files stay root's" in log
    assert (image / "var/lib/daemon/state").read_text() == "configured\n"


def test_apt_installs_with_one_mapped_id(builder, tmp_path, request):
    (tmp_path / "debian.tar").write_bytes(debian_layer(request.config.cache.mkdir("debian")))
    (tmp_path / "debian").mkdir()
    user = User(tmp_path / "context", **builder.env)
    user.write("Dockerfile", "FROM localhost/base:1\nRUN apt-get update && apt-get install -y openssh-client\n")
    user.shell("tar", "--no-same-owner", "-xf", tmp_path / "debian.tar", "-C", tmp_path / "debian")
    debian = SimpleNamespace(base=tmp_path / "debian")
    image, _ = build(debian, user, tmp_path, start=["unshare", "-r"])
    assert (image / "usr/bin/ssh-agent").is_file()
    assert not (image / "var/lib/dpkg/updates/0000").exists()


def test_roots_home_is_found_although_the_callers_is_mounted_over_it(builder, tmp_path):
    user = User(CASES / "home_of_root", **builder.env)
    assert "uses the home folder" in user("convert", "Dockerfile").stderr
    image, _ = build(builder, user, tmp_path)
    (tmp_path / "home").mkdir()
    shown = user.shell("apptainer", "run", "--userns", f"--home={tmp_path}/home:/root", image).stdout
    assert shown == json.loads((CASES / "home_of_root/case.json").read_text())["checks"][0]["stdout"]


def test_a_definition_longer_than_a_section_may_be(builder, tmp_path):
    user = User(tmp_path / "context", **builder.env)
    user.write("Dockerfile", "FROM localhost/base:1\n" + f"RUN echo {'é' * 9000} >> /out\n" * 10)
    image, _ = build(builder, user, tmp_path)
    assert (image / "out").read_text() == f"{'é' * 9000}\n" * 10


def test_a_step_with_no_network_has_none_and_a_secret_reaches_only_the_steps(builder, tmp_path):
    user = User(tmp_path / "context", **builder.env)
    show = "readlink /proc/self/ns/net >> /out"
    user.write(
        "Dockerfile", f"FROM localhost/base:1\nARG TOKEN\nRUN --network=none {show}\nRUN {show}; echo $TOKEN >> /out"
    )
    image, log = build(builder, user, tmp_path, "--build-arg=TOKEN=hush", BUILD_ARG_TOKEN="hush $(x)")
    isolated, shared, token = (image / "out").read_text().splitlines()
    assert isolated != shared == os.readlink("/proc/self/ns/net")  # noqa: PTH115
    assert token == "hush $(x)"
    assert "hush" not in log
    assert user.shell("grep", "-rlD", "skip", "hush \\$", image).stdout == f"{image}/out\n"


def test_each_step_is_marked_with_its_line():
    definition = User(CASES / "mount_bind")("convert", "Dockerfile").stdout
    post = definition.rpartition("\n%post\n")[2].partition("\n%")[0]
    assert subprocess.run(["sh", "-n"], input=post, text=True).returncode == 0
    assert "\nrun Dockerfile:5 /bin/sh -c 'cat req.txt > /out'\n" in post
