"""uv and pixi on the packages of a lock. They make no image, so they show how near a build is to the limit."""

import sys
from concurrent.futures import ThreadPoolExecutor

import tomli_w
from uv import find_uv_bin

from tests.support.conda_tools import conda_create
from tests.support.user import User
from torchkiln.conda.install import conda_artifact
from torchkiln.conda.toolchain import toolchain
from torchkiln.lock.artifacts import pip_artifact
from torchkiln.net.downloads import CONNECTIONS


def download_alone(project, lock):
    """Fetch every file of the lock, and keep none."""

    def fetch(artifact):
        with project.http.get(artifact.locate(), stream=True) as response:
            while response.raw.read(1 << 20):
                pass

    artifacts = [conda_artifact(project, each) for each in lock.conda]
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        list(pool.map(fetch, artifacts + [pip_artifact(project, lock, each) for each in lock.record.pip]))


def _user(project, folder):
    caches = {"UV_CACHE_DIR": folder / "cache", "PIXI_CACHE_DIR": folder / "cache", "PIXI_HOME": folder / "home"}
    return User(folder, UV_DEFAULT_INDEX=project.mirrors.pip_index, UV_SYSTEM_CERTS=1, UV_NO_CONFIG=1, **caches)


def _pins(lock):
    return {each.name: f"=={each.version}" for each in lock.record.pip}


def unpacking(project, lock, folder):
    """Return a user, and the command that downloads and unpacks the wheels with no solving."""
    pins = ["".join(pin) for pin in _pins(lock).items()]
    target = ["--target=unpacked", f"--python={sys.executable}", f"--python-version={lock.python_series}"]
    return _user(project, folder), {
        "downloading and unpacking": [find_uv_bin(), "pip", "install", "--no-deps", *target, *pins]
    }


def uv(project, lock, folder):
    user = _user(project, folder)
    needs = ["numpy", *("".join(pin) for pin in _pins(lock).items())]
    settings = {"environments": [f"sys_platform == 'linux' and platform_machine == '{lock.platform.machine}'"]}
    python = "=={}.{}.*".format(*sys.version_info)
    described = {"name": "peer", "version": "1", "requires-python": python, "dependencies": needs}
    user.write("pyproject.toml", tomli_w.dumps({"project": described, "tool": {"uv": settings}}))
    user.env["UV_PYTHON"] = sys.executable
    return user, {"uv sync, empty cache": [find_uv_bin(), "sync"], "uv add": [find_uv_bin(), "add", "toolz"]}


def pixi(project, lock, folder):
    user = _user(project, folder)
    program = conda_create(toolchain(project) / "bin", folder / "tool", "pixi") / "pixi"
    user.write("map.json", "{}")  # or pixi would fetch its table of names from another server
    workspace = {"channels": ["conda-forge"], "platforms": ["linux-64"], "conda-pypi-map": {"conda-forge": "map.json"}}
    manifest = {
        "workspace": workspace,
        "dependencies": {"python": f"=={lock.record.python}"},
        "pypi-options": {"index-url": project.mirrors.pip_index},
        "pypi-dependencies": {"numpy": "*", **_pins(lock)},
    }
    user.write("pixi.toml", tomli_w.dumps(manifest))
    return user, {"pixi install, empty cache": [program, "install"], "pixi add": [program, "add", "--pypi", "toolz"]}
