"""Help, mistakes and Tab, under `torchkiln` and under `invoke`."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.user import REPOSITORY
from torchkiln.cli import collection
from torchkiln.project.root import find_root

PROGRAMS = {"torchkiln": ["torchkiln"], "invoke": ["invoke", "--search-root", REPOSITORY]}


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("biuld", "error: there is no command 'biuld'\nhint: did you mean build?"),
        ("build --flavour=cpu", "error: build has no option --flavour\nhint: did you mean --flavor?"),
        ("why --jsno six", "hint: did you mean --json?"),
        ("inspect --jsno", "hint: did you mean --json?"),
        ("build cpu", "hint: did you mean --flavor cpu?"),
        ("run --image cpu python x.py", "goes after two dashes"),
        ("build --flavor", "error: --flavor needs a value"),
        ("diff cpu", "error: diff needs B"),
        ("add", "error: which packages?"),
    ],
)
def test_a_mistake_gets_the_nearest_right_word(user, program, words, said):
    user.program = [sys.executable, "-m", *PROGRAMS[program]]
    assert said in user(*words.split(), code=1).stderr


def test_a_package_may_have_a_commands_name_under_invoke(user):
    user.program = [sys.executable, "-m", *PROGRAMS["invoke"]]
    user.write("requirements.txt", "build\n")
    assert "does not list lock" in user("remove", "build", "--dry-run", "lock", code=2).stderr
    assert "Example:\n  invoke why" in user("why", "--help").stdout


def test_the_overview_has_every_command_and_nothing_of_invokes(user):
    text = user("--help").stdout
    assert [name for name in collection.task_names if f"\n  {name} " not in text] == []
    assert "sudo" not in text


def test_help_says_what_each_value_is(user):
    text = "".join(user(name, "--help").stdout for name in ("submit", "compare", "logs"))
    for part in ("--warn SECONDS", "--each FILE", "--after JOB_ID", "--fail-slower PERCENT", "logs [JOB_ID] "):
        assert part in text


@pytest.mark.parametrize(
    ("typed", "offered"), [("bu", "build"), ("build --fl", "--flavor"), ("run --image c", "cpu"), ("diff c", "cpu")]
)
@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_tab(user, shell, typed, offered):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    user.write("out/cpu.sif", "")
    ask = {
        "bash": 'COMP_WORDS=(torchkiln "$@"); _complete_torchkiln torchkiln "${@: -1}"; echo "${COMPREPLY[@]}"',
        "zsh": 'words=(torchkiln "$@"); _complete_torchkiln; echo $reply',
    }
    script = f"source <(torchkiln --print-completion-script {shell}); {ask[shell]}"
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    assert offered in user.shell(shell, "-c", script, shell, *typed.split(), PATH=path).stdout.split()


@pytest.mark.parametrize(
    ("files", "for_building", "for_running"),
    [
        (["torchkiln.toml"], ".", "."),
        (["pyproject.toml"], ".", "."),
        (["envs/cpu/lock.json", "a/requirements.txt"], "a", "."),
        (["torchkiln.toml", "a/.git/HEAD"], "a/b", "a/b"),
        ([], "a/b", "a/b"),
    ],
)
def test_the_project_is_found_from_a_subfolder(user, files, for_building, for_running):
    for name in [*files, "a/b/code.py"]:
        user.write(name, "")
    found = [find_root(user.folder / "a/b", may_start_a_project=starts) for starts in (True, False)]
    assert found == [user.folder / for_building, user.folder / for_running]
