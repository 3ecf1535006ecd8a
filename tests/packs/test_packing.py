"""`pack`, as other squashfs tools and the kernel read it."""

import io
import os
import random
import subprocess
import tarfile
import zipfile

import pytest

from tests.image.test_squashfs import fill, read_back
from tests.support.containers import require
from torchkiln.packs import pack as packing
from torchkiln.packs.archives import zstd
from torchkiln.packs.writer import PackWriter
from torchkiln.project.model import Project
from torchkiln.project.settings import load_settings
from torchkiln.system.errors import KilnError
from torchkiln.system.reporter import Reporter

pytestmark = pytest.mark.slow

NOISE = random.Random(0).randbytes
FILES = {
    "a.b/photo.jpg": b"\xff\xd8\xff" + bytes(5000),
    "a/b/text": b"some text\n" * 300,
    "a/empty": b"",
    "a/nothing here": None,
    "a/link": "b/text",
    "a/large": NOISE(1 << 17) + bytes(2 << 20) + NOISE(999),
    "a/copy": b"some text\n" * 300,
    "naïve\n$name": b"x",
    os.fsdecode(b"latin-\xe9"): b"y",
    **{f"many/{n}{'-' * (n % 90)}": b"%d" % n for n in range(700)},
}


@pytest.fixture
def pack(tmp_path):
    """A function that packs a source into out/pack, and returns the bytes."""
    project = Project(tmp_path, load_settings(tmp_path, os.environ), Reporter())

    def run(source):
        packing.pack(project, tmp_path / source, tmp_path / "out/pack", dry_run=False)
        return (tmp_path / "out/pack").read_bytes()

    return run


def refused(pack, tmp_path, source):
    with pytest.raises(KilnError) as caught:
        pack(source)
    assert not list(tmp_path.glob("out/*"))
    return caught.value.message


def tar_of(*members):
    """Each member is a name with bytes, or with the target of a link."""
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname = tarfile.SYMTYPE, content
            else:
                info.size = len(content)
            tar.addfile(info, io.BytesIO(content) if info.size else None)
    return out.getvalue()


def test_unsquashfs_gives_the_folder_back(user, toolchain):
    fill(user.folder / "birds", FILES).chmod(0o700)
    (user.folder / "birds/absolute").symlink_to(user.folder / "birds/a/copy")
    assert user.json("pack", "birds", "--dry-run")["bytes"] is None
    assert user.json("pack", "birds/")["files"] == 707
    user.shell(toolchain / "unsquashfs", "-q", "-n", "-d", "back", "birds.sqfs")
    assert read_back(user.folder / "back") == read_back(user.folder / "birds") | {"absolute": "a/copy"}
    assert (user.folder / "back/a/nothing here").is_dir()
    packed = user.folder / "birds.sqfs"
    assert FILES["a.b/photo.jpg"] in packed.read_bytes()
    assert packed.stat().st_size < 300_000
    assert packed.stat().st_mode & 0o777 == 0o600


@pytest.mark.thorough
def test_the_kernel_finds_every_file(pack, tmp_path):
    require("mount")
    fill(tmp_path / "birds", FILES | {f"0/{n}": b"" for n in range(33_000)})
    pack("birds")
    (mounted := tmp_path / "mounted").mkdir()
    subprocess.run(["mount", "-t", "squashfs", "-o", "loop,ro", tmp_path / "out/pack", mounted], check=True)
    try:
        assert all((mounted / name).read_bytes() == data for name, data in FILES.items() if isinstance(data, bytes))
        assert len(os.listdir(mounted / "0")) == 33_000  # noqa: PTH208
        assert (mounted / "0/32999").exists()
    finally:
        subprocess.run(["umount", mounted], check=True)


def test_the_same_content_gives_the_same_bytes(pack, tmp_path):
    folder = fill(tmp_path / "birds", {name: data for name, data in FILES.items() if not name.startswith("latin")})
    (folder / "a/hard").hardlink_to(folder / "a/large")
    with (folder / "sparse").open("wb") as file:
        file.seek(1 << 20)
        file.write(b"end")
    expected = pack("birds")
    names = [str(path.relative_to(folder)) for path in folder.rglob("*")]
    random.Random(0).shuffle(names)
    for options in ["--sparse"], ["--gzip"], ["--gzip", "--sparse", "--format=pax"], ["--use-compress-program=xz -0"]:
        subprocess.run(["tar", *options, "--no-recursion", "-cf", "../tar", *names], cwd=folder, check=True)
        assert pack("tar") == expected
    subprocess.run(["tar", "--sort=name", "--hard-dereference", "-cf", "../tar", "."], cwd=folder, check=True)
    (tmp_path / "zst").write_bytes(zstd.compress((tmp_path / "tar").read_bytes()))
    assert pack("zst") == expected
    with zipfile.ZipFile(tmp_path / "zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in set(names) - {"a/link", "a/b", "many"}:
            archive.write(folder / name, name)
        (link := zipfile.ZipInfo("a/link")).external_attr = 0o120777 << 16
        archive.writestr(link, "b/text")
    assert pack("zip") == expected


@pytest.mark.parametrize(
    ("members", "named"),
    [
        ([("a/../../x", b"1")], "a/../../x: its path climbs out"),
        ([("/x", b"1")], "/x: its path climbs out"),
        ([("a", "/etc")], "a: it links to /etc"),
        ([("d/up", ".."), ("d/out", "up/..")], "d/out: it links to up/.."),
        ([("loop", "loop")], "loop: it links to"),
        ([("a", "."), ("a/x", b"1")], "a: the archive has files below it"),
        ([("n" * 256, b"1")], "no file system can hold such a name"),
        ([], "holds no file"),
    ],
)
def test_a_wrong_member_is_refused_by_name(pack, tmp_path, members, named):
    (tmp_path / "tar").write_bytes(tar_of(*members))
    assert named in refused(pack, tmp_path, "tar")


def test_a_damaged_archive_is_refused(pack, tmp_path):
    whole = tar_of(("a", b"1" * 600), ("b", b"2"))
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("a", "content")
    cut = [whole[:length] for length in (700, 1536, 1600)]
    others = [whole.replace(b"b\0\0", b"c\0\0"), whole * 2, zstd.compress(whole)[:-3], b"text", b""]
    for content in *cut, *others, out.getvalue().replace(b"content", b"damaged"):
        (tmp_path / "archive").write_bytes(content)
        assert "archive" in refused(pack, tmp_path, "archive")


def test_what_a_folder_cannot_hold_is_refused_by_name(pack, tmp_path):
    folder = fill(tmp_path / "birds", {"a": b"1", "d/out": "../../elsewhere"})
    assert "d/out: it links to ../../elsewhere" in refused(pack, tmp_path, "birds")
    os.mkfifo(folder / "b")
    assert "b: it is a device, a pipe" in refused(pack, tmp_path, "birds")
    assert "part of its own source" in refused(pack, tmp_path, ".")


def test_an_unreadable_file_is_refused_by_name(user, toolchain):
    (fill(user.folder / "birds", {"a": b"1", "d/secret": b"2"}) / "d/secret").chmod(0)
    if os.geteuid() == 0:
        user.program = ["setpriv", "--bounding-set=-dac_override,-dac_read_search", *user.program]
    assert "cannot pack d/secret: Permission denied" in user("pack", "birds", code=2).stderr
    assert [path.name for path in user.folder.iterdir()] == ["birds"]


@pytest.mark.parametrize(
    ("step", "harm", "said"),
    [
        ("write_data", lambda top: (top / "birds/a").write_bytes(b""), "a: it changed"),
        ("write_tables", lambda top: (top / "birds/a").write_bytes(b"b" * 999), "a: it changed"),
        ("write_tables", lambda top: (top / "birds/a").unlink(), "a: it changed"),
        ("write_tables", lambda top: (top / "birds/new").touch(), "new: it changed"),
        ("reads_back", lambda top: os.truncate(next(top.glob("out/.*")), 4000), "does not read back"),
        ("reads_back", lambda top: flip(next(top.glob("out/.*")), 100), "does not read back"),
    ],
)
def test_a_change_meanwhile_is_noticed(pack, tmp_path, monkeypatch, step, harm, said):
    fill(tmp_path / "birds", {"a": b"a" * 999, "z": b"1"})
    real = getattr(PackWriter, step)
    monkeypatch.setattr(PackWriter, step, lambda *arguments: (harm(tmp_path), real(*arguments))[1])
    assert said in refused(pack, tmp_path, "birds")


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def test_only_a_pack_is_overwritten(user):
    fill(user.folder / "birds", {"a": b"1"})
    user.write("notes", "mine")
    assert "is not a pack" in user("pack", "birds", "--output", "notes", code=2).stderr
    assert (user.folder / "notes").read_text() == "mine"
