"""One lock gives the same package files in every output, and each is made from the same cached layers."""

import json
import re
import shutil

import pytest

from tests.support.server import Server
from tests.support.user import User
from tests.support.wheels import wheel

pytestmark = pytest.mark.slow

BUILD = ("build", "--flavor", "cpu", "--no-check")
# Files that name the environment's path differ in that, so it is taken out.
DIGESTS = """
import hashlib, json, pathlib, sys
site = pathlib.Path(sys.prefix, "lib/python3.10/site-packages")
files = [path for path in site.rglob("*") if path.is_file() and path.suffix != ".pyc"]
print(json.dumps({str(path.relative_to(site)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}))
"""


@pytest.fixture(scope="module")
def me(tmp_path_factory, torch_index):
    """Two of their packages own the file shared.py. They have built a SIF."""
    top = tmp_path_factory.mktemp("outputs")
    user = User(top / "my projéct", TORCHKILN_TORCH_INDEX=f"{torch_index.url}/whl", TORCHKILN_COMPILER="false")
    with Server(missing=404) as index:
        for name in ("first", "second"):
            index.publish("/simple", *wheel(name, "1.0", files={"shared.py": f"OWNER = {name!r}\n"}))
        pip = f"--extra-index-url {index.url}/simple, torch==2.5.1, first, second"
        user.write("environment.yml", f"dependencies: [python=3.10, tqdm, pip: [{pip}]]\n")
        user(*BUILD)
        yield user
    shutil.rmtree(top)


def agrees_with_the_sif(me, kind, **env):
    said = me(*BUILD, "--format", kind, **env).stderr
    reused, total = re.search(r"(\d+) of (\d+) packages are packed already", said).groups()
    assert int(total) - int(reused) <= 1  # torchkiln's own files differ by output
    assert json.loads(me.python(f"cpu:{kind}", DIGESTS, **env)) == json.loads(me.python("cpu", DIGESTS))
    assert me.python(f"cpu:{kind}", "import shared; print(shared.OWNER)", **env) == "second"
    return me.json("verify", f"cpu:{kind}", **env)["same"]


def test_a_plain_environment(me):
    assert agrees_with_the_sif(me, "env")
    prefix = (me.folder / "out/cpu.env").resolve()
    # These come from a text file, from a binary, from a wheel's script and from a conda package's.
    code = "import ssl, sysconfig as s; print(s.get_config_var('prefix'), ssl.get_default_verify_paths()[3])"
    assert me.python("cpu:env", code) == f"{prefix} {prefix}/ssl/cert.pem"
    assert me.shell(prefix / "bin/torchrun").stdout == "ran\n"
    assert re.fullmatch(r"[\d.]+\n", me.shell(prefix / "bin/tqdm", "--version").stdout)
    assert (
        "code object from '"
        in me.shell(prefix / "bin/python", "-Bvc", "import shared").stderr.rpartition("shared.py\n")[2]
    )
    (prefix / "lib/python3.10/site-packages/shared.py").write_text("OWNER = 'edited'\n")
    assert me.python("cpu:env", "import shared; print(shared.OWNER)") == "edited"


def test_a_docker_image(me, dockerd):
    assert agrees_with_the_sif(me, "docker", DOCKER_HOST=dockerd)


def test_a_file_that_is_bound_over_the_images_wins_over_its_bytecode(me):
    edited = me.write("edited.py", "OWNER = 'edited'\n")  # of the same size
    bind = f"{edited}:/opt/env/lib/python3.10/site-packages/shared.py"
    assert me.python("cpu", "import shared; print(shared.OWNER)", APPTAINER_BIND=bind) == "edited"
    said = me("run", "--image", "cpu", "--", "python", "-vc", "import shared").stderr
    assert "shared.cpython-310.pyc matches" in said
