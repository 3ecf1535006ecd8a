"""A package comes from the source that the spec names, or the lock fails. A lock that was written can be built."""

import os
import random
import secrets
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.user import conda_side, pip_side
from tests.support.wheels import conda_package, torch_family, wheel
from torchkiln.lock.solve.other_indexes import OtherIndexes
from torchkiln.spec.model import Address
from torchkiln.system.errors import Unavailable
from torchkiln.system.text import Origin

pytestmark = pytest.mark.slow

BUILD = ("build", "--flavor", "cpu", "--format", "env", "--no-check")


def fresh_wheel(name, version="1.0", **options):
    """A wheel that no cache has seen."""
    return wheel(name, version, files={f"{name}.py": f"DATA = {random.randbytes(100_000).hex()!r}"}, **options)


def files_that_hold(text, since, *folders):
    found = []
    for parent, _, names in (each for folder in folders for each in os.walk(folder)):
        for path in (Path(parent, name) for name in names if not name.endswith(".layer")):
            with suppress(FileNotFoundError):  # other tests share the cache, and their scratch files come and go
                if path.is_file() and path.stat().st_mtime >= since and text.encode() in path.read_bytes():
                    found.append(path)
    return found


@pytest.mark.parametrize("refusal", [401, 403, "/login.html"])
def test_a_refusal_is_not_taken_for_absence(project, server, refusal):
    server.login, server.refusal, server.missing = "me:right", refusal, 404
    server.files["/login.html"] = b"<form>Log in</form>"
    server.publish("/simple", *wheel("six", "0.1"))

    def listed(password):
        index = Address("index", f"{server.url.replace('//', f'//me:{password}@')}/simple", Origin("spec", 2))
        return [link.filename for link in OtherIndexes(project, [index], ["six"]).for_relay("six")]

    assert listed("right") == ["six-0.1-py3-none-any.whl"]
    with pytest.raises(Unavailable, match=r"cannot use .*/simple \(spec:2\): .* refuses us"):
        listed("wrong")


def test_a_dependency_that_alone_is_refused_stops_the_lock(user, server):
    server.missing = 404
    server.publish("/simple", *wheel("labtool", "1.0", requires=["six"]))
    server.faults["/simple/six/"] = [403] * 9
    user.write("requirements.txt", f"--extra-index-url {server.url}/simple\nlabtool\n")
    assert "/simple/six/ refuses us: HTTP 403" in user("lock", "--flavor", "cpu", code=3).stderr
    assert not (user.folder / "envs").exists()


@pytest.mark.thorough
def test_an_index_that_hides_absence_needs_leave_to_use_pypi_and_site_tags_follow_the_indexes(user, server):
    server.publish("/simple", *wheel("labtool", "1.0+git5"))
    user.write("requirements.txt", f"--extra-index-url {server.url}/simple\nlabtool==1.0+git5\nsix==1.16.0+lumi\n")
    assert 'set allow_pypi = ["six"]' in user("lock", "--flavor", "cpu", code=3).stderr
    user.write("torchkiln.toml", 'allow_pypi = ["six"]')
    lock, said = user.lock("cpu")
    assert (lock.versions["labtool"], lock.versions["six"]) == ("1.0+git5", "1.16.0")
    assert "rewrote six==1.16.0+lumi without +lumi (requirements.txt:3)" in said


@pytest.mark.thorough
def test_private_sources_are_locked_without_their_secrets_and_each_file_is_fetched_once(user, server):
    start, name, token, folder = time.time(), *(secrets.token_hex(8) for _ in range(3))
    server.login, server.missing = f"{name}:{token}/+", 404
    user.env |= {"TOKEN": f"{token}/+", "FOLDER": folder}
    private = server.url.replace("//", f"//{name}:${{TOKEN}}@")
    server.publish_channel("lab", conda_package("labdata", "1.0", files={"share/labdata": secrets.token_hex()}))
    made = [fresh_wheel("labtool"), fresh_wheel("unhashed"), fresh_wheel("loose")]
    server.publish("/simple", *made[0])
    server.publish("/simple", *made[1], hashed=False)
    server.publish(f"/{folder}", *made[2])
    pip = [f"--extra-index-url {private}/simple", f"-f {private}/${{FOLDER}}/loose/", "labtool", "unhashed", "loose"]
    lines = "".join(f"    - {line}\n" for line in pip)
    user.write("environment.yml", f"channels:\n  - {private}/lab\ndependencies:\n  - labdata\n  - pip:\n{lines}")
    lock, said = user.lock("cpu")
    assert "//${TORCHKILN_USER}:${TOKEN}@" in next(package.url for package in lock.conda if package.name == "labdata")
    said += user(*BUILD, "--locked").stderr
    assert user.python("cpu:env", "import labtool, unhashed, loose; print('imported')") == "imported"
    sent = {path.rpartition("/")[2]: count for path, count in server.sent.items()}
    assert [sent[filename] for filename, _ in made] == [len(content) for _, content in made]

    del server.files[f"/{folder}/loose/"]
    said += user("lock", "--flavor", "cpu", "--upgrade", code=3).stderr
    assert "/${FOLDER}/loose/ does not answer: HTTP 404" in said
    for secret in (name, token, folder):
        assert secret not in said
        assert (
            files_that_hold(secret, start, user.folder / "envs", user.folder / "out", os.environ["TORCHKILN_CACHE"])
            == []
        )


@pytest.mark.thorough
def test_an_index_with_ranges_is_not_asked_for_whole_wheels(user, server):
    server.ranges, server.missing = True, 404
    filename, content = fresh_wheel("labtool", requires=["six"])
    server.publish("/simple", filename, content)
    user.write("requirements.txt", f"--extra-index-url {server.url}/simple\nlabtool\n")
    assert "six" in user.lock("cpu")[0].versions
    assert server.sent[f"/simple/{filename}"] < len(content) / 2


@pytest.mark.thorough
def test_a_refresh_keeps_the_order_of_channels(user, server):
    server.missing = 404
    server.publish_channel("lab", conda_package("tomli-w", "0.1"))
    for added in ("", ", tomli-w"):
        user.write("environment.yml", f"channels: [{server.url}/lab, conda-forge]\ndependencies: [python=3.11{added}]")
        lock, _ = user.lock("cpu")
    assert conda_side(lock)["tomli-w"] == "0.1"


@pytest.mark.thorough
def test_torchs_own_triton_meets_the_need_for_one(user, server):
    for made in torch_family("rocm6.2", "2.5.1", 311):
        server.publish("/whl/rocm6.2", *made)
    server.publish("/simple", *wheel("kernels", "1.0", requires=["triton>=3"]))
    user.write("requirements.txt", f"--extra-index-url {server.url}/simple\nkernels\n")
    lock, said = user.lock("rocm6.2", TORCHKILN_TORCH_INDEX=f"{server.url}/whl")
    assert [name for name in pip_side(lock) if "triton" in name] == ["pytorch-triton-rocm"]
    assert "dropped triton: torch's own pytorch-triton-rocm takes its place" in said


def test_a_secret_in_a_query_is_refused_with_its_line(user):
    user.write("requirements.txt", "torch\nlabtool @ http://127.0.0.1/labtool-1-py3-none-any.whl?jwt=hush\n")
    said = user("lock", "--flavor", "cpu", code=2).stderr
    assert "(requirements.txt:2)" in said
    assert "hush" not in said
