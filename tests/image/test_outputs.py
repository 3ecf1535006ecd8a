"""One lock gives the same package files in every output, and each is made from the same cached layers."""

import base64
import json
import os
import re
import shutil
import subprocess

import pytest

from tests.support.containers import require, running_registry
from tests.support.server import Server
from tests.support.slurm import JOB
from tests.support.user import User
from tests.support.wheels import wheel
from torchkiln.system.assets import CONTAINERS
from torchkiln.system.files import sha256_file

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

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


def test_a_plain_environment(me):
    agrees_with_the_sif(me, "env")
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

    # The next build links what is unchanged, and takes over no edit.
    me(*BUILD, "--format", "env", "--include-project")
    later, site = (me.folder / "out/cpu.env").resolve(), "lib/python3.10/site-packages"
    assert later != prefix
    assert (later / site / "tqdm/std.py").samefile(prefix / site / "tqdm/std.py")
    assert (
        me.python("cpu:env", "import shared, sysconfig as s; print(shared.OWNER, s.get_config_var('prefix'))")
        == f"second {later}"
    )
    assert me.json("verify", "cpu:env")["same"]


def test_a_docker_image(me, dockerd):
    agrees_with_the_sif(me, "docker", DOCKER_HOST=dockerd)
    assert me.json("verify", "cpu:docker", DOCKER_HOST=dockerd)["same"]


def test_a_squashfs_for_enroot(me, toolchain):
    agrees_with_the_sif(me, "sqsh")
    assert me.json("verify", "cpu:sqsh")["same"]
    image = me.folder / "out/cpu.sqsh"
    variables = me.shell(toolchain / "unsquashfs", "-cat", image, "etc/environment").stdout
    assert re.fullmatch(r"PATH=/opt/env/bin:\S+\n(\w+=\S+\n)+", variables)
    # This is how enroot starts a command.
    start = ("env", "-i", *variables.split(), "sh", "/etc/rc", "printenv", "CONDA_PREFIX")
    assert me("run", "--image", "cpu:sqsh", "--", *start).stdout == "/opt/env\n"
    script = me("submit", "--image", "cpu:sqsh", "--script-only", "--", "true", TORCHKILN_RUNTIME="enroot").stdout
    me.write("job.sh", script)
    me.write("slurm/srun", '#!/bin/sh\necho "$@"\n').chmod(0o755)
    asked = me.shell("bash", "job.sh", SLURM_JOB_ID=str(JOB), PATH=f"{me.folder}/slurm:{os.defpath}").stdout
    assert f"--container-image={me.folder}/out/builds/cpu-" in asked
    assert re.search(f"--container-mounts=.*{me.folder}:{me.folder}", asked)


def test_an_oci_archive_has_the_same_bytes_each_time(me):
    agrees_with_the_sif(me, "oci")
    verdict = me.json("verify", "cpu:oci")
    assert (verdict["method"], verdict["sha256"]) == ("bytes", sha256_file(me.folder / "out/cpu.oci.tar"))
    cut = me.folder / "cut.oci.tar"
    cut.write_bytes((me.folder / "out/cpu.oci.tar").read_bytes()[:-50_000])
    assert "is not an image" in me("inspect", cut, code=2).stderr


def test_podman_and_docker_start_the_archive(me, podman, dockerd, slurm):
    me(*BUILD, "--format", "oci")
    code = "import os, shared; print(shared.OWNER, os.getcwd(), os.environ['MINE'], os.environ.get('PYTHONPATH'))"
    env = podman | {"MINE": "a b", "PYTHONPATH": "/host", "SLURM_CONF": slurm}
    expected = f"second {me.folder} a b None"
    assert me.python("cpu:oci", code, TORCHKILN_RUNTIME="podman", **env) == expected
    job = me("submit", "--image", "cpu:oci", "--no-check", "--wait", "--", "python", "-c", code, **env)
    assert expected in job.stdout
    docker = ("docker", "--host", dockerd)
    tag = me.shell(*docker, "load", "--quiet", "--input", "out/cpu.oci.tar").stdout.split()[-1]
    assert me.shell(*docker, "run", "--rm", "--network=none", tag, "printenv", "CONDA_PREFIX").stdout == "/opt/env\n"


def test_a_second_push_sends_only_what_has_changed(me, registry):
    require("skopeo")
    me(*BUILD, "--format", "oci")
    first = me.json("push", "cpu:oci", f"{registry.host}/mine:1")
    assert first["sent_bytes"] == first["bytes"]
    me.write("more.yml", (me.folder / "environment.yml").read_text().replace("tqdm", "tqdm, six"))
    me(*BUILD, "--format", "oci", "--spec", "more.yml", "--name", "more")
    second = me.json("push", "more:oci", f"{registry.host}/mine:2")
    assert 0 < second["sent_bytes"] < 0.05 * second["bytes"]
    assert second["digest"] in me.shell("skopeo", "inspect", "oci-archive:out/more.oci.tar").stdout
    me.shell("skopeo", "copy", "--src-tls-verify=false", f"docker://{second['reference']}", "dir:pulled")


def test_a_sif_is_pushed_with_the_users_login(me, toolchain, tmp_path):
    with running_registry(tmp_path, with_login=True) as registry:
        name, home = f"{registry.host}/sif:1", {"HOME": str(tmp_path), "DOCKER_CONFIG": str(tmp_path / "none")}
        assert "podman login" in me("push", "cpu", name, code=3, **home).stderr
        login = {"auths": {registry.host: {"auth": base64.b64encode(b"me:secret").decode()}}}
        me.write(tmp_path / ".apptainer/docker-config.json", json.dumps(login))
        pushed = me.json("push", "cpu", name, **home)["reference"]
        authfile = f"--authfile={tmp_path}/.apptainer/docker-config.json"
        me.shell(toolchain / "apptainer", "pull", "--disable-cache", "--no-https", authfile, tmp_path / "a.sif", pushed)
    assert sha256_file(tmp_path / "a.sif") == sha256_file(me.folder / "out/cpu.sif")


def test_a_sites_runtime_decides_the_format(me):
    for site, path in {"perlmutter": "out/cpu.oci.tar", "lumi": "out/cpu.sif"}.items():
        assert me.json(*BUILD, "--site", site, "--dry-run")["builds"][0]["path"] == path


def test_a_file_that_is_bound_over_the_images_wins_over_its_bytecode(me):
    edited = me.write("edited.py", "OWNER = 'edited'\n")  # of the same size
    bind = f"{edited}:/opt/env/lib/python3.10/site-packages/shared.py"
    assert me.python("cpu", "import shared; print(shared.OWNER)", APPTAINER_BIND=bind) == "edited"
    said = me("run", "--image", "cpu", "--", "python", "-vc", "import shared").stderr
    assert "shared.cpython-310.pyc matches" in said


@pytest.mark.parametrize("in_torchs_folder", [True, False])
def test_the_linker_is_told_of_a_libtorch_python_that_torch_does_not_name(tmp_path, in_torchs_folder):
    (own := tmp_path / "lib/python3.10/site-packages/torch/lib").mkdir(parents=True)
    for folder in (tmp_path / "lib", own)[: 1 + in_torchs_folder]:
        (folder / "libtorch_python.so").touch()
    argv = ["sh", "-c", '. "$0"; echo "$LIBRARY_PATH"', CONTAINERS / "prefix/share/torchkiln/environment.sh"]
    said = subprocess.check_output(argv, env={"CONDA_PREFIX": tmp_path, "HOME": tmp_path, "PATH": "/bin"}, text=True)
    assert said.strip() == ("" if in_torchs_folder else f"{tmp_path}/lib")
