import os

from torchkiln.image.history import earlier_bytes
from torchkiln.project.memo import memoize_on_disk


def test_an_answer_holds_until_what_was_read_changes(project):
    (folder := project.root / "mine/deep").mkdir(parents=True)
    (folder / "spec").write_text("one")
    searches = []

    def find():
        searches.append(1)
        return (folder / "spec").read_text() + "!" * (folder / "other").exists()

    def ask(question="what"):
        return memoize_on_disk(project, question, find, watch=folder.parent), len(searches)

    assert [ask(), ask(), ask("which")] == [("one", 1), ("one", 1), ("one", 2)]
    (folder / "spec").write_text("three")
    assert ask() == ("three", 3)
    (folder / "other").touch()
    os.utime(folder, (0, 0))  # the clock may not have ticked
    assert ask() == ("three!", 4)
    for note in (project.cache.root / "notes").iterdir():
        note.write_text("{")
    assert ask() == ("three!", 5)


def test_only_earlier_builds_count_as_piled_up(tmp_path):
    (tmp_path / "builds").mkdir()
    (tmp_path / "builds/cpu-1.sif").write_bytes(b"old")
    (tmp_path / "builds/cpu-2.sif").write_bytes(b"current")
    (tmp_path / "cpu.sif").hardlink_to(tmp_path / "builds/cpu-2.sif")
    assert earlier_bytes(tmp_path) == 3
