"""`lock` from the command line, with real solvers."""

import json
import threading

import pytest

from tests.support.released import RELEASED
from tests.support.user import conda_side, pip_side
from tests.support.wheels import conda_package, torch_family, wheel

pytestmark = pytest.mark.slow


def environment(*conda, pip=("torch",)):
    lines = [f"  - {name}" for name in conda] + ["  - pip:"] + [f"    - {name}" for name in pip]
    return "dependencies:\n" + "\n".join(lines) + "\n"


def test_a_lock_changes_only_with_the_spec_and_then_as_little_as_possible(user):
    user.write("environment.yml", environment("python=3.11", "six=1.16", pip=["torch==2.4.1", "idna==3.6"]))
    first, _ = user.lock("cpu")
    before = user.snapshot("envs")
    user.write("environment.yml", "# a comment\r\n" + (user.folder / "environment.yml").read_text())
    assert "up to date" in user("lock", "--flavor", "cpu").stdout
    assert user.snapshot("envs") == before

    user.write("environment.yml", environment("python=3.11", "six", "toolz", pip=["torch", "idna", "einops"]))
    user("lock", "--flavor", "cpu", "--check", code=5)
    user("build", "--flavor", "cpu", "--locked", code=5)
    user("lock", "--flavor", "cpu", "--dry-run")
    user("--dry", "lock", "--flavor", "cpu")
    assert user.snapshot("envs") == before
    second, said = user.lock("cpu")
    assert second.versions.items() >= first.versions.items()
    assert second.versions.keys() - first.versions.keys() == {"toolz", "einops"}
    assert "changes: +einops" in said

    upgraded, _ = user.lock("cpu", "--upgrade")
    assert (first.record.format, upgraded.record.format) == (1, 1)
    assert upgraded.record.torch == {"torch": "2.6.0+cpu"}
    assert pip_side(upgraded)["idna"] != "3.6"
    assert conda_side(upgraded)["six"] != "1.16.0"


@pytest.mark.thorough
def test_conda_lock_has_the_last_word_when_rattler_expected_other_packages(user):
    user.write("environment.yml", environment("python=3.11", pip=["torch==2.4.1", "python-dateutil==2.8.2"]))
    expect_six = (
        "from torchkiln.conda.channels import Channels; solve = Channels.solve;"
        "Channels.solve = lambda self, specs, *more: solve(self, [*specs, 'six'], *more);"
        "from torchkiln.__main__ import main; main()"
    )
    user.program = [user.program[0], "-c", expect_six]
    lock, _ = user.lock("cpu")
    assert ("six" in conda_side(lock), "six" in pip_side(lock)) == (False, True)


@pytest.mark.thorough
def test_a_lock_that_is_solved_again_keeps_its_format(user):
    user.copy(RELEASED / "project")
    lock, _ = user.lock("cpu", "--upgrade-package", "tqdm")
    assert lock.record.format == 1
    assert "platform" not in json.loads(lock.texts["lock.json"])


@pytest.mark.thorough
def test_flavors_lock_side_by_side(user, server):
    """The index answers for one flavor only while the other is asking too."""
    for variant in ("cpu", "cu121"):
        for made in torch_family(variant, "2.5.1", 311):
            server.publish(f"/{variant}", *made)
    both, waiting = threading.Barrier(2, timeout=30), {"/cpu/torch/", "/cu121/torch/"}

    def meet(path):
        if path in waiting:
            waiting.remove(path)
            both.wait()

    server.before_answering = meet
    user.write("requirements.txt", "torch\n")
    said = user.json("lock", "--flavor", "cpu,cu121", TORCHKILN_TORCH_INDEX=server.url, TORCHKILN_JOBS="2")
    assert [lock["torch"]["torch"] for lock in said["locks"]] == ["2.5.1+cpu", "2.5.1+cu121"]
    assert not both.broken


@pytest.mark.thorough
def test_a_silent_index_gives_way_to_pypi_which_is_then_kept(user, dead_address):
    user.write("requirements.txt", "torch\ntorchaudio\n")
    lock, said = user.lock("cu121", TORCHKILN_TORCH_INDEX=dead_address)
    assert (lock.record.source, lock.record.torch) == ("pypi", {"torch": "2.4.1", "torchaudio": "2.4.1"})
    assert lock.record.python.startswith("3.12.")
    assert "warning: PyTorch's index" in said
    assert "took torch 2.4.1 from PyPI instead" in said
    assert "lists no cu124 torch; took torch 2.6.0 from PyPI" in user.lock("cu124")[1]
    user.write("requirements.txt", "torch\n")
    assert user.lock("cu121")[0].record.source == "pypi"
    assert user.lock("cu121", "--upgrade")[0].record.torch == {"torch": "2.5.1+cu121"}


@pytest.mark.thorough
def test_conda_forge_owns_torch_and_any_companion_that_pip_needs(user):
    user.write("environment.yml", environment("python=3.10", "cudatoolkit=11.8", pip=["torch", "timm"]))
    lock, _ = user.lock("cu118", "--source", "conda-forge")
    builds = {package.name: package.build for package in lock.conda}
    assert builds["pytorch"].startswith("cuda118")
    assert builds["torchvision"].startswith("cuda118")
    assert "timm" in pip_side(lock)
    assert pip_side(lock)["triton"] == "3.1.0"
    assert not [name for name in pip_side(lock) if name.startswith(("torch", "nvidia", "numpy"))]


def test_with_no_source_each_one_tried_is_named(user, dead_address):
    user.write("requirements.txt", "torch\n")
    dead = dict.fromkeys(("TORCHKILN_TORCH_INDEX", "UV_DEFAULT_INDEX", "CONDA_CHANNEL_ALIAS"), dead_address)
    said = user("lock", "--flavor", "cu121", code=3, **dead).stderr
    for word in ("PyTorch's index:", "PyPI:", "conda-forge:", "TORCHKILN_TORCH_INDEX", "channel_alias"):
        assert word in said


def test_a_package_that_pins_torch_gets_it(user, server):
    server.publish("/simple", *wheel("picky", "1.0", requires=["torch==2.3.1"]))
    user.write("requirements.txt", f"--extra-index-url {server.url}/simple\npicky\ntorchaudio\n")
    assert user.lock("cu121")[0].record.torch == {"torch": "2.3.1+cu121", "torchaudio": "2.3.1+cu121"}


@pytest.mark.thorough
def test_conda_is_held_back_for_pip_and_for_old_torch(user, server):
    server.publish("/simple", *wheel("picky", "1.0", requires=["python-dateutil<2.9"]))
    pip = ["torch==2.1.2", "picky", f"--extra-index-url {server.url}/simple"]
    user.write("environment.yml", environment("python=3.11", "pandas", pip=pip))
    lock, said = user.lock("cu121")
    assert conda_side(lock)["numpy"].startswith("1.")
    assert conda_side(lock)["python-dateutil"].startswith("2.8")
    assert not conda_side(lock).keys() & pip_side(lock).keys()
    assert "added numpy<2" in said


@pytest.mark.thorough
def test_a_package_with_two_names_is_on_one_side_only(user):
    user.write("environment.yml", environment("python=3.11", "msgpack-python", pip=["torch", "msgpack"]))
    assert "msgpack" not in pip_side(user.lock("cpu")[0])


@pytest.mark.thorough
def test_an_unlisted_conda_package_that_needs_torch_moves_to_pip(user):
    user.write("environment.yml", environment("python=3.11", "opt_einsum_fx"))
    lock, said = user.lock("cpu")
    assert "opt-einsum-fx" in pip_side(lock)
    assert "pytorch" not in conda_side(lock)
    assert "second torch" in said


@pytest.mark.thorough
def test_as_of_takes_what_there_was_on_that_day(user):
    user.write("requirements.txt", "torch\nrequests\n")
    lock, _ = user.lock("cu102", "--source", "pypi", "--as-of", "2021-12-01")
    assert pip_side(lock).items() >= {"torch": "1.10.0", "requests": "2.26.0"}.items()
    assert lock.record.python.startswith("3.8.")


@pytest.mark.thorough
def test_an_unpinned_python_steps_back_to_where_the_wheels_are(user):
    user.write("requirements.txt", "torch==2.4.1\nnumpy==1.22.4\n")
    lock, said = user.lock("cpu")
    assert lock.record.python.startswith("3.10.")
    assert "Python 3.11 has no wheel of numpy 1.22.4" in said


@pytest.mark.thorough
def test_an_old_project_gets_what_its_packages_need_but_do_not_say(user):
    pip = ["torch==1.9.0", "pandas==1.3.0", "tensorboard==2.8.0", "gym==0.21.0"]
    user.write("environment.yml", environment("python=3.7", pip=pip))
    lock, _ = user.lock("auto", "--source", "pypi")
    assert pip_side(lock)["pandas"] == "1.3.0"  # which needs Python 3.7.1
    assert pip_side(lock)["protobuf"].startswith("3.20")
    assert "cloudpickle" in pip_side(lock)  # gym's, whose setup.py no longer runs


@pytest.mark.thorough
def test_an_exports_pin_gives_way_to_torchs_wheel(user):
    conda = ["python=3.11.9=h1_0", "pytorch=2.5.1=py3.11_cuda12.4_0", "sympy=1.13.2=py311_0", "six=1.16.0=pyh1_0"]
    user.write("environment.yml", environment(*conda, pip=[]))
    lock, said = user.lock("auto", "--source", "pypi")
    assert (lock.record.flavor, lock.versions["sympy"], lock.versions["six"]) == ("cu124", "1.13.1", "1.16.0")
    assert "dropped the pin sympy==1.13.2 (environment.yml:4)" in said


@pytest.mark.thorough
def test_an_export_in_conflict_leaves_to_conda_what_has_no_wheel(user, server):
    def package(name, *depends):
        return conda_package(name, "1.0", depends=["python >=3.8", *depends])

    server.missing = 404
    server.publish_channel("lab", package("only-conda"), package("both", "gone"))
    server.publish("/simple", *wheel("both", "1.0"))
    server.publish("/simple", *wheel("moved", "2.0"))
    conda = ["only-conda=1.0=py_0", "both=1.0=py_0", "moved=2.0=py_0", "python=3.11"]
    pip = [f"--extra-index-url {server.url}/simple"]
    user.write("environment.yml", f"channels: [{server.url}/lab]\n" + environment(*conda, pip=pip))
    lock, _ = user.lock("cpu")
    assert (conda_side(lock)["only-conda"], pip_side(lock)["both"]) == ("1.0", "1.0")


@pytest.mark.thorough
def test_only_one_opencv_is_installed(user, server):
    server.missing = 404
    server.publish("/simple", *wheel("picky", "1.0", requires=["opencv-python"]))
    user.write("requirements.txt", f"--extra-index-url {server.url}/simple\npicky\nopencv-python-headless\n")
    lock, said = user.lock("cpu")
    assert [name for name in lock.versions if name.startswith(("opencv", "libgl"))] == ["opencv-python-headless"]
    assert "dropped opencv-python: only one build can own cv2, and opencv-python-headless does" in said


@pytest.mark.thorough
def test_a_variant_that_only_the_index_knows_is_a_flavor(user, server):
    for filename, content in torch_family("cu134", "2.6.0", 311):
        server.publish("/cu134", filename, content)
    user.write("requirements.txt", "torch\n")
    assert user.lock("cu134", TORCHKILN_TORCH_INDEX=server.url)[0].record.torch == {"torch": "2.6.0+cu134"}
    assert "unknown flavor 'cu135'" in user("lock", "--flavor", "cu135", code=2).stderr


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("conda", "pip", "cause"),
    [
        ([], ["torch", "idna==99"], "idna==99 (environment.yml:5)"),
        ([], ["torch==2.4.1", "torchvision==0.20.1"], "torch 2.4.1, torchvision 0.19.1, torchaudio 2.4.1 go together"),
        ([], ["torch==2.1.2", "numpy>=2"], "numpy>=2 (environment.yml:5) cannot go with torch 2.1.2"),
        (["numpy=1.26", "numpy>=2"], ["torch==2.4.1"], "(environment.yml:3)"),
    ],
)
def test_pins_that_cannot_be_met_leave_the_old_lock_whole(user, conda, pip, cause):
    user("lock", "--flavor", "cu121")
    before = user.snapshot("envs")
    user.write("environment.yml", environment("python=3.11", *conda, pip=pip))
    assert cause in user("lock", "--flavor", "cu121", code=2).stderr
    assert user.snapshot("envs") == before
