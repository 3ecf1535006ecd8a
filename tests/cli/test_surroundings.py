"""Closed pipes, a module's PYTHONPATH, odd cache paths and stray files."""

import os
import subprocess

import pytest

from torchkiln.conda.toolchain import toolchain
from torchkiln.system.files import sha256_file


def test_a_closed_pipe_does_not_end_the_work(user):
    reader, writer = os.pipe()
    os.close(reader)
    argv = [*user.program, "export", "--flavor", "cpu,cu121"]
    done = subprocess.run(argv, cwd=user.folder, env=os.environ | user.env, stdout=writer, stderr=writer)
    os.close(writer)
    assert (done.returncode, sorted(os.listdir(user.folder / "out/export"))) == (0, ["cpu", "cu121"])  # noqa: PTH208


def test_a_file_that_cannot_be_a_result_is_skipped_unread(user):
    os.truncate(user.write("results/predictions.json", "["), 100 << 20)
    assert "predictions.json is not a file of up to 8 MiB" in user("report", code=2).stderr


@pytest.mark.slow
@pytest.mark.thorough
def test_a_modules_pythonpath_and_a_cache_with_a_space_and_a_comma(user):
    for name in ("yaml", "requests", "click"):
        user.write(f"module/{name}.py", "raise SystemError('made for another Python')")
    cache = user.folder / "my cache, shared"
    cache.mkdir()
    for name in ("downloads", "layers", "provides"):
        (shared := user.folder / os.environ["TORCHKILN_CACHE"] / name).mkdir(exist_ok=True)
        (cache / name).symlink_to(shared)
    user.env |= {"PYTHONPATH": str(user.folder / "module"), "TORCHKILN_CACHE": str(cache)}
    user.write("requirements.txt", "torch==2.5.1\n")
    user("build", "--flavor", "cpu", "--no-check")
    assert user.python("cpu", "import torch; print(torch.__version__)") == "2.5.1+cpu"


@pytest.mark.slow
@pytest.mark.thorough
def test_a_damaged_toolchain_is_mended_without_touching_the_rest(project):
    project.cache.root.mkdir()
    (shared := project.root / os.environ["TORCHKILN_CACHE"] / "downloads").mkdir(exist_ok=True)
    (project.cache.root / "downloads").symlink_to(shared)
    prefix = toolchain(project)
    library, program = prefix / "lib/libdeflate.so.0", prefix / "bin/apptainer"
    before = sha256_file(library), program.stat().st_ino
    os.truncate(library, 5000)
    assert toolchain(project) == prefix
    assert (sha256_file(library), program.stat().st_ino) == before
