"""An image holds what the project asked for, and what is made for other people holds no secret."""

import json
import shutil
from types import SimpleNamespace

import pytest

from tests.support.containers import PATH, debian_layer
from tests.support.user import User, git_repository
from tests.support.wheels import wheel
from torchkiln.dockerfile.build_args import masked, may_be_secret
from torchkiln.image.formats.squashfs.layer import Entry, Layer
from torchkiln.image.packages.clashes import settle_clashes, without
from torchkiln.lock.store import read_lock
from torchkiln.system.assets import STARTER
from torchkiln.system.reporter import Reporter

SITE = "opt/env/lib/python3.10/site-packages"
BUILD = ("build", "--flavor", "cpu", "--no-check")


@pytest.mark.slow
@pytest.mark.thorough
def test_the_working_copy_and_one_of_two_rivals_are_installed(user, server):
    server.missing = 404
    server.publish("/simple", *wheel("lab-plugin", "1.0", requires=["lab-own>=1", "lab-runtime"]))
    for name in ("lab-runtime", "lab-runtime-gpu", "lab-runtime-next"):
        files = {"runtime/__init__.py": "from .core import *", "runtime/core.py": f"NAME = {name!r}"}
        server.publish("/simple", *wheel(name, "1.0", files=files))
    spec = f"--extra-index-url {server.url}/simple\ntorch==2.5.1\nlab-plugin\nlab-runtime-gpu\n"
    user.write("requirements.txt", spec)
    user.write("lab_own/__init__.py", "")
    server.publish("/simple", *wheel("lab-own", "9.0"))
    assert "lab-own" in user.lock("cpu")[0].versions  # as in a lock from before the project was a package
    user.write("setup.py", "from setuptools import setup\nsetup(name='lab-own', version='2.0')")
    user(*BUILD)
    code = "import lab_own, runtime; print(lab_own.__file__, runtime.NAME)"
    assert user.python("cpu", code) == f"{user.folder}/lab_own/__init__.py lab-runtime-gpu"
    assert user.json("verify", "cpu", "--trust")["same"]

    del server.files["/simple/lab-own/"]
    user.write("requirements.txt", spec.replace("-gpu", "") + "lab-runtime-next\n")
    assert "lab-runtime and lab-runtime-next both install runtime" in user(*BUILD, code=2).stderr
    assert "lab-own" not in user.read_lock("cpu").versions


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("HF_TOKEN", "made-up", "***"),
        ("AWS_SECRET_ACCESS_KEY", "made-up", "***"),
        ("PIP_INDEX_URL", "https://me:made-up@h.example/simple", "https://***@h.example/simple"),
        ("http_proxy", "me:made-up@proxy.example:80", "***proxy.example:80"),
        ("ANY", "hf_" + "a" * 30, "***"),
        *((name, value, value) for name, value in {"USE_AUTH": "1", "TOKENIZERS_VERSION": "0.2", "PATH": "/a"}.items()),
        ("BASE", "ubuntu:24.04@sha256:00", "ubuntu:24.04@sha256:00"),
    ],
)
def test_what_may_be_secret(name, value, shown):
    assert masked(name, value) == shown
    assert may_be_secret(name, value) == (shown != value)


def test_an_export_takes_no_password(user):
    said = user("export", "--flavor", "cpu", "--build-arg", "PIP_INDEX_URL=https://me:hush@h.example/", code=2).stderr
    assert "PIP_INDEX_URL may hold a secret" in said
    assert "hush" not in said
    assert not user.snapshot()


@pytest.mark.slow
@pytest.mark.thorough
def test_an_export_leaves_out_what_git_ignores_in_a_local_package(user):
    setup = "from setuptools import setup\nsetup(name='mine', version='1', py_modules=[])"
    spec = {"requirements.txt": "torch==2.5.1\n./mine\n", "mine/setup.py": setup, ".gitignore": "local.py"}
    git_repository(user.folder, spec)
    for name in ("mine/.env", "mine/local.py"):
        user.write(name, "hush")
    user("export", "--flavor", "cpu", "--output", "paper")
    assert [path.name for path in user.snapshot("paper/pip/local")] == ["setup.py"]


def test_the_advice_to_build_in_a_job_holds_no_secret(user):
    user.write("requirements.txt", "torch\n")
    user.write("torchkiln.toml", "site = 'strict'\n[sites.strict]\nheavy_work_on_login = false\n")
    said = user(*BUILD, "--dry-run", "--build-arg", "HF_TOKEN=hush", "--build-arg", "CUDA=12").stderr
    assert "--build-arg HF_TOKEN --build-arg CUDA=12" in said


@pytest.mark.slow
def test_a_base_that_out_remembers_still_counts(tiny, tmp_path):
    user = tiny(tmp_path / "project")
    user.write("out/.cpu.sif.base.json", json.dumps({"format": 1, "base": "gone.sif", "build_args": ["CUDA"]}))
    assert "built on gone.sif with --build-arg for CUDA" in user(*BUILD, code=2).stderr
    before = user.snapshot("envs")
    assert "gone.sif does not exist" in user(*BUILD, "--build-arg", "CUDA=12", code=2).stderr
    assert user.snapshot("envs") == before


@pytest.mark.slow
def test_linked_code_is_not_left_out_in_silence(tiny, tmp_path):
    user = tiny(tmp_path / "project")
    (user.folder / "shared").symlink_to(user.write(tmp_path / "elsewhere/tool.py", "").parent)
    assert "shared is a link to code" in user(*BUILD, "--include-project", code=2).stderr


@pytest.mark.slow
@pytest.mark.thorough
def test_a_fresh_clone_builds_on_the_recorded_base_and_no_secret_is_kept(user, registry, request, tmp_path):
    registry.push("recorded", debian_layer(request.config.cache.mkdir("debian")), {"Env": [PATH]})
    user.write("requirements.txt", "torch==2.5.1\n")
    user.write("Dockerfile", f"FROM {registry.host}/recorded:1\nARG HF_TOKEN\nRUN echo ${{#HF_TOKEN}} >/length\n")
    user(*BUILD, "--base", user.folder / "Dockerfile", "--build-arg", "HF_TOKEN=hush-hush")
    user.write("requirements.txt", "torch==2.5.1\nfilelock\n")
    user("lock", "--flavor", "cpu")
    assert b"hush" not in b"".join(user.snapshot("envs").values())
    assert user.read_lock("cpu").record.format == 3
    clone = User(tmp_path / "clone", **user.env)
    shutil.copytree(user.folder, clone.folder, ignore=shutil.ignore_patterns("out"), dirs_exist_ok=True)
    assert "--build-arg for HF_TOKEN" in clone(*BUILD, "--locked", code=2).stderr
    clone(*BUILD, "--locked", "--build-arg", "HF_TOKEN", HF_TOKEN="hush-hush")
    script = "cat /length; ! grep -rs hush-hush /.singularity.d /.kiln /opt/env/share/torchkiln"
    assert clone("run", "--image", "cpu", "--", "sh", "-c", script).stdout == "9\n"
    shutil.rmtree(clone.folder)


@pytest.mark.parametrize(
    ("packages", "left_out"),
    [
        ({"run": ["run"], "run-gpu": ["run"]}, {"pip:run-gpu": ("",)}),
        ({"data": ["data"], "sloppy": ["sloppy", "data"]}, {"pip:sloppy": (f"{SITE}/data/",)}),
        ({"one": ["one", "utils"], "other": ["other", "utils"]}, {}),
    ],
)
def test_who_keeps_a_module_that_two_packages_install(packages, left_out):
    def layer(name):
        paths = [f"{SITE}/{module}/{file}" for module in packages[name] for file in ("__init__.py", "core.py")]
        return Layer(None, 0, [Entry(path, 0o100644, len(name)) for path in paths], [])

    lock = read_lock(STARTER / "cpu", "cpu")
    layers = {f"pip:{name}": layer(name) for name in packages}
    assert settle_clashes(Reporter(), SimpleNamespace(lock=lock, project=None), layers) == left_out
    kept = [entry.path for each in without(layers, left_out).values() for entry in each.entries]
    assert (len(kept) == len(set(kept))) == bool(left_out)


def test_conda_packages_that_overwrite_each_other_are_named():
    lock = read_lock(STARTER / "cpu", "")
    first, second = (package.name for package in lock.conda[:2])
    layers = {
        name: Layer(
            None, 0, [Entry(f"opt/env/{path}", 0o100644, size) for path in ("lib/libxcb.so", "share/man/a")], []
        )
        for name, size in ((first, 1), (second, 2))
    }
    said = []
    settle_clashes(SimpleNamespace(warn=said.append), SimpleNamespace(lock=lock, project=None), layers)
    assert [line.partition(";")[0] for line in said] == [
        f"the conda package {second} overwrites files of {first}: lib/libxcb.so"
    ]
