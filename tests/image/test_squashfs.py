"""Our squashfs, as unsquashfs reads it."""

import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.disks import xfs
from tests.support.fuzzing import seeds
from torchkiln.catalog.platforms import DEFAULT_PLATFORM
from torchkiln.image.formats.linker_cache import linker_cache
from torchkiln.image.formats.squashfs.codec import BLOCK, Codec
from torchkiln.image.formats.squashfs.layer import STORED, read_layer, write_layer
from torchkiln.image.formats.squashfs.tree import Tree
from torchkiln.image.formats.squashfs.writer import writing_squashfs
from torchkiln.image.packages import bytecode
from torchkiln.image.packages.relocation import unpack
from torchkiln.system.reporter import Reporter

pytestmark = pytest.mark.slow
START = 8192


def fill(root, files):
    """Bytes make a file, text a link, and None a folder."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            (root / name).write_bytes(content)
        elif content:
            (root / name).symlink_to(content)
        else:
            (root / name).mkdir()
    return root


def read_back(root):
    return {
        str(path.relative_to(root)): os.readlink(path) if path.is_symlink() else path.read_bytes()  # noqa: PTH115
        for path in root.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def write(tree, path, early=()):
    with path.open("wb") as file, writing_squashfs(file, START) as writer:
        for layer in early:
            writer.add(layer)
        writer.finish(tree, Reporter())
    return path


@pytest.fixture
def round_trip(project, toolchain):
    def pack_and_unpack(*trees, compress="gzip"):
        codec, top = Codec(toolchain.parent / "lib", compress), project.root
        with ThreadPoolExecutor(2) as pool:
            for number, tree in enumerate(trees):
                write_layer(fill(top / str(number), tree), top / f"{number}.layer", codec, pool, (), number % 2)
        tree = Tree({str(number): read_layer(top / f"{number}.layer", codec) for number in range(len(trees))}, codec)
        write(tree, top / "image")
        unpack(tree.files(), top / "unpacked", 2)
        subprocess.run(
            [toolchain / "unsquashfs", "-q", "-o", str(START), "-d", top / "back", top / "image"], check=True
        )
        assert read_back(top / "unpacked") == read_back(top / "back")
        return read_back(top / "back")

    return pack_and_unpack


@pytest.mark.thorough
def test_on_xfs_an_image_shares_its_blocks_with_the_layers(project, toolchain, tmp_path):
    codec, noise = Codec(toolchain.parent / "lib", "gzip"), random.Random(0).randbytes
    with xfs(tmp_path / "disk", 1) as disk, ThreadPoolExecutor(2) as pool:
        roots = {name: fill(tmp_path / name, {name: noise(20_000_001)}) for name in ("a", "b")}
        layers = {name: write_layer(root, disk / f"{name}.layer", codec, pool) for name, root in roots.items()}
        os.sync()
        before = shutil.disk_usage(disk).used
        write(Tree(layers, codec), disk / "image")
        assert shutil.disk_usage(disk).used - before < 0.1 * (disk / "image").stat().st_size
        write(Tree(layers, codec), tmp_path / "elsewhere")
        assert (disk / "image").read_bytes() == (tmp_path / "elsewhere").read_bytes()


@pytest.mark.parametrize("early", ["large small", "large", "small large", "large other", "other other other"])
def test_the_layers_that_are_copied_early_change_no_byte(toolchain, tmp_path, early):
    codec, noise = Codec(toolchain.parent / "lib", "gzip"), random.Random(0).randbytes
    with ThreadPoolExecutor(2) as pool:
        layers = {
            name: write_layer(
                fill(tmp_path / name, {name: noise(size)}), tmp_path / f"{name}.layer", codec, pool, (), size
            )
            for name, size in {"small": 100, "large": 200_000, "other": 300_000}.items()
        }
    tree = Tree({name: layers[name] for name in ("small", "large")}, codec)
    hurried = write(tree, tmp_path / "hurried", [layers[name] for name in early.split()])
    assert hurried.read_bytes() == write(tree, tmp_path / "plain").read_bytes()


def test_bytecode_shares_no_block_with_sources(round_trip, project, toolchain):
    files = {f"{name}.{suffix}": suffix.encode() * 20_000 for name in "abc" for suffix in ("py", "pyc")}
    assert round_trip(files) == files
    layer = read_layer(project.root / "0.layer", Codec(toolchain.parent / "lib", "gzip"))
    assert [entry.fragment for entry in layer.entries] == [0, 1, 0, 1, 0, 2]


def test_what_import_torch_reads_is_not_compressed(round_trip, project, toolchain):
    library, code = (toolchain.parent / "lib/libzstd.so.1").read_bytes(), bytes(BLOCK - 1)
    files = {"libtorch_python.so": library, "libother.so": library + b"0"}
    files |= {f"lib/site-packages/{name}/a.pyc": code for name in ("torch", "other")}
    assert round_trip(files) == files
    layer = read_layer(project.root / "0.layer", Codec(toolchain.parent / "lib", "gzip"))
    sizes = {e.path: e.blocks or layer.fragments[e.fragment][1:] for e in layer.entries if e.size}
    stored = [path for path, blocks in sizes.items() if any(size & STORED for size in blocks)]
    assert stored == ["lib/site-packages/torch/a.pyc", "libtorch_python.so"]


@pytest.mark.parametrize("compress", ["gzip", "zstd"])
@pytest.mark.thorough
def test_every_kind_of_file_comes_back(round_trip, compress):
    noise = random.Random(0).randbytes
    sizes = (0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 40 * BLOCK + 7)
    first = {
        f"sizes/{kind}-{size}": make(size) for size in sizes for kind, make in (("noise", noise), ("zeros", bytes))
    }
    first |= {"copy": first[f"sizes/noise-{BLOCK}"], "é \udcff": b"name", "link": "./sizes//../gone/"}
    # More entries than one header, one block of metadata or a plain folder inode can hold.
    second = {f"many/{number:040}": noise(number % 900) for number in range(4000)}
    assert round_trip(first, {"empty": None}, second, compress=compress) == first | second


@pytest.mark.parametrize("seed", seeds(8))
def test_random_layers_come_back(round_trip, seed):
    chance = random.Random(seed)

    def content():
        size = max(0, chance.choice([0, 100, 8192, BLOCK // 2, BLOCK, 3 * BLOCK]) + chance.randint(-2, 2))
        pieces = [chance.randbytes(size), bytes(size), (b"text" * size)[:size], bytes(size) + chance.randbytes(size)]
        return chance.choice([*pieces, "gone/" + "t" * chance.randint(1, 4000)])

    def path():
        folders = chance.choices(["a", "é", "a b", "Z" * 255], k=chance.randint(0, 4))
        name = bytes(chance.choices(range(48, 256), k=chance.choice([1, 2, 30, 254])))
        return "/".join([*folders, os.fsdecode(b"." + name)])

    trees = [{path(): content() for _ in range(chance.choice([1, 5, 60]))} for _ in range(chance.randint(1, 3))]
    trees.append(
        {f"wide/{number}{'w' * chance.randint(0, 200)}": b"" for number in range(chance.choice([1, 257, 900]))}
    )
    expected = {name: each for tree in trees for name, each in tree.items()}
    assert round_trip(*trees, compress=chance.choice(["gzip", "zstd"])) == expected


def test_layers_lie_over_each_other_as_if_unpacked(round_trip):
    first = {"lib/a": b"old", "lib64": "lib", "kept/b": b"b"}
    second = {"lib/a": b"new", "lib64/c": b"c", "kept": "elsewhere"}
    assert round_trip(first, second) == {"lib/a": b"new", "lib/c": b"c", "lib64": "lib", "kept/b": b"b"}


def test_the_linker_cache_is_one_that_glibc_reads(tmp_path):
    names = {"opt/env/lib": ["libz.so.1", "libx.so.9", "libx.so.10", "libx.a"], "usr/lib": ["libz.so.1", "libx.so"]}
    (tmp_path / "cache").write_bytes(linker_cache(lambda folder: names.get(folder, []), DEFAULT_PLATFORM))
    listed = subprocess.check_output(["/sbin/ldconfig", "-p", "-C", tmp_path / "cache"], text=True)
    assert [line.split()[-1] for line in listed.splitlines()[1:]] == [
        *("/opt/env/lib/libz.so.1", "/opt/env/lib/libx.so.10", "/opt/env/lib/libx.so.9", "/usr/lib/libx.so")
    ]


def test_bytecode_with_a_set_that_holds_none(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 10))
    source = "def f(x): return x in {None, 'a', (1, None)}, x in {..., 2}\ng = lambda: (None,) * 3"
    code = compile(source, "m.py", "exec")
    assert bytecode.with_ordered_sets(code) != code
    assert bytecode.marshal.loads(bytecode.dump(code)) == code
