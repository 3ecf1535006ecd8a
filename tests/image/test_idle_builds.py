"""A build with nothing to do answers from the cache, and the Python that installs packages is kept."""

import pytest

from torchkiln.system.kept_folders import keep_folder

BUILD = ("build", "--flavor", "cpu", "--no-check")


@pytest.mark.slow
def test_an_idle_build_loads_nothing_until_something_changes(user):
    def is_answered_from_the_cache(**env):
        done = user(*BUILD, PYTHONPROFILEIMPORTTIME="1", **env)
        assert "out/cpu.sif" in done.stdout
        return "torchkiln.cli" not in done.stderr

    def check_that_it_works_and_then_rests():
        assert not is_answered_from_the_cache()
        # Other tests may change a folder that the answer depends on, as by writing bytecode into bench/.
        assert any(is_answered_from_the_cache() for _ in range(4))

    user.write("requirements.txt", "torch==2.5.1\n")
    check_that_it_works_and_then_rests()
    changes = (
        lambda: user.write("requirements.txt", "torch==2.5.1  # a remark\n"),
        lambda: user.write("train.py", "import torch\n"),
        lambda: user.write("torchkiln.toml", "jobs = 1\n"),
        (user.folder / "out/cpu.sif").unlink,
    )
    for change in changes:
        change()
        check_that_it_works_and_then_rests()
    assert not is_answered_from_the_cache(TORCHKILN_GLIBC="2.28")


def test_a_kept_folder_is_made_again_only_if_it_was_touched(project):
    made, folder = [], project.root / "kept/folder"

    def fill(new):
        made.append(new)
        (new / "deep").mkdir(parents=True)
        (new / "deep/file").write_text("whole")

    for damage in (None, None, lambda file: file.write_text("cut"), lambda file: file.unlink()):
        if damage:
            damage(folder / "deep/file")
        keep_folder(project.cache, folder, fill)
        assert (folder / "deep/file").read_text() == "whole"
    assert len(made) == 3
