"""uv's further runs for one lock, against a mirror that gives nothing a lifetime in a cache."""

import pytest

from tests.support.user import pip_side
from tests.support.wheels import torch_family, wheel

pytestmark = pytest.mark.slow


@pytest.fixture
def user(user, server):
    server.ranges, server.missing = True, 404
    for release in ("2.4.1", "2.5.1"):
        for filename, content in torch_family("cpu", release, 311):
            server.publish("/whl/cpu", filename, content)
    for name in ("filelock", "helper", "pip", "setuptools"):
        server.publish("/simple", *wheel(name, "1.0"))
    server.publish("/simple", *wheel("library", "1.0", requires=["helper"]))
    server.publish("/simple", *wheel("library", "2.0", requires=["helper", "torch<2.5; extra == 'torch'"]))
    user.env |= {"TORCHKILN_TORCH_INDEX": f"{server.url}/whl", "UV_DEFAULT_INDEX": f"{server.url}/simple"}
    user.write(".python-version", "3.11")
    return user


def test_a_page_is_read_once_for_the_solution_its_extras_and_its_dependencies(user, server):
    user.write("requirements.txt", "torch==2.4.1\nlibrary\n")
    lock, _ = user.lock("cpu")
    assert pip_side(lock)["library"] == "2.0"
    assert lock.record.needs == {"library": ("helper",), "torch": ("filelock",)}
    assert server.requests.count("/simple/helper/") == 1


def test_an_extra_that_refuses_the_torch_leads_to_a_release_that_is_not_cached(user):
    user.write("requirements.txt", "torch==2.5.1\nlibrary\n")
    lock, said = user.lock("cpu")
    assert pip_side(lock)["library"] == "1.0"
    assert "later releases need another torch" in said
    assert lock.record.needs == {"library": ("helper",), "torch": ("filelock",)}


def test_a_cached_namesake_does_not_stand_in_for_a_private_package(user, server):
    user.write("requirements.txt", "torch==2.4.1\nlibrary\n")
    user.lock("cpu")
    server.publish("/private", *wheel("library", "2.0", requires=["filelock"]))
    user.write("requirements.txt", f"--extra-index-url {server.url}/private\ntorch==2.4.1\nlibrary\n")
    lock, _ = user.lock("cpu", "--upgrade")
    assert lock.record.needs["library"] == ("filelock",)
