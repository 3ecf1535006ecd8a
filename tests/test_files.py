import pytest

from torchkiln.files import replacing, scratch


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    def write():
        with replacing(tmp_path / "a") as draft:
            draft.write_text("half")
            raise KeyboardInterrupt

    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_scratch_clears_what_dead_runs_left_and_spares_living_ones(tmp_path):
    (tmp_path / f"{0:012}/big").mkdir(parents=True)
    (tmp_path / f"{0:012}.claim").touch()
    with scratch(tmp_path) as first, scratch(tmp_path) as second:
        assert {path for path in tmp_path.iterdir() if path.is_dir()} == {first, second}
    assert not list(tmp_path.iterdir())
