"""One lock gives one SIF, and `verify` tells."""

import json
import os
import shutil

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from tests.support.images import altered_copy
from tests.support.user import User
from torchkiln.system.files import sha256_file

pytestmark = [pytest.mark.slow, pytest.mark.thorough]


@pytest.fixture(scope="module")
def first(tmp_path_factory, torch_index):
    """A real base and Python, conda and pip packages with scripts and compiled code, and a made-up torch."""
    top = tmp_path_factory.mktemp("same")
    user = User(top / "first", TORCHKILN_TORCH_INDEX=f"{torch_index.url}/whl", TORCHKILN_COMPILER="false")
    user.write("environment.yml", "dependencies: [python=3.10, tqdm, pip: [torch==2.5.1, sympy==1.12, markupsafe]]\n")
    user("build", "--flavor", "cpu", "--no-check")
    yield user
    shutil.rmtree(top)


def test_another_user_folder_cache_umask_clock_locale_and_core_count(first):
    other = User(first.folder.with_name("où ça"), **first.env)
    shutil.copytree(first.folder / "envs", other.folder / "envs")
    shutil.copy(first.folder / "environment.yml", other.folder)
    someone_else = ["unshare", "--map-user=4321", "--map-group=4321"]
    other.program = [*someone_else, "sh", "-c", 'umask 077 && exec "$@"', "sh", *other.program]
    unlike = {"TZ": "Asia/Kolkata", "LC_ALL": "C", "SOURCE_DATE_EPOCH": "12345", "TORCHKILN_JOBS": "3"}
    done = other("build", "--flavor", "cpu", "--locked", "--no-check", TORCHKILN_CACHE="mon caché", **unlike)
    assert "Installing" in done.stderr
    assert "packed already" not in done.stderr
    theirs, ours = (sha256_file(user.folder / "out/cpu.sif") for user in (other, first))
    assert theirs == ours, [user("verify", "cpu").stdout for user in (other, first)]


def test_a_package_more_reuses_the_rest(first):
    first.write("more.yml", (first.folder / "environment.yml").read_text().replace("markupsafe", "markupsafe, six"))
    shutil.copytree(first.folder / "envs/cpu", first.folder / "envs/more")
    said = first("build", "--flavor", "cpu", "--name", "more", "--spec", "more.yml", "--no-check").stderr
    reused, total = said.partition(" packages are packed already")[0].split()[-3::2]
    assert int(total) - int(reused) <= 1 < int(reused)
    assert first.python("more", "import six, tqdm, sympy; print(sympy.__spec__.cached.endswith('.pyc'))") == "True"


def test_a_signed_and_pushed_copy_verifies(first, toolchain, registry):
    signed = first.folder / "signed.sif"
    shutil.copyfile(first.folder / "out/cpu.sif", signed)
    first.shell("openssl", "genpkey", "-algorithm", "ed25519", "-out", "key.pem")
    first.shell("openssl", "pkey", "-in", "key.pem", "-pubout", "-out", "public.pem")
    for words in (("sign", "--key=key.pem"), ("verify", "--key=public.pem")):
        first.shell(toolchain / "apptainer", *words, signed)
    first.shell(toolchain / "apptainer", "push", "--no-https", signed, f"oras://{registry.host}/signed:1")
    verdict = first.json("verify", "signed.sif")
    assert (verdict["same"], verdict["method"]) == (True, "bytes")
    assert verdict["sha256"] == sha256_file(first.folder / "out/cpu.sif")


def test_a_changed_file_is_named(first, toolchain):
    with altered_copy(first, toolchain, "out/cpu.sif", "changed.sif") as root:
        (root / "opt/env/lib/python3.10/site-packages/torch/version.py").write_text("changed")
        (root / "etc/new").touch()
        (root / "etc/hosts").unlink()
    assert first("verify", "changed.sif", code=7).stdout.splitlines() == [
        "/etc/hosts is missing",
        "/etc/new was added",
        "/opt/env/lib/python3.10/site-packages/torch/version.py differs",
    ]


def test_the_sbom_passes_its_schema(first):
    text = first("inspect", "cpu", "--sbom").stdout
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    components = {each["bom-ref"]: each for each in json.loads(text)["components"]}
    [torch] = [package for package in first.read_lock("cpu").record.pip if package.name == "torch"]
    assert components["pip:torch"]["hashes"][0]["content"] == torch.sha256
    assert components["base:bash"]["purl"].startswith("pkg:conda/bash@")
    assert os.fsencode(first.folder) not in text.encode()
