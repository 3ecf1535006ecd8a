"""The command that a build suggests when an import of the project's fails."""

import pytest

from torchkiln.lock.store import read_lock
from torchkiln.results.check import Check
from torchkiln.results.model import Finding, UnmetNeed
from torchkiln.spec.inferred.code import Code
from torchkiln.system.assets import STARTER
from torchkiln.workflows.readiness import find_needs, judge_readiness


@pytest.mark.parametrize(
    ("failure", "of_the_host", "library", "remedy"),
    [
        ("ModuleNotFoundError: No module named 'pkg_resources'", False, "", "add setuptools<81"),
        ("OSError: libsndfile.so.1: cannot open shared object file", False, "libsndfile", "add --conda libsndfile"),
        ("TypeError: Descriptors cannot be created directly.", False, "", "add protobuf<3.21"),
        ("KeyError: 'x'", False, "", "run --image cpu -- python -c import meter"),
        ("RuntimeError: Found no NVIDIA driver", True, "", ""),
    ],
)
def test_the_next_command(repository, failure, of_the_host, library, remedy):
    project = repository({"train.py": "import meter"})
    unmet = UnmetNeed(need="meter", failure=failure, is_of_the_host=of_the_host, conda_package=library)
    check = Check((Finding(id="device-works", level="ok", message="", fix=""),), unmet_needs=(unmet,))
    found = judge_readiness(project, find_needs(Code(project), ()), check, read_lock(STARTER / "cpu", ""), "cpu")
    assert (" ".join(found.remedy), found.blocked) == (remedy, ["train.py"] if remedy else [])
