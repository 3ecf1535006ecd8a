import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from torchkiln.system.files import replacing, write_atomic


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    def write():
        with replacing(tmp_path / "a") as draft:
            draft.write_text("half")
            raise KeyboardInterrupt

    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_write_goes_to_what_its_path_names(tmp_path):
    (tmp_path / "real").write_text("old")
    (tmp_path / "real").chmod(0o750)
    (tmp_path / "link").symlink_to("real")
    write_atomic(tmp_path / "link", "new")
    assert ((tmp_path / "real").read_text(), (tmp_path / "real").stat().st_mode & 0o777) == ("new", 0o750)
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        read = pool.submit((tmp_path / "pipe").read_text)
        write_atomic(tmp_path / "pipe", "through")
    assert (read.result(), (tmp_path / "pipe").is_fifo(), (tmp_path / "link").is_symlink()) == ("through", True, True)
