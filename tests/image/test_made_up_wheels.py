"""From lock to image through a loopback index. The base, Python and the runtime are real."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.support.user import git_repository
from tests.support.wheels import tarball, torch_family, wheel
from torchkiln.system.assets import STARTER

pytestmark = pytest.mark.slow

SMALL = "torch==2.5.1\n"


def cached(lock, name):
    [package] = [package for package in lock.record.pip if package.name == name]
    return Path(os.environ["TORCHKILN_CACHE"], "downloads", package.sha256)


@pytest.mark.parametrize(
    ("flavor", "printed", "flags"),
    [
        ("cpu", "2.6.0+cpu None None 0.21.0+cpu 2.6.0+cpu", set()),
        ("cu118", "2.6.0+cu118 11.8 None 0.21.0+cu118 2.6.0+cu118", {"--nv"}),
        ("cu121", "2.5.1+cu121 12.1 None 0.20.1+cu121 2.5.1+cu121", {"--nv"}),
        ("rocm", "2.5.1+rocm6.2 None 6.2.41133 0.20.1+rocm6.2 2.5.1+rocm6.2", {"--rocm"}),
    ],
)
@pytest.mark.thorough
def test_the_starter_through_pytorchs_index(user, flavor, printed, flags):
    user.write("environment.yml", (STARTER / "environment.yml").read_text())
    user("build", "--flavor", flavor, "--no-check")
    code = (
        "import torch as t, torchvision as v, torchaudio as a;"
        "print(t.__version__, t.version.cuda, t.version.hip, v.__version__, a.__version__)"
    )
    assert user.python(flavor, code) == printed
    assert user("run", "--image", flavor, "--", "torchrun").stdout == "ran\n"
    words = user("run", "--image", flavor, "--dry-run", "--", "true").stdout.split()
    assert {"--nv", "--rocm"} & set(words) == flags
    lock = user.read_lock(flavor)
    assert lock.versions["filelock"] != "0.0.1"
    assert "127.0.0.1" not in "".join(lock.texts.values())


def test_a_failed_build_leaves_the_old_image(user):
    user.write("requirements.txt", SMALL)
    first = user.json("build", "--flavor", "cpu", "--no-check")["builds"][0]
    image, kept = user.folder / "out/cpu.sif", user.folder / first["kept"]
    assert image.samefile(kept)
    assert not kept.stat().st_mode & 0o222
    assert user("run", "--image", "cpu", "--", "sh", "-c", "command -v g++", code=1).stdout == ""

    hashes = user.folder / "envs/cpu/requirements.txt"
    right = hashes.read_text()
    hashes.write_text(re.sub(r"(torch==\S+ --hash=sha256:)\w+", r"\g<1>" + "0" * 64, right))
    assert "does not have the sha256 that is locked" in user("build", "--flavor", "cpu", code=2).stderr
    hashes.write_text(right)
    assert image.samefile(kept)
    assert [path.name for path in kept.parent.iterdir()] == [kept.name]

    # This torch has no tensors, so the check fails.
    user.write("requirements.txt", SMALL + "filelock\n")
    [second] = user.json("build", "--flavor", "cpu", code=6)["builds"]
    assert (second["check"], second["reused"]) == ("failed", False)
    assert image.samefile(kept)


@pytest.mark.thorough
def test_a_torch_that_is_wrong_inside_is_never_made_current(user, server):
    for filename, content in torch_family("cu121", "2.5.1", 311, built_for="cpu"):
        server.publish("/cu121", filename, content)
    broken = {"torch/__init__.py": "raise ImportError('iJIT_NotifyEvent')"}
    server.publish("/cpu", *wheel("torch", "2.5.1+cpu", tag="cp311-cp311-linux_x86_64", files=broken))
    user.write("requirements.txt", SMALL)
    user.env["TORCHKILN_TORCH_INDEX"] = server.url
    assert "(CPU only), not a cu121 build" in user("build", "--flavor", "cu121", code=2).stderr
    assert "torch cannot be imported: ImportError: iJIT" in user("build", "--flavor", "cpu", code=6).stdout
    assert not list((user.folder / "out").glob("*.sif"))


@pytest.mark.thorough
def test_a_plain_environment_with_packages_from_everywhere(user, server, tmp_path):
    def setup(name, first=""):
        return f"{first}\nfrom setuptools import setup\nsetup(name='{name}', version='1.0', py_modules=['{name}'])\n"

    against_torch = "import torch; open('fused.py', 'w').write(f'BUILT_FOR = {torch.__version__!r}')"
    sources = {
        "setup.py": setup("fused", against_torch),
        "PKG-INFO": "Metadata-Version: 1.1\nName: fused\nVersion: 1.0",
    }
    server.login = "me:secret"
    server.publish("/simple", "fused-1.0.tar.gz", tarball({f"fused-1.0/{k}": v for k, v in sources.items()}))
    server.publish("/simple", *wheel("crashing", "1.0", files={"crashing.py": "import os; os.abort()"}))
    git_repository(tmp_path / "repo", {"setup.py": setup("fromgit", "import torch"), "fromgit.py": ""})
    user.write("vendor/local/setup.py", setup("local"))
    user.write("vendor/local/local.py", "")
    filename, content = wheel("loose", "1.0")
    (user.folder / filename).write_bytes(content)
    index = server.url.replace("//", "//me:secret@")
    lines = [f"--extra-index-url {index}/simple", "fused", "crashing", f"git+{tmp_path.as_uri()}/repo"]
    user.write("requirements.txt", SMALL + "\n".join([*lines, "./vendor/local", filename]))

    user.lock("cpu")  # so that the build has only the spec to take the password from
    shutil.rmtree(cached(user.read_lock("cpu"), "crashing"), ignore_errors=True)
    done = user("build", "--flavor", "cpu", "--format", "env", code=6)
    assert "error: `import crashing` fails: it crashed with signal 6" in done.stdout
    assert "imported fromgit, fused, local, loose" in done.stdout
    user("build", "--flavor", "cpu", "--format", "env", "--no-check")
    assert user.python("cpu:env", "import fused; print(fused.BUILT_FOR)") == "2.5.1+cpu"
    activated = user.shell(
        "bash", "-c", '. out/cpu.env/bin/activate && echo "[$PYTHONPATH]" && torchrun', PYTHONPATH="x"
    )
    assert activated.stdout == "[]\nran\n"
    asked = ("build", "--flavor", "cpu", "--format", "env", "--dry-run")
    assert "reuse" in user(*asked, BUILD_NUMBER="77").stdout
    assert "reuse" in user(*asked, CC="/no/gcc", CFLAGS="-O0", CUDA_HOME="/no").stdout
    assert "reuse" not in user(*asked, FUSED_BUILD_OPS="1").stdout
    assert "secret" not in done.stdout + done.stderr + "".join(user.read_lock("cpu").texts.values())


def test_a_users_own_image_is_never_overwritten(user):
    mine = user.write("out/cpu.sif", "mine")
    assert "is in the way" in user("build", "--flavor", "cpu", code=2).stderr
    assert mine.read_text() == "mine"
