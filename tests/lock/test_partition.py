"""Where the packages go before anything is solved, and what is wrong with conda's answer."""

from datetime import date
from functools import partial

import pytest

from tests.lock import made_up
from tests.lock.made_up import EXPORT, locked, provided, solution
from torchkiln.conda.lockfile import parse_conda_lock
from torchkiln.lock.conflict import Kind
from torchkiln.lock.solve.conda_conflicts import broken_limits_in, second_torch_in
from torchkiln.lock.solve.conda_problem import without_replaced
from torchkiln.lock.solve.conda_solver import CondaSolver
from torchkiln.lock.solve.cutoff import Cutoff
from torchkiln.lock.solve.package_rules import (
    with_known_limits,
    with_libraries,
    with_one_opencv,
)
from torchkiln.spec.model import LockedVersion, Spec, summarize
from torchkiln.system.assets import STARTER
from torchkiln.system.errors import InputError, Unsatisfiable


@pytest.fixture
def split(tmp_path):
    return partial(made_up.split, tmp_path)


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
    assert (partition.conda_specs()[1:], list(map(str, partition.pip))) == expected
    assert note in " ".join(summarize(partition.notes))


@pytest.mark.parametrize(("line", "said"), [("ffmpeg=9", "ffmpeg 9.*"), ("nmupy", "nmupy")])
def test_a_program_that_no_channel_has_is_refused(split, line, said):
    with pytest.raises(InputError, match=rf"no conda channel has {said} \(env.yml:1\)"):
        split(line)


@pytest.mark.parametrize(("pin", "spec"), [("3.11", "3.11.*"), ("3.11.8", "==3.11.8"), ("3.11.2", "3.11.*")])
def test_pythons_patch_release_is_kept_where_the_channels_have_it(split, pin, spec):
    assert split(f"python={pin}").conda_specs() == [f"python {spec}"]


def test_condas_torch_brings_its_cuda(split):
    assert {"cuda-version 12.1.*", "pytorch ==2.4.1 cuda121*", "timm"} <= set(
        split("timm", from_conda=True).conda_specs()
    )


def test_an_old_torch_limits_numpy_or_is_refused(split):
    assert split("numpy", torch="2.1.2").conda_specs()[1:] == ["numpy <2"]
    with pytest.raises(Unsatisfiable, match=r"numpy>=2 \(env.yml:1\) cannot go with torch 2.1.2"):
        split(pip="numpy>=2", torch="2.1.2")


def test_only_a_python_package_that_needs_condas_torch_can_leave_conda(split):
    answer = [locked("fancy", "1", "pytorch"), locked("pytorch", "2"), locked("lammps", "1", "pytorch")]
    assert second_torch_in(split("six"), answer) is None
    assert second_torch_in(split("fancy", from_conda=True), answer) is None
    movable, stuck = second_torch_in(split("fancy, six"), answer), second_torch_in(split("fancy, lammps"), answer)
    assert (movable.kind, movable.packages) == (Kind.SECOND_TORCH, {"fancy"})
    assert stuck.kind is Kind.CONDA
    assert "lammps needs conda's own torch" in stuck.error.message


def test_conda_is_held_to_pips_pins_once(split):
    partition, answer = split("six", "numpy<2"), ([locked("cuda-version", "13.0")], provided("numpy", "2.1.0"))
    ranges = broken_limits_in(partition, *answer).ranges
    assert ranges == (("numpy", "<2"), ("cuda-version", "12.*"))
    assert broken_limits_in(partition.with_caps(ranges), *answer) is None


def test_a_package_with_an_address_cannot_come_from_conda_too(split):
    partition = split("sympy", "'six @ https://example.org/six-1-py3-none-any.whl'")
    assert broken_limits_in(partition, [], provided("six", "1.16.0")).kind is Kind.BOTH_SIDES


@pytest.mark.parametrize(
    ("named", "kept"), [("opencv-python-headless", "opencv-python-headless"), ("", "opencv-contrib-python")]
)
def test_the_opencv_that_the_user_named_stays(split, named, kept):
    solved = solution("opencv-python==4 opencv-python-headless==4 opencv-contrib-python==4").pip
    partition, packages = with_one_opencv(split(pip=named), solved)
    assert [package.name for package in packages] == [kept]
    assert f"only one build can own cv2, and {kept} does" in " ".join(summarize(partition.notes))


def test_a_package_of_a_named_channel_comes_from_nowhere_else(split):
    with pytest.raises(Unsatisfiable, match=r"six is to come from lab, which does not have it \(env.yml:1\)"):
        split("lab::six")
    with pytest.raises(Unsatisfiable, match="is in file:///c, and would have to move to the pip side"):
        split("'file:///c::timm'")


@pytest.mark.parametrize(
    ("wheel", "on_conda", "said"),
    [
        ("opencv-python", "libxcb", "OpenCV's wheel loads GL"),
        ("dm-control", "mesalib <25.1,>=25", "EGL or OSMesa"),
        ("mujoco", "mesa-llvmpipe", "EGL or OSMesa"),
        ("torchviz", "graphviz", "starts it as a program"),
        ("pycocoevalcap", "openjdk", "APPTAINER_WRITABLE_TMPFS=1"),
        (
            "phonemizer",
            "python 3.11.*",
            "left out espeak-ng: a wheel needs it, and conda-forge lacks it; build with --base",
        ),
        ("deepspeed", "python 3.11.*", "set nvcc = true"),
    ],
)
def test_what_a_wheel_starts_or_loads_is_added_or_named(split, wheel, on_conda, said):
    partition = with_libraries(split(), {wheel: "1.0"}, present=[])
    assert on_conda in partition.conda_specs()
    assert "xorg-libxcb" not in partition.conda_specs()
    assert said in " ".join(summarize(partition.notes))


@pytest.mark.parametrize(
    ("name", "version", "limits"),
    [
        ("transformers", "4.27.4", ["protobuf<3.21"]),
        ("transformers", "4.31.0", []),
        ("tensorboard-logger", "0.1.0", ["protobuf<3.21"]),
        ("librosa", "0.9.2", ["setuptools<81"]),
    ],
)
def test_an_old_package_gets_the_limit_that_it_does_not_declare(split, name, version, limits):
    limited = with_known_limits(split(pip="protobuf"), {name: version})
    assert list(map(str, limited.constraints)) == limits


def test_a_wheel_replaces_a_conda_package_only_if_the_others_accept_it():
    text = (STARTER / "cpu/conda-lock.yml").read_text()
    specs = [package.name for package in parse_conda_lock(text, "") if package.name in ("python", "torchvision")]
    left = parse_conda_lock(without_replaced(text, specs, {"pillow": "9.3.0"}), "")
    assert {"torchvision", "numpy"} <= (names := {package.name for package in left})
    assert not {"pillow", "lcms2"} & names.union(*(package.depends for package in left))
    with pytest.raises(Unsatisfiable, match=r"conda's torchvision .* needs pillow .*, not 8.3.0"):
        without_replaced(text, specs, {"pillow": "8.3.0"})


@pytest.mark.parametrize(
    ("as_of", "theirs", "limits"),
    [
        (date(2020, 9, 22), [], ["numpy <1.24", "numpy <2"]),
        (date(2023, 1, 1), [], ["numpy <2"]),
        (None, [LockedVersion("numpy", "1.21.1")], ["numpy ==1.21.1", "numpy <1.24", "numpy <2"]),
        (None, [], []),
    ],
)
def test_a_later_torch_from_conda_leaves_old_code_its_numpy(project, as_of, theirs, limits):
    assert CondaSolver(project, Spec(locked=theirs), None, None, Cutoff(as_of), frozenset())._numpy_limits() == limits
