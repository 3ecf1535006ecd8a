"""An archive is data that stays in its folder, on every Python."""

import tarfile
from pathlib import Path

import pytest

from tests.support.wheels import tarball
from torchkiln.net.trees import package_folder, unpack
from torchkiln.system.errors import InputError


@pytest.fixture
def unpacked(tmp_path, monkeypatch):
    monkeypatch.delattr(tarfile, "data_filter", raising=False)

    def load(files):
        (tmp_path / "a.tar.gz").write_bytes(tarball(files))
        return unpack(tmp_path / "a.tar.gz", tmp_path / "deep/tree")

    return load


@pytest.mark.parametrize(
    "files",
    [
        {"a/l": Path("../.."), "a/l/marker": "x"},
        {"a/l/marker": "x", "a/l": Path("../..")},
        {"a/../../marker": "x"},
        {"a/l": Path("/etc/passwd")},
        {"a/l": Path("m/m/../.."), "a/m": Path()},
    ],
)
def test_a_path_that_leads_out_is_refused(unpacked, tmp_path, files):
    with pytest.raises(InputError, match="leads out of its folder"):
        unpacked(files)
    assert [path.name for path in (tmp_path / "deep").iterdir()] == ["tree"]


def test_links_within_it_are_kept_and_a_subdirectory_cannot_leave_it(unpacked):
    top = unpacked({"a/README": Path("docs/index.md"), "a/docs/index.md": "text"})
    assert (top / "README").read_text() == "text"
    assert package_folder(top, "a.tar.gz#subdirectory=docs") == top / "docs"
    with pytest.raises(InputError, match="has no folder"):
        package_folder(top, "a.tar.gz#subdirectory=../..")
