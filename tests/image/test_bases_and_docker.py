"""--base, --format docker and export, with a real registry and a real daemon, and made-up torch wheels."""

import json
import os
import re
import subprocess
from pathlib import Path

import docker
import pytest

from tests.support.containers import AS_ROOT, PATH, PLAIN, busybox_layer, debian_layer, write_archive

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

SPEC = "torch==2.5.1\n"
PACKAGES = (
    "import glob, importlib.metadata as m, os;"
    "print(sorted(map(os.path.basename, glob.glob('/opt/env/conda-meta/*.json'))),"
    "sorted((d.name, d.version) for d in m.distributions()))"
)


@pytest.fixture(scope="module")
def debian(registry, request):
    layer = debian_layer(request.config.cache.mkdir("debian"))
    digest = registry.push("debian", layer, {"Env": [PATH, "SITE=here"]})
    return f"{registry.host}/debian:1", digest, layer


@pytest.fixture
def client(dockerd, user):
    user.env["DOCKER_HOST"] = dockerd
    return docker.DockerClient(dockerd)


def test_a_registry_base_is_locked_by_its_digest(user, debian, registry):
    digest = registry.push("moving", debian[2], {"Env": [PATH, "SITE=first"]})
    base = f"{registry.host}/moving:1"
    user.write("requirements.txt", SPEC)
    user("lock", "--flavor", "cpu")
    assert "no digest" in user("build", "--flavor", "cpu", "--base", base, "--locked", code=5).stderr
    user("build", "--flavor", "cpu", "--base", base, "--no-check")
    assert user.read_lock("cpu").record.bases == {base: digest}
    script = 'echo "$SITE [$PYTHONPATH]"; command -v apt-get; command -v python; torchrun'
    done = user("run", "--image", "cpu", "--", "sh", "-c", script, PYTHONPATH="/x")
    assert done.stdout == "first []\n/usr/bin/apt-get\n/opt/env/bin/python\nran\n"
    registry.push("moving", debian[2], {"Env": [PATH, "SITE=second"]})
    assert user.json("build", "--flavor", "cpu", "--base", base, "--no-check", "--locked")["builds"][0]["reused"]

    listed = user("run", "--image", "cpu", "--", "/sbin/ldconfig", "-p").stdout
    assert re.search(r"libz\.so\.1 .* => /(usr/)?lib/x86_64-linux-gnu/", listed)
    assert re.search(r"libsqlite3\.so\.0 .* => /opt/env/lib/", listed)
    assert f"base: {base}, as was last chosen" in user("build", "--flavor", "cpu", "--no-check").stderr
    assert user.json("inspect", "cpu")["base"]
    for options in (("--base", "none"), ()):
        user("build", "--flavor", "cpu", "--no-check", *options)
        assert user.json("inspect", "cpu")["base"] is None


def test_a_dockerfile_base_brings_apt_packages_into_either_format(user, debian, client):
    user.write("requirements.txt", SPEC)
    steps = "RUN apt-get update && apt-get install -y hello && rm -rf /tmp/*\nCOPY . /app\nENV PYTHONPATH=/app\n"
    user.write("Dockerfile", f"FROM {debian[0]}\n{steps}")
    user.write("mine.py", "print('mine')")
    user.write("torchkiln.toml", 'base = "Dockerfile"')
    for kind in ("sif", "docker"):
        user("build", "--flavor", "cpu", "--format", kind, "--no-check")
        script = "cd / && hello && python -c 'import mine, torch' && echo $SITE"
        done = user("run", "--image", f"cpu:{kind}", "--", "sh", "-c", script, PYTHONPATH="/x")
        assert done.stdout == "Hello, world!\nmine\nhere\n"
    assert user.read_lock("cpu").record.bases == {debian[0]: debian[1]}
    assert user.json("build", "--flavor", "cpu", "--base", "Dockerfile", "--no-check")["builds"][0]["reused"]


def old_glibc():
    return Path("/bin/true").read_bytes() + b"GNU C Library stable release version 2.17"


@pytest.mark.parametrize(
    ("files", "env", "cause"),
    [
        ({}, [], "has no x86_64 glibc"),
        ({"lib64/libc.so.6": old_glibc()}, [], "has glibc 2.17, and the lock needs 2.28"),
        ({"app/torch/__init__.py": b""}, ["PYTHONPATH=/app"], "sets PYTHONPATH=/app, so its own Python or torch"),
        ({"opt/env/x": b""}, [], "already has /opt/env"),
    ],
    ids=["static", "old", "shadowing", "occupied"],
)
def test_an_unfit_base_is_refused_before_any_download(user, toolchain, files, env, cause):
    libc = {"lib64/libc.so.6": old_glibc().replace(b"2.17", b"2.36")} if files else {}
    archive = write_archive(user.folder / "base.tar", busybox_layer(**libc | files), {"Env": PLAIN["Env"] + env})
    path = f"{toolchain}:{os.environ['PATH']}"
    user.shell("apptainer", "build", "--disable-cache", "base.sif", f"docker-archive:{archive}", PATH=path)
    for base in ("base.tar", "base.sif"):
        said = user("build", "--flavor", "cpu", "--base", base, code=2).stderr
        assert cause in said
        assert not re.search(r"Downloading:|of \d\d+ packages are packed", said)


def test_a_docker_image_keeps_its_large_layers_when_a_package_is_added(user, client):
    layers = []
    for spec in (SPEC, SPEC + "six\n"):
        user.write("requirements.txt", spec)
        done = user("build", "--flavor", "cu121", "--format", "docker", "--no-check", "--json")
        [build] = json.loads(done.stdout)["builds"]
        layers.append(client.images.get(build["tag"]).attrs["RootFS"]["Layers"])
    assert "Docker has 2 of the 3 layers already" in done.stderr
    assert done.stderr.count("Loading into Docker ...") == 1
    assert [one == other for one, other in zip(*layers, strict=True)] == [True, True, False]
    assert client.images.get("torchkiln/cu121").labels["torchkiln.id"] == build["id"]

    words = ["a b", "$HOME", ""]
    code = (
        "import json, sys, torch; print(json.dumps(sys.argv[1:] + [input(), open('requirements.txt').read()])); exit(9)"
    )
    argv = [*user.program, "run", "--image", "cu121:docker", "--", "python", "-c", code, *words]
    done = subprocess.run(argv, cwd=user.folder, env=os.environ | user.env, input="in", capture_output=True, text=True)
    assert (done.returncode, json.loads(done.stdout)) == (9, [*words, "in", spec])
    assert "Docker has no GPU to give" in done.stderr
    assert client.containers.list(all=True) == []


def test_with_no_daemon(user, tmp_path):
    done = user("build", "--flavor", "cpu", "--format", "docker", code=3, DOCKER_HOST=f"unix://{tmp_path}/none")
    assert "no Docker daemon answers" in done.stderr


def test_an_export_gives_the_same_packages_with_docker_and_with_apptainer(user, debian, client, toolchain):
    user.write("requirements.txt", SPEC + "./vendor/mine\n")
    user.write("vendor/mine/setup.py", "from setuptools import setup\nsetup(name='mine', version='1')")
    user("build", "--flavor", "cpu", "--no-check")
    index = user.env["TORCHKILN_TORCH_INDEX"]
    user("export", "--flavor", "cpu", "--base", debian[0], "--output", "paper", f"--build-arg=TORCH_INDEX={index}")
    folder = user.folder / "paper"
    client.images.build(path=str(folder), tag="paper", network_mode="host", buildargs={"TORCH_INDEX": index}, rm=True)
    env = os.environ | {"PATH": f"{toolchain}:{os.environ['PATH']}"}
    build = ["apptainer", "build", "--disable-cache", "--sandbox", "../out/paper", "cpu.def"]
    subprocess.run([*AS_ROOT, *build], cwd=folder, env=env, check=True)
    expected = user.python("cpu", PACKAGES)
    assert "('torch', '2.5.1+cpu')" in expected
    assert user.python("docker-daemon:paper", PACKAGES) == user.python("out/paper", PACKAGES) == expected

    user.write("notes/mine.txt", "")
    assert "is in the way" in user("export", "--flavor", "cpu", "--output", "notes", code=2).stderr
