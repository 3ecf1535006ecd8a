import shutil

import pytest

from tests.support.user import User
from torchkiln.system.assets import STARTER

MORE = "  - mpi4py\n  - mpich\n  - pip: [accelerate, ipykernel, lightning, transformers]\n"
PACKAGE = '[project]\nname = "mine"\nversion = "1"\n[build-system]\nrequires = ["setuptools"]\n'


@pytest.fixture(scope="session")
def me(slurm, tmp_path_factory):
    """A user of the test cluster, with a real CPU image that has some frameworks and a package of their own."""
    top = tmp_path_factory.mktemp("cluster")
    places = {"SLURM_CONF": slurm, "TORCHKILN_MODELS_DIR": top / "models"}
    user = User(top / "100% 'my' projéct #1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1, **places)
    shutil.copytree(STARTER / "cpu", user.folder / "envs/cpu")
    user.write("envs/environment.yml", (STARTER / "environment.yml").read_text() + MORE)
    user.write("pyproject.toml", PACKAGE)
    user.write("src/mine/__init__.py", "")
    user("build", "--flavor", "cpu", "--spec", "envs/environment.yml", "--no-check")
    yield user
    shutil.rmtree(top)
