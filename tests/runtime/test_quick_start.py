"""A second `run` starts from its cached command line, and any change of what decided it is noticed."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

# This is torchkiln without its commands, so it ends with 99 unless the cache has the answer.
ONLY_CACHED = "import sys, torchkiln.runtime.quick_start as q; q.start_if_cached(sys.argv[1:]); sys.exit(99)"
RUN = ("run", "--", "true")


@pytest.fixture
def me(tiny, tmp_path):
    user = tiny(tmp_path / "project")
    user.write("torchkiln.toml", 'binds = ["$DATA"]\n')
    user.write("deep/er/file", "")
    (user.folder / "dangling").symlink_to(tmp_path / "later")
    (tmp_path / "bin").mkdir()
    # The tests' own PATH may have a folder that others change meanwhile, as every login does with pyenv's shims.
    user.env |= {"DATA": str(user.folder / "deep"), "PATH": f"{tmp_path}/bin:{os.defpath}"}
    user(*RUN)
    return user


def cached(me, *arguments, code=0, **env):
    return me.shell(sys.executable, "-c", ONLY_CACHED, *(arguments or RUN), code=code, **env)


def replace_the_image(me):
    shutil.copy(me.folder / "out/cpu.sif", me.folder / "out/.new")
    (me.folder / "out/.new").replace(me.folder / "out/cpu.sif")


def touch(path):
    os.utime(path, (1, 1))


CHANGES = {
    "the settings": lambda me: me.write("torchkiln.toml", 'binds = ["$DATA"]\nenv.A = "1"\n'),
    "the spec": lambda me: touch(me.folder / "requirements.txt"),
    "the lock": lambda me: touch(me.folder / "envs/cpu/lock.json"),
    "the image": replace_the_image,
    "a second image": lambda me: me.write("out/other.sif", ""),
    "a new link": lambda me: (me.folder / "deep/er/link").symlink_to("/tmp"),
    "a link's target": lambda me: (me.folder.parent / "later").mkdir(),
    "a runtime on PATH": lambda me: me.write("../bin/apptainer", ""),
    "a setting's variable": lambda me: me.env.update(TORCHKILN_SITE="lumi"),
    "a variable in the settings": lambda me: me.env.update(DATA="/tmp"),
    "a variable that names a site": lambda me: me.env.update(NERSC_HOST="perlmutter"),
    "the runtime's variables": lambda me: me.env.update(APPTAINER_NO_HOME="1"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.thorough
def test_a_change_is_noticed(me, change):
    cached(me, UNRELATED="1")
    CHANGES[change](me)
    cached(me, code=99)


def test_another_command_is_served_but_not_other_options(me):
    assert cached(me, "run", "--", "printenv", "LATER", LATER="1").stdout == "1\n"
    for words in (("run", "--env=A=1", "--", "true"), ("run", "--"), ("shell", "--", "true")):
        cached(me, *words, code=99)


def test_what_was_said_is_repeated_and_a_warning_is_never_skipped(me):
    said = me(*RUN, NERSC_HOST="perlmutter").stderr
    assert "site: perlmutter" in said
    assert cached(me, NERSC_HOST="perlmutter").stderr == said
    me.write("requirements.txt", "torch==2.4.1\n")
    assert "is out of date" in me(*RUN).stderr
    cached(me, code=99)


def test_an_entry_is_private(me):
    me("run", "--env=TOKEN=x", "--", "true")
    entries = [
        path for path in Path(os.environ["TORCHKILN_CACHE"], "notes").glob("*.json") if b"KILN_ENV" in path.read_bytes()
    ]
    assert {path.stat().st_mode & 0o777 for path in entries} == {0o600}


def test_the_program_can_save_on_sigterm_and_ignores_no_signal(me):
    script = "trap 'echo saved; exit 9' TERM; grep SigIgn /proc/self/status; while :; do sleep 0.1; done"
    argv, env = [*me.program, "run", "--", "sh", "-c", script], os.environ | me.env
    with subprocess.Popen(argv, cwd=me.folder, env=env, stdout=subprocess.PIPE, text=True) as child:
        assert not int(child.stdout.readline().split()[1], 16) >> (signal.SIGPIPE - 1) & 1
        child.terminate()
        assert (child.stdout.read(), child.wait()) == ("saved\n", 9)
