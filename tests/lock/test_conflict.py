"""Reading the solvers' failures. `recorded/` has their real output, with host names and paths replaced."""

from datetime import date
from pathlib import Path

import pytest

from torchkiln.lock.conflict import Kind, read_conda_lock_failure, read_uv_failure
from torchkiln.spec.model import PipItem
from torchkiln.system.errors import ToolFailed, Unavailable
from torchkiln.system.process import ProcessResult
from torchkiln.system.text import Origin

NOTHING = {
    "kind": Kind.PIP,
    "ranges": (),
    "concerns_torch": False,
    "too_new": {},
    "needed_by_torch": set(),
    "refusing_extra": None,
    "unbuilt": None,
    "lacks_a_name": False,
    "without_wheel": (),
    "glibcs": (),
}


def recorded(name):
    return ProcessResult(1, "", (Path(__file__).parent / f"recorded/{name}.txt").read_text())


def facts(conflict):
    return {name: getattr(conflict, name) for name, nothing in NOTHING.items() if getattr(conflict, name) != nothing}


@pytest.mark.parametrize(
    ("name", "package", "expected"),
    [
        ("pins", "idna", {}),
        ("unknown-name", "pickle", {"lacks_a_name": True}),
        ("too-new-range", "humanize", {"too_new": {"humanize": None}}),
        ("too-new-pin", "humanize", {"too_new": {"humanize": date(2024, 10, 5)}}),
        ("torch-needs", "sympy", {"concerns_torch": True, "needed_by_torch": {"sympy"}}),
        ("needs-torch", "torchvision", {"concerns_torch": True, "ranges": (("torch", "==2.3.1"),)}),
        (
            "extra",
            "transformers",
            {
                "concerns_torch": True,
                "ranges": (("torch", ">=2.1,<2.7"),),
                "refusing_extra": ("transformers", "torch>=2.1,<2.7"),
            },
        ),
        ("newer-glibc", "pyqt6-qt6", {"without_wheel": (("pyqt6-qt6", "6.10.0"),)}),
        ("unbuilt", "gym", {"kind": Kind.BROKEN, "unbuilt": ("gym", "0.21.0")}),
    ],
)
def test_what_uv_says(name, package, expected):
    conflict = read_uv_failure(recorded(f"uv-{name}"), [])
    assert facts(conflict) == expected
    assert package in conflict.packages


def test_uvs_error_names_the_lines_that_take_part():
    items = [PipItem("six", "", Origin("spec", 1)), PipItem("idna", "==2.0", Origin("spec", 2))]
    error = read_uv_failure(recorded("uv-pins"), items).error
    assert error.message == "the pip packages cannot be installed together: idna==2.0 (spec:2)"
    assert error.detail.startswith("Because requests==2.31.0 depends on idna>=2.5,<4")


def test_an_index_that_does_not_answer_is_no_fault_of_the_pins():
    assert isinstance(read_uv_failure(recorded("uv-silent-index"), []).error, Unavailable)


@pytest.mark.parametrize(("name", "package", "glibcs"), [("pins", "numpy", set()), ("glibc", "libcudnn", {"2.28"})])
def test_what_conda_lock_says(name, package, glibcs):
    conflict = read_conda_lock_failure(recorded(f"conda-lock-{name}")).conflict
    assert (conflict.kind, set(conflict.glibcs)) == (Kind.CONDA, glibcs)
    assert package in conflict.packages
    assert all(line[0] in "├└" for line in conflict.error.detail.splitlines())


def test_a_crash_of_conda_lock_is_no_conflict():
    assert isinstance(read_conda_lock_failure(ProcessResult(137, "", "")), ToolFailed)
