"""What a README, a Dockerfile and the code add to a spec."""

from dataclasses import replace

import pytest

from torchkiln.catalog.flavors import FLAVORS
from torchkiln.spec.inferred.additions import find_additions, unmet_imports, with_additions
from torchkiln.spec.inferred.code import Code
from torchkiln.spec.inferred.entry_points import startup_imports
from torchkiln.spec.inferred.hints import with_install_hints
from torchkiln.spec.loader import load_spec
from torchkiln.spec.model import summarize
from torchkiln.spec.readers.package_metadata import own_packages

SETUP = """from setuptools import setup
setup(name="lab", install_requires=["einops"], extras_require={"train": ["loguru"], "dev": ["ruff"], "tpu": ["jax"]})
"""


@pytest.fixture
def inferred(repository):
    """A function that gives what is added to a spec of einops and timm==0.9.2, and what is said to be left out."""

    def infer(files):
        project = repository({"requirements.txt": "einops\ntimm==0.9.2\n", **files})
        additions, left_out = find_additions(project, load_spec(project.root, project.root / "requirements.txt"))
        return [str(each.item) for each in additions], "\n".join(summarize(left_out))

    return infer


@pytest.mark.parametrize(
    ("readme", "added", "said"),
    [
        ("    conda install -c conda-forge rdkit\n    pip install -r paper.txt", ["rdkit", "loguru==0.7.2"], ""),
        ("```\n$ conda create -y -n lab python=3.9 ffmpeg=4 pytorch cudatoolkit=11.3\n```", ["ffmpeg 4.*"], ""),
        ("Run `pip install -U pip fire` and then train.", ["fire"], ""),
        ("Get it with <pre>python -m pip install decord</pre> first.", ["decord"], ""),
        ("cd lab && pip install 'fire>=0.4' \\\n  rich  # for the tables", ["fire>=0.4", "rich"], ""),
        ("pip install einops==0.6.1 timm==0.4.12", ["einops==0.6.1"], ""),
        ('pip install -e ".[train,dev,tpu]"', ["loguru"], "left out the extra dev, the extra tpu (README.md:1)"),
        ("conda install -c conda-forge lab", [], ""),
        ("uv sync --extra train", ["loguru"], ""),
        ("pip install lab\npip install lab[train]", ["loguru"], ""),
        ("pip install torch-scatter==2.1.2+pt23cu121 -f https://data.pyg.org/whl/x.html", ["torch-scatter==2.1.2"], ""),
        ("sudo apt-get install -y ffmpeg build-essential", ["ffmpeg"], ""),
        ("You can pip install anything from here.", [], ""),
        ("pip install it with your tool", [], ""),
        ("pip install <package> $EXTRA", [], ""),
        ("Do not run `pip install fire`.", [], ""),
        ("```\n# pip install fire\npip install rich  # optional\n```", [], ""),
        ("If you want the demo:\n\n```\npip install gradio\n```\n\n```\npip install fire\n```", ["fire"], ""),
        ("# Lab\n## Contributing\n### Tools\n```\npip install black\n```\n## Use\n`pip install fire`", ["fire"], ""),
        ("# Optional tests of docs\n\nText.\n\n    pip install fire", ["fire"], ""),
        ("pip install -r requirements-dev.txt", [], "left out requirements-dev.txt (README.md:1)"),
        ("pip install -r ../outside.txt -r gone.txt", [], ""),
        ("pip install -r broken.txt", [], "is not a pip requirement (broken.txt:1)"),
        ("pip install git+https://h.example/x/clip.git", [], "torchkiln add git+https://h.example/x/clip.git"),
        ("pip install ours --extra-index-url https://me:pw@h.example/simple", [], "h.example/simple; list both"),
        ("conda install -c bioconda hmmer", [], "torchkiln add --conda bioconda::hmmer"),
    ],
)
def test_the_readmes_steps(inferred, readme, added, said):
    files = {"paper.txt": "loguru==0.7.2\neinops", "requirements-dev.txt": "ruff", "broken.txt": "a b c"}
    found, left_out = inferred({"README.md": readme, "setup.py": SETUP, **files})
    assert found == added
    assert said in left_out if said else not left_out


def test_a_readme_as_windows_saves_it(inferred):
    readme = "```sh\r\npip install fire \\\r\n  rich\r\n```\r\n".encode("utf-16")
    assert inferred({"README.md": readme})[0] == ["fire", "rich"]


def test_a_dockerfiles_system_packages(inferred):
    dockerfile = """FROM ubuntu
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get -y install --no-install-recommends \\
    # rendering
    libosmesa6-dev git=1:2.34 vim espeak-ng && rm -rf /var/lib/apt
RUN pip install jupyter
"""
    added, left_out = inferred({"docker/Dockerfile": dockerfile})
    assert added == ["mesalib >=25,<25.1", "git"]
    assert "left out the system package espeak-ng (docker/Dockerfile:2)" in left_out


@pytest.mark.parametrize(
    ("files", "added"),
    [
        ({"train.py": "import torch, torchvision, packaging, einops, unheard_of"}, ["torchvision", "packaging"]),
        ({"train.py": "def plot():\n    import cv2"}, ["opencv-python-headless"]),
        ({"train.py": "from torch.utils.tensorboard import SummaryWriter"}, ["tensorboard"]),
        ({"train.py": "try:\n    import wandb\nexcept ImportError:\n    pass\nif args.log:\n    import mlflow"}, []),
        ({"train.py": "import clip, google.cloud"}, []),
        ({"train.py": "import datasets, timm, yaml", "datasets/a.py": "", "lib/yaml/__init__.py": ""}, []),
        ({"lab/__init__.py": "", "lab/wandb.py": "import wandb"}, ["wandb"]),
        ({"train.py": "", "tools/convert.py": "import tensorflow, h5py", "examples/a.py": "import rich"}, ["h5py"]),
        ({"train.py": "import model", "model.py": "import tensorflow"}, ["tensorflow"]),
        ({"train.py": "import fire", "README.md": "pip install fire -i https://h.example/simple"}, []),
        ({"train.py": 'import subprocess\nsubprocess.check_output(["git", "rev-parse"])'}, ["git"]),
        ({"train.py": 'import os\ncmd = f"ffmpeg -i {x}"\nos.system(cmd)\n# os.system("java -jar a")'}, ["ffmpeg"]),
        ({"train.py": 'os.environ["MUJOCO_GL"] = "osmesa"'}, ["mesalib >=25,<25.1"]),
        ({"train.py": 'os.environ.setdefault("MUJOCO_GL", "egl")'}, ["mesa-llvmpipe", "libegl", "libopengl"]),
    ],
)
def test_what_the_code_adds(inferred, files, added):
    assert inferred(files)[0] == added


def test_the_setting_turns_all_of_it_off(repository):
    project = repository(
        {"requirements.txt": "tqdm", "README.md": "pip install fire torch==2.0.0", "a.py": "import h5py"}
    )
    project = replace(project, settings=replace(project.settings, infer=False))
    spec = load_spec(project.root, project.root / "requirements.txt")
    assert (find_additions(project, spec), with_install_hints(project, spec).preferred) == (([], []), [])


@pytest.mark.parametrize(("flavor", "lines"), [("cpu", ["tqdm"]), ("cu121", ["tqdm", "flash-attn"])])
def test_a_step_that_needs_cuda_is_only_for_its_flavors(repository, flavor, lines):
    project = repository({"requirements.txt": "tqdm", "README.md": "pip install flash-attn --no-build-isolation"})
    spec = load_spec(project.root, project.root / "requirements.txt")
    assert list(map(str, with_additions(spec, find_additions(project, spec)[0], FLAVORS[flavor]).pip)) == lines


@pytest.mark.parametrize(
    ("readme", "pins"),
    [
        ("We used torch==1.12.1 and torchvision==0.13.1.", ["torch==1.12.1", "torchvision==0.13.1"]),
        ("It was tested on PyTorch 1.10.2, with CUDA 11.3.", ["torch==1.10.2"]),
        ("- `torch == 1.8`", ["torch==1.8.*"]),
        ("We used PyTorch 1.9.0.\n\npip install torch==2.0.1", ["torch==2.0.1"]),
        ("PyTorch 1.12.0 (or later), PyTorch 1.13.1+, PyTorch >= 1.7.1, at least PyTorch 1.8.0, PyTorch 2.0", []),
        ("It does not work with torch==2.0.0. See pytorch-lightning==1.9.0 and gpytorch==1.9.0.", []),
    ],
)
def test_a_version_of_torch_in_a_sentence(repository, readme, pins):
    project = repository({"README.md": readme, "requirements.txt": "numpy"})
    spec = with_install_hints(project, load_spec(project.root, project.root / "requirements.txt"))
    assert [pin.name + pin.ranges[0] for pin in spec.preferred] == pins


def test_what_no_locked_package_is_known_to_supply(repository):
    project = repository({"a.py": "import cv2, faiss, yaml, mmcv, rare_thing, lab_tools, clip"})
    versions = dict.fromkeys(["opencv-contrib-python", "faiss-gpu", "mmcv-full", "lab-tools", "ruamel-yaml"], "1")
    assert [each.package for each in unmet_imports(project, versions)] == ["openai-clip", "rare-thing", "PyYAML"]


def test_the_entry_points_and_what_they_import_on_the_way_in(repository):
    project = repository(
        {
            "README.md": "```\ntorchrun --nproc_per_node 8 tools/fit.py --config a.py\n```",
            "pyproject.toml": '[project]\nname = "lab"\nversion = "1"\nscripts = {lab = "lab.cli:main"}',
            "tools/fit.py": "import helpers\ndef later():\n    import cv2",
            "tools/helpers.py": "from openai import error\nimport fit",
            "tools/unused.py": "import jax",
            "train.py": "from lab.nets import Net\nif __name__ == '__main__':\n    import os.path",
            "src/lab/__init__.py": "from . import data",
            "src/lab/data.py": "import h5py",
            "src/lab/nets.py": "from torch._six import inf",
            "src/lab/cli.py": "import click",
            "src/lab/__main__.py": "import fire",
            "tests/test_a.py": "import pytest",
            "predict.py": "from cog import BasePredictor",
        }
    )
    found = startup_imports(Code(project), list(own_packages(project, None)))
    assert {entry: sorted(map(str, imports)) for entry, imports in found.items()} == {
        "tools/fit.py": ["from openai import error"],
        "train.py": ["from torch._six import inf", "import h5py", "import os.path"],
        "src/lab/cli.py": ["import click"],
        "src/lab/__main__.py": ["import fire"],
        "src/lab/__init__.py": ["import h5py"],
    }
