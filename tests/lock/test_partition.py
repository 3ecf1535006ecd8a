"""The rules that move packages between conda and pip, each without a network or a solver."""

from types import SimpleNamespace

import pytest
import rattler
from packaging.version import Version

from torchkiln.catalog.flavors import Variant
from torchkiln.conda.lockfile import CondaPackage
from torchkiln.lock.model import PipPackage
from torchkiln.lock.solve.local_index import Stub
from torchkiln.lock.solve.partition import PackagePartition
from torchkiln.lock.solve.provided import Provided
from torchkiln.lock.torch.candidates import Candidate, CandidateSet
from torchkiln.spec.loader import load_spec
from torchkiln.spec.model import summarize
from torchkiln.system.errors import InputError, Unsatisfiable
from torchkiln.system.text import Origin

CHANNEL = {
    "python": {"3.11.8": [], "3.11.9": []},
    "numpy": {"1.26.4": ["python"], "2.1.0": ["python"]},
    "sympy": {"1.13.2": ["python"]},
    "six": {"1.16.0": ["python"]},
    "timm": {"1.0": ["python", "pytorch"]},
    "fancy": {"1.0": ["python", "pytorch"]},
    "lammps": {"1.0": ["libtorch"]},
    "ffmpeg": {"6.1": []},
}
EXPORT = "python=3.11.9=h1_0, sympy=1.13.2=py_0, six=1.16.0=py_0, ffmpeg=6.1=h1_0"


def record(name, version, depends):
    fields = rattler.PackageRecord(name, version, rattler.BuildString("0"), 0, "linux-64", depends=depends)
    return rattler.RepoDataRecord(
        fields, f"{name}-{version}-0.conda", f"file:///c/linux-64/{name}-{version}-0.conda", "file:///c"
    )


def locked(name, version, *depends):
    return CondaPackage(name, version, "", "", dict.fromkeys(depends, ""), Origin(""))


def provided(name, version):
    return {name: Provided(Stub(name, version), locked(name, version))}


def pip(**versions):
    return [PipPackage(name=name.replace("_", "-"), version=version) for name, version in versions.items()]


@pytest.fixture
def split(tmp_path):
    def partition(conda="", pip="", torch="2.4.1", from_conda=False):
        (tmp_path / "env.yml").write_text(f"dependencies: [{conda + ', ' if conda else ''}pip: [{pip}]]")
        channels = SimpleNamespace(
            records=lambda names: {n: [record(n, *each) for each in CHANNEL.get(n, {}).items()] for n in names}
        )
        build = "cuda121*" if from_conda else ""
        torch, vision = (
            Candidate(name, Version(version), Variant("cu121"), "3.11", build=build)
            for name, version in (("torch", torch), ("torchvision", "0.19.1"))
        )
        return PackagePartition(load_spec(tmp_path, tmp_path / "env.yml"), CandidateSet(torch, (vision,)), channels)

    return partition


def sides(partition):
    return partition.conda_specs()[1:], list(map(str, partition.pip))


@pytest.mark.parametrize(
    ("conda", "pip", "expected", "note"),
    [
        ("timm=1.0", "", ([], ["timm==1.0.*"]), "conda's would bring a second torch"),
        ("numpy=1.20", "", ([], ["numpy==1.20.*"]), "which the channels lack"),
        ("numpy", "numpy==1.26.4", ([], ["numpy==1.26.4"]), "pip runs last"),
        (f"{EXPORT}, gone=1=h1_0", "", (["ffmpeg ==6.1", "six ==1.16.0", "sympy ==1.13.2"], []), "dropped gone"),
        ("", "gitpython", (["git"], ["gitpython"]), "GitPython cannot be imported"),
    ],
)
def test_where_a_package_goes_at_first(split, conda, pip, expected, note):
    partition = split(conda, pip)
    assert sides(partition) == expected
    assert note in " ".join(summarize(partition.notes))


def test_a_program_that_no_channel_has_is_refused(split):
    with pytest.raises(InputError, match=r"no conda channel has ffmpeg 9.* \(env.yml:1\)"):
        split("ffmpeg=9")


@pytest.mark.parametrize(("pin", "spec"), [("3.11", "3.11.*"), ("3.11.8", "==3.11.8"), ("3.11.2", "3.11.*")])
def test_pythons_patch_release_is_kept_where_the_channels_have_it(split, pin, spec):
    assert split(f"python={pin}").conda_specs() == [f"python {spec}"]


def test_what_turns_out_to_need_condas_torch_leaves_conda(split):
    partition = split("fancy, six")
    assert partition.move_torch_dependents_to_pip([locked("fancy", "1", "pytorch"), locked("pytorch", "2")])
    assert sides(partition) == (["six"], ["fancy"])
    with pytest.raises(Unsatisfiable, match="lammps needs conda's own torch"):
        split("lammps").move_torch_dependents_to_pip([locked("lammps", "1", "libtorch"), locked("libtorch", "2")])


def test_condas_torch_brings_its_cuda_and_any_companion_that_pip_needs(split):
    partition = split("timm", from_conda=True)
    assert partition.move_companions_to_conda(["torchvision", "six"])
    assert not partition.move_companions_to_conda(["torchvision"])
    expected = {"cuda-version 12.1.*", "pytorch ==2.4.1 cuda121*", "torchvision ==0.19.1 cuda121*", "timm"}
    assert expected <= set(partition.conda_specs())


def test_conda_is_held_to_pips_pins_once(split):
    partition = split("six", "numpy<2")
    assert partition.apply_constraints([locked("cuda-version", "13.0")], provided("numpy", "2.1.0"))
    assert sides(partition)[0] == ["cuda-version 12.*", "numpy <2", "six"]
    assert not partition.apply_constraints([], provided("numpy", "2.1.0"))


def test_conda_is_held_back_to_what_pip_would_take_but_never_raised(split):
    partition = split("numpy")
    assert not partition.cap_conda_at_pip_versions(pip(numpy="2.2"), provided("numpy", "2.1.0"))
    assert partition.cap_conda_at_pip_versions(pip(numpy="1.26.4"), provided("numpy", "2.1.0"))
    assert sides(partition)[0] == ["numpy <=1.26.4"]


def test_known_constraints_are_hard_or_soft(split):
    assert sides(split("numpy", torch="2.1.2"))[0] == ["numpy <2"]
    with pytest.raises(Unsatisfiable, match=r"numpy>=2 \(env.yml:1\) cannot go with torch 2.1.2"):
        split(pip="numpy>=2", torch="2.1.2")
    assert split().add_known_constraints({"tensorboard": "2.8.0"})
    assert not split(pip="protobuf==4.0").add_known_constraints({"tensorboard": "2.8.0"})


def test_only_an_export_gives_way_first_to_pip_and_then_by_losing_its_pins(split):
    assert not split("sympy=1.13.2").relax_conda_pins(lambda item: True)
    partition = split(EXPORT)
    assert partition.relax_conda_pins(lambda item: item.name == "sympy")
    assert sides(partition) == (["ffmpeg ==6.1", "six ==1.16.0"], ["sympy==1.13.2"])
    assert partition.relax_conda_pins(lambda item: False)
    assert sides(partition)[0] == ["ffmpeg", "six"]
    assert not partition.relax_conda_pins(lambda item: False)
    assert partition.drop_pins_against_torch("Because torch==2.4.1 depends on sympy==1.13.1 and you require")
    assert partition.pip == []


def test_the_opencv_that_the_user_named_stays(split):
    solved = pip(opencv_python="4", opencv_python_headless="4", opencv_contrib_python="4")
    assert [p.name for p in split(pip="opencv-python-headless").with_one_opencv(solved)] == ["opencv-python-headless"]
    assert [p.name for p in split().with_one_opencv(solved)] == ["opencv-contrib-python"]
