"""Published builds of extensions. Loopback servers stand in for PyG's and for GitHub."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import rattler
from packaging.version import Version

from tests.lock import made_up
from tests.support.wheels import wheel
from torchkiln.catalog.flavors import Variant
from torchkiln.catalog.platforms import DEFAULT_PLATFORM
from torchkiln.catalog.target import Target
from torchkiln.lock.attempt import first_attempt
from torchkiln.lock.conflict import Kind
from torchkiln.lock.model import PipPackage
from torchkiln.lock.repairs import compile_after_all, take_published_builds
from torchkiln.lock.solve.prebuilt import PrebuiltFinder
from torchkiln.lock.torch.candidates import CandidateSet
from torchkiln.system.files import sha256

TAG = "cp311-cp311-linux_x86_64"
FLASH = "/Dao-AILab/flash-attention/releases/download/v2.1.2/flash_attn-2.1.2+{}-" + TAG + ".whl"


def publish_at_pyg(server, page, *tags, tag=TAG):
    wheels = dict(wheel("torch-scatter", f"2.1.2+{each}", tag=tag) for each in tags)
    server.files |= {f"/files/{name}": content for name, content in wheels.items()}
    server.files[f"/{page}.html"] = "".join(f'<a href="files/{name}">{name}</a>' for name in wheels).encode()
    return wheels


def builds(project, partition, name):
    source = PipPackage(name=name, version="2.1.2", filename=f"{name}-2.1.2.tar.gz", index="pypi")
    return PrebuiltFinder(project, None).builds_for(partition, [source], Target(DEFAULT_PLATFORM, "3.11", "2.28"))


@pytest.fixture
def found(project, server):
    """A function that gives the file that takes a source's place beside a wheel of torch."""

    def find(name, torch, variant, line="", address=server.url):
        settings = replace(project.settings, pyg_wheels=address, github_wheels=address)
        partition = made_up.split(project.root, pip=line)
        chosen = replace(partition.choice.torch, version=Version(torch), variant=Variant(variant))
        partition = replace(partition, choice=CandidateSet(chosen, ()))
        return " ".join(each.item.url for each in builds(replace(project, settings=settings), partition, name))

    return find


@pytest.mark.parametrize(
    ("torch", "variant", "tag"),
    [
        ("2.4.1", "cu121", "cu123torch2.4cxx11abiFALSE"),
        ("2.4.1", "cu118", "cu118torch2.4cxx11abiFALSE"),
        ("2.6.0", "cu124", "cu12torch2.6cxx11abiFALSE"),
        ("2.6.0", "cu126", "cu12torch2.6cxx11abiTRUE"),
        ("2.7.1", "cu128", "cu12torch2.7cxx11abiTRUE"),
        ("2.5.1", "cu121", None),
        ("2.7.1", "cu118", None),
        ("2.7.1", "rocm6.3", None),
    ],
)
def test_a_makers_wheel_must_match_torch_cuda_and_the_abi(found, server, torch, variant, tag):
    for start in ("cu123torch2.4", "cu118torch2.4", "cu12torch2.6", "cu12torch2.7"):
        server.files |= {FLASH.format(f"{start}cxx11abi{abi}"): b"wheel" for abi in ("TRUE", "FALSE")}
    assert found("flash-attn", torch, variant).replace("%2B", "+") == (server.url + FLASH.format(tag) if tag else "")


def test_pygs_wheel_must_match_torch_the_variant_and_python(found, server):
    publish_at_pyg(server, "torch-2.4.0+cu121", "pt23cu121", "pt24cu118", "pt24cu121")
    publish_at_pyg(server, "torch-2.5.0+cu121", "pt25cu121", tag="cp310-cp310-linux_x86_64")
    assert found("torch-scatter", "2.4.1", "cu121").endswith(f"+pt24cu121-{TAG}.whl")
    assert not found("torch-scatter", "2.4.1", "cu124") + found("torch-scatter", "2.5.1", "cu121")


@pytest.mark.parametrize("line", ["--no-binary torch-scatter", f"'torch-scatter==2.1.2 --hash=sha256:{'0' * 64}'"])
def test_no_server_is_asked_for_a_source_that_the_spec_insists_on(found, server, line):
    assert (found("torch-scatter", "2.4.1", "cu121", line), server.requests) == ("", [])


def test_a_server_that_is_off_or_silent_leaves_the_source(found, dead_address):
    assert not found("flash-attn", "2.4.1", "cu121", address="") + found(
        "flash-attn", "2.4.1", "cu121", "", dead_address
    )


def test_condas_torch_takes_condas_build_until_that_conflicts(project):
    def record(build, *depends):
        fields = rattler.PackageRecord(
            "pytorch_scatter", "2.1.2", rattler.BuildString(build), 0, "linux-64", depends=list(depends)
        )
        return rattler.RepoDataRecord(fields, "a-1-0.conda", "file:///conda-forge/a-1-0.conda", "file:///conda-forge")

    right = ("python >=3.11,<3.12", "pytorch >=2.4.1,<2.5", "cuda-version >=12.0,<13")
    records = [
        record("cpu_py311_0", *right[:2]),
        record("cuda118_py311_0", *right),
        record("cuda121_py310_0", "python >=3.10,<3.11", *right[1:]),
        record("cuda121_py311_0", right[0], "pytorch >=2.5,<2.6", right[2]),
        record("cuda121_py311_1", *right),
    ]
    partition = made_up.split(project.root, from_conda=True)
    partition = replace(partition, channels=SimpleNamespace(records=lambda names: dict.fromkeys(names, records)))
    attempt = replace(first_attempt(made_up.plan(partition.spec), partition.spec), partition=partition)
    attempt = take_published_builds(attempt, made_up.solution(prebuilt=builds(project, partition, "torch-scatter")))
    assert "pytorch_scatter ==2.1.2 cuda121_py311_1" in attempt.partition.conda_specs()
    again = compile_after_all(attempt, made_up.conflict(Kind.CONDA)).partition
    assert (again.conda_specs(), builds(project, again, "torch-scatter")) == (partition.conda_specs(), [])


@pytest.mark.slow
def test_a_wheel_is_locked_by_its_hash_and_its_server_can_be_turned_off(user, server):
    [(filename, content)] = publish_at_pyg(server, "torch-2.4.0+cpu", "pt24cpu").items()
    user.write("requirements.txt", "torch==2.4.1\ntorch-scatter==2.1.2\n")
    user.write(".python-version", "3.11\n")
    lock, said = user.lock("cpu", TORCHKILN_PYG_WHEELS=server.url)
    [package] = [each for each in lock.record.pip if each.name == "torch-scatter"]
    assert (package.filename, package.sha256, lock.sources) == (filename, sha256([content]), [])
    assert "chose torch-scatter from 127.0.0.1: it is built for this torch" in said
    server.requests.clear()
    assert "the setting pyg_wheels turns off" in user("build", "--flavor", "cpu", "--locked", code=5).stderr
    assert not server.requests
