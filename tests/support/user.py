"""A user at a shell, in a folder of their own."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.forked import run_forked
from torchkiln.lock.store import read_lock

REPOSITORY = Path(__file__).resolve().parents[2]
TORCHKILN = [sys.executable, "-m", "torchkiln"]


class User:
    def __init__(self, folder, **env):
        self.folder = folder
        self.env = {name: str(value) for name, value in env.items()}
        self.program = TORCHKILN
        folder.mkdir(parents=True, exist_ok=True)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def copy(self, folder):
        shutil.copytree(folder, self.folder, dirs_exist_ok=True)

    def shell(self, *argv, code=0, stdin="", **env):
        argv = list(map(str, argv))
        env = os.environ | self.env | env
        done = subprocess.run(argv, cwd=self.folder, env=env, input=stdin, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def __call__(self, *arguments, code=0, stdin="", **env):
        # Python reads such variables only as it starts. A fork would also run a script of tests/perf a second time.
        needs_a_start = any(re.match("PYTHON|LC_|LANG|LD_", name) for name in self.env | env)
        if self.program != TORCHKILN or needs_a_start or "PYTEST_CURRENT_TEST" not in os.environ:
            done = self.shell(*self.program, *arguments, code=code, stdin=stdin, **env)
        else:
            done = run_forked(list(map(str, arguments)), self.folder, dict(os.environ | self.env | env), stdin)
            assert done.returncode == code, done.stdout + done.stderr
        assert "Traceback" not in done.stderr.replace("| Traceback", "")
        return done

    def started(self, *arguments, **env):
        """A command that is still running, in a process group of its own. Its stderr can be read."""
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        # A shell's background jobs ignore Ctrl-C, and the tests may be one.
        argv = ["env", "--default-signal=INT", *self.program, *arguments]
        return subprocess.Popen(argv, cwd=self.folder, env=os.environ | self.env | env, **options)

    def json(self, *arguments, **options):
        return json.loads(self(arguments[0], "--json", *arguments[1:], **options).stdout)

    def python(self, image, code, **env):
        """What a line of Python prints in an image."""
        return self("run", "--image", image, "--", "python", "-c", code, **env).stdout.strip()

    def lock(self, flavor, *options, **env):
        """Lock, and return the lock with what was said on the way. With no flavor, it is the bare command."""
        done = self("lock", *(["--flavor", flavor] if flavor else []), "--json", *options, **env)
        return self.read_lock(json.loads(done.stdout)["locks"][0]["name"]), done.stderr

    def read_lock(self, name):
        return read_lock(self.folder / "envs" / name, name)

    def snapshot(self, subfolder="."):
        return {p: p.read_bytes() for p in (self.folder / subfolder).rglob("*") if p.is_file()}


def pip_side(lock):
    return {package.name: package.version for package in lock.record.pip}


def conda_side(lock):
    return {package.name: package.version for package in lock.conda}


def git_repository(folder, files, tag=None):
    """Commit the files, and return the commit."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    steps = [["init", "-qb", "main"], ["add", "."], ["commit", "-qm", "change"]] + [["tag", tag]] * bool(tag)
    for step in steps:
        subprocess.run([*git, *step], check=True, capture_output=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
