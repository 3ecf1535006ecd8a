"""A lock has what its spec declares, from where the spec says, and the two change together."""

import errno
import hashlib
import os
import shutil
from dataclasses import replace

import pytest

from tests.support.user import pip_side
from tests.support.wheels import tarball, wheel
from torchkiln.lock import fidelity, store
from torchkiln.lock.ensure import save_lock
from torchkiln.lock.model import PipPackage, SpecChoice
from torchkiln.lock.plan import plan_lock
from torchkiln.project.request import LockRequest
from torchkiln.spec.loader import load_spec
from torchkiln.system.assets import STARTER
from torchkiln.system.errors import InputError
from torchkiln.workflows import packages
from torchkiln.workflows.lock import plan_locks

ZEROS, ONES = "0" * 64, "1" * 64
WHEEL = "labtool-1.0-py3-none-any.whl"
UV_LOCK = '[[package]]\nname = "labtool"\nversion = "1.0"\n'


@pytest.fixture
def lock():
    """The starter's lock, with labtool from PyPI."""
    starter = store.read_lock(STARTER / "cpu", "cpu")
    labtool = PipPackage(name="labtool", version="1.0", filename=WHEEL, index="pypi", sha256=ONES)
    return replace(starter, record=starter.record.model_copy(update={"pip": (labtool,), "needs": {}}))


@pytest.fixture
def locked(project):
    """A project with a lock of `torch` that is up to date and has only the first release's digest."""
    (project.root / "requirements.txt").write_text("torch\n")
    plan, starter = plan_lock(project, LockRequest(flavor="cpu")), store.read_lock(STARTER / "cpu", "cpu")
    fields = {"inputs": plan.inputs, "wider_inputs": None, "spec": SpecChoice(path="requirements.txt")}
    store.write_lock(plan.folder, store.with_fields(starter, **fields))
    return project


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"labtool==1.0 --hash=sha256:{ZEROS}", f"has sha256:{ONES}, but only sha256:{ZEROS} is allowed (spec:1)"),
        (f"labtool==1.0 --hash sha256:{ZEROS} \\\n --hash=sha256:{ONES}", ""),
        ("--no-index\nlabtool", "PyPI off (spec:1), and its own sources lack labtool"),
        ("labtool\n--no-binary LabTool", "is to be compiled (spec:2)"),
        (f'{UV_LOCK}wheels = [{{url = "https://h.example/{WHEEL}", hash = "sha256:{ZEROS}"}}]', f"only sha256:{ZEROS}"),
        (f'{UV_LOCK}source = {{registry = "https://h.example/simple"}}', "and not from PyPI (spec:4)"),
    ],
)
def test_a_file_that_the_spec_rules_out(tmp_path, lock, text, cause):
    (tmp_path / "spec").write_text(text)
    found = [error.message for error in fidelity.violations(load_spec(tmp_path, tmp_path / "spec"), lock)]
    assert [cause in message for message in found] == [True] * bool(cause)


@pytest.mark.parametrize(
    ("required", "reason"), [("numpy>=1", None), ("labtool", "it lacks labtool (pyproject.toml:3)")]
)
def test_a_stored_lock_is_stale_only_if_it_lacks_something(locked, required, reason):
    (locked.root / "pyproject.toml").write_text(f'[project]\nname = "mine"\ndependencies = ["{required}"]')
    assert plan_lock(locked, LockRequest(flavor="cpu")).stale_reason == reason


def test_the_only_lock_decides_the_flavor(locked):
    assert [(plan.name, plan.stale_reason) for plan in plan_locks(locked, LockRequest(), frozen=True)] == [
        ("cpu", None)
    ]


def test_the_starter_is_refused_beside_a_file_that_asks_for_torch(project):
    (project.root / "envs").mkdir()
    shutil.copy(STARTER / "environment.yml", project.root / "envs")
    (project.root / "gpu.yml").write_text("dependencies: [pytorch]")
    with pytest.raises(InputError, match=r"although gpu\.yml asks for torch"):
        plan_locks(project, LockRequest(flavor="cpu"))


def test_a_build_of_torch_that_does_not_exist_is_refused(project):
    (project.root / "requirements.txt").write_text("torch==2.3.1+cu124\n")
    with pytest.raises(InputError, match=r"no cu124 build .* \(requirements.txt:1\)") as caught:
        plan_locks(project, LockRequest(), frozen=True)
    assert "--flavor cu121" in caught.value.hint


def test_exclude_newer_is_the_cutoff_date(project):
    (project.root / "pyproject.toml").write_text(
        '[project]\ndependencies = ["a"]\n[tool.uv]\nexclude-newer = "2024-03-05"'
    )
    [plan] = plan_locks(project, LockRequest(), frozen=True)
    assert (str(plan.as_of), plan.as_of_is_preferred) == ("2024-03-05", False)


@pytest.mark.parametrize(("name", "text"), [("requirements.txt", "torch\nsix\n"), ("torchkiln.toml", 'conda = ["a"]')])
def test_a_lock_is_not_saved_once_its_spec_has_changed(locked, name, text):
    plan = plan_lock(locked, LockRequest(flavor="cpu"))
    (locked.root / name).write_text(text)
    with pytest.raises(InputError, match="changed meanwhile"):
        save_lock(locked, plan, plan.existing)


def add_six(project, monkeypatch, meanwhile):
    """Add a package, with the old lock standing in for the solver's answer."""

    def solve(_, plans):
        meanwhile()
        return [(plan, store.with_fields(plan.existing, inputs=plan.inputs)) for plan in plans]

    monkeypatch.setattr(packages, "solve_locks", solve)
    packages.add_packages(project, ["six"], "", conda=False, dry_run=False)


@pytest.mark.parametrize("rival", ["settings", "lock"])
def test_add_gives_way_to_a_change_beside_it(locked, monkeypatch, rival):
    def meanwhile():
        if rival == "settings":
            (locked.root / "torchkiln.toml").write_text('conda = ["a"]')
        else:
            shutil.copytree(locked.root / "envs/cpu", locked.root / "envs/other")

    with pytest.raises(InputError, match="changed meanwhile"):
        add_six(locked, monkeypatch, meanwhile)
    assert (locked.root / "requirements.txt").read_text() == "torch\n"


@pytest.mark.parametrize("files_that_fit", range(4))
def test_a_full_disk_changes_neither_the_spec_nor_the_lock(locked, monkeypatch, files_that_fit):
    def contents():
        return {p: p.read_bytes() for p in locked.root.rglob("*") if p.is_file() and "cache" not in p.parts}

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    before, room = contents(), iter(range(files_that_fit))
    with pytest.raises(OSError, match="No space"):
        add_six(locked, monkeypatch, lambda: monkeypatch.setattr(os, "fsync", fsync))
    assert contents() == before


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("option", ["--no-index", "--index-url {}/simple", ""])
def test_a_public_namesake_never_wins(user, server, option):
    server.missing = 404
    (user.folder / "wheels").mkdir()
    filename, content = wheel("six", "0.1")
    (user.folder / "wheels" / filename).write_bytes(content)
    text = f"{option.format(server.url)}\n--find-links wheels\nsix\n"
    user.write("requirements.txt", text)
    assert pip_side(user.lock("cpu")[0])["six"] == "0.1"
    user("lock", "--check")
    if option:
        user.write("requirements.txt", text + "toolz\n")
        assert "(requirements.txt:1), and its own sources lack toolz" in user("lock", code=2).stderr


@pytest.mark.slow
@pytest.mark.thorough
def test_hashes_and_no_binary_choose_the_file(user, server):
    server.missing = 404
    setup = "from setuptools import setup\nsetup(name='labtool', version='1.0')"
    source = tarball({"labtool-1.0/setup.py": setup})
    server.publish("/simple", *wheel("labtool", "1.0"))
    server.publish("/simple", "labtool-1.0.tar.gz", source)
    start = f"--extra-index-url {server.url}/simple\n"
    for line in ("labtool==1.0", "torch==2.4.1"):
        user.write("requirements.txt", f"{start}{line} --hash=sha256:{ZEROS}")
        said = user("lock", "--flavor", "cpu", "--source", "pytorch", code=2).stderr
        assert (ZEROS in said, "requirements.txt:2" in said) == (True, True)
    for option in (f"--hash=sha256:{hashlib.sha256(source).hexdigest()}", "--no-binary labtool"):
        user.write("requirements.txt", f"{start}labtool==1.0 {option}")
        assert [package.name for package in user.lock("cpu")[0].sources] == ["labtool"]


@pytest.mark.slow
@pytest.mark.thorough
def test_a_uv_locks_registry_and_hash_hold(user, server):
    filename, content = wheel("six", "1.16.0")
    server.publish("/simple", filename, content)
    user.write("pyproject.toml", '[project]\nname = "mine"\ndependencies = ["six"]')
    entry = f'[[package]]\nname = "six"\nversion = "1.16.0"\nsource = {{registry = "{server.url}/simple"}}\n'
    entry += f'wheels = [{{url = "{server.url}/simple/{filename}", hash = "sha256:HASH"}}]'
    user.write("uv.lock", entry.replace("HASH", ZEROS))
    assert f"{ZEROS} is allowed (uv.lock)" in user("lock", "--flavor", "cpu", code=2).stderr
    user.write("uv.lock", entry.replace("HASH", hashlib.sha256(content).hexdigest()))
    assert [p.index for p in user.lock("cpu")[0].record.pip if p.name == "six"] == [f"{server.url}/simple"]


@pytest.mark.slow
@pytest.mark.thorough
def test_variables_and_selectors_reach_every_kind_of_image(user, toolchain):
    user.write("environment.yml", "dependencies:\n- python=3.11\n- dataclasses  # [py<37]\nvariables:\n  Mode: a $b")
    assert "dataclasses" not in user.lock("cpu")[0].versions
    for kind in ("sif", "env"):
        user("build", "--format", kind, "--no-check")
        assert user.python(f"cpu:{kind}", "import os; print(os.environ['Mode'])") == "a $b"
    path = f"{toolchain}{os.pathsep}{os.environ['PATH']}"
    assert (
        user.shell("apptainer", "exec", "--userns", "out/cpu.sif", "sh", "-c", 'echo "$Mode"', PATH=path).stdout
        == "a $b\n"
    )
