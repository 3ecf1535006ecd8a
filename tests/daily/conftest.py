import shutil

import pytest

from tests.support.user import User, git_repository

FILES = {
    "pyproject.toml": """[project]
name = "fine-tune"
version = "0.3"
dependencies = [
    "torch==2.5.1",  # as on the cluster
]
scripts.tune = "finetune.cli:main"
entry-points."finetune.tasks".first = "finetune.cli:main"
""",
    "src/finetune/__init__.py": "",
    "src/finetune/cli.py": "import sys\ndef main():\n    print('tuned', sys.executable)\n    return 3\n",
    "configs/small.yml": "",
}


@pytest.fixture(scope="module")
def mine(tmp_path_factory, torch_index):
    """A user with a package of their own, and one image. Its torch is made up."""
    folder = tmp_path_factory.mktemp("daily") / "my projéct"
    user = User(folder, TORCHKILN_TORCH_INDEX=f"{torch_index.url}/whl", TORCHKILN_COMPILER="false")
    user.commit = git_repository(folder, FILES)
    user("build", "--flavor", "cpu", "--no-check")
    yield user
    shutil.rmtree(folder)
