"""Which file becomes the spec, and what the files beside it add."""

import json

import pytest

from torchkiln.spec.discovery import find_spec
from torchkiln.spec.inferred.code import Code
from torchkiln.spec.inferred.hints import with_install_hints
from torchkiln.spec.loader import load_spec
from torchkiln.system.errors import InputError

CONDA = "channels: [conda-forge]\ndependencies:\n  - numpy\n"
SETUP = "from setuptools import setup\nsetup(name='a', install_requires=['numpy'])\n"
PYPROJECT = '[project]\nname = "a"\ndependencies = ["numpy"]\n'


@pytest.mark.parametrize(
    "files",
    [
        {"env.yml": CONDA, "config.yml": "dependencies: none\n", ".github/ci.yml": CONDA},
        {"conda.yaml": CONDA, "chart.yaml": "dependencies:\n  - name: redis\n"},
        {"docker/requirements.txt": "numpy", "docs/requirements.txt": "sphinx", "requirements-dev.txt": "ruff"},
        {"requirements/main.txt": "numpy", "requirements/test.txt": "pytest", "requirements/train.txt": "wandb"},
        {"requirements-gpu.txt": "numpy", "requirements-cpu.txt": "numpy"},
        {"env_linux.yml": CONDA, "env_mac.yml": CONDA, "env_win.yml": CONDA},
        {"setup.py": SETUP, "pyproject.toml": "[tool.black]\nline-length = 99\n", "examples/requirements.txt": "a"},
        {"pyproject.toml": PYPROJECT, "setup.py": SETUP, "env.yml": CONDA},
        {"requirements.txt": "numpy", "pyproject.toml": PYPROJECT, "Pipfile": "[packages]\nnumpy = '*'"},
        {"setup.py": SETUP, "requirements.txt": "\n"},
        {"setup.py": "import setuptools\nkw = dict(install_requires=['numpy'])\nsetuptools.setup(**kw)"},
        {"src/requirements.txt": "numpy", "third_party/x/requirements.txt": "a", "v/pyvenv.cfg": "", "v/req.txt": "a"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_the_first_of_these_files_is_chosen(repository, files):
    project = repository(files)
    assert project.label(find_spec(project, None)) == next(iter(files))


def test_files_for_development_alone_are_no_spec(repository):
    assert find_spec(repository({"requirements-dev.txt": "ruff", "notes.txt": "numpy"}), None) is None


def test_an_open_choice_is_left_to_the_user(repository):
    with pytest.raises(InputError, match=r"a/env\.yml, b/requirements\.txt") as caught:
        find_spec(repository({"a/env.yml": CONDA, "b/requirements.txt": "numpy"}), None)
    assert "--spec a/env.yml" in caught.value.hint


def test_the_file_that_a_lock_records_stays(repository):
    project = repository({"old.txt": "numpy", "environment.yml": CONDA})
    assert find_spec(project, project.root / "old.txt").name == "old.txt"


@pytest.mark.parametrize(
    ("name", "text", "pins", "variant"),
    [
        ("README.md", "$ pip install torch==2.1.0+cu118 \\\n  torchvision", ["torch==2.1.0", "torchvision"], "cu118"),
        ("README.rst", "  conda create -n torch python=3.9", ["python==3.9.*"], None),
        ("README.md", "`conda install pytorch=1.12 cudatoolkit=11.3 -c pytorch`", ["torch==1.12.*"], "cu113"),
        ("README.md", "pip install torch==2.0.0+cpu\npip install torch==2.3.1", ["torch==2.3.1"], None),
        ("README.md", "pip install torch-scatter==2.1.0 pytorch-lightning==1.9", [], None),
        ("README.md", '```\npip install "torch>=2.0,<2.2"\n```', ["torch>=2.0,<2.2"], None),
        ("README.md", "Don't `pip install torch==2.0.0`. Use:\npip install torch==2.2.1", ["torch==2.2.1"], None),
        ("README.md", "If you have not done so, pip install torch==2.2.1", ["torch==2.2.1"], None),
        ("Dockerfile", "FROM nvcr.io/nvidia/pytorch:23.10-py3", ["torch==2.1.*"], None),
        ("Dockerfile", "ARG V=12.4.1\nFROM nvidia/cuda:${V}-devel-ubuntu22.04", [], "cu124"),
        ("Dockerfile", "FROM python:3.11-slim\nRUN pip install torch==2.4.1", ["python==3.11.*", "torch==2.4.1"], None),
    ],
)
def test_install_lines(repository, name, text, pins, variant):
    project = repository({name: text, "requirements.txt": "numpy"})
    spec = with_install_hints(project, load_spec(project.root, project.root / "requirements.txt"))
    assert [pin.name + pin.ranges[0] for pin in spec.preferred] == pins
    assert [hint.variant for hint in spec.hints] == [variant] * bool(variant)


def test_pipfile_and_pixi_alone(repository):
    pixi = "[dependencies]\npython = '3.11'\nzlib = '*'\n[target.win-64.dependencies]\nvc = '*'\n"
    pixi += "[pypi-dependencies]\nray = { version = '>=2', extras = ['tune'] }\n"
    pipfile = "[packages]\na = '*'\nb = { version = '==1', sys_platform = \"== 'win32'\" }\n[dev-packages]\nc = '*'\n"
    root = repository({"pixi.toml": pixi, "Pipfile": pipfile}).root
    spec = load_spec(root, root / "pixi.toml")
    assert ([item.name for item in spec.conda], list(map(str, spec.pip))) == (["zlib"], ["ray[tune]>=2"])
    assert spec.python[0].ranges == ("==3.11.*",)
    assert [item.name for item in load_spec(root, root / "Pipfile", groups=["dev"]).pip] == ["a", "c"]


@pytest.mark.parametrize(
    ("name", "text"),
    [("uv.lock", "<<<<<<< HEAD\n[[package]]\n"), ("poetry.lock", "[[package]]\n"), ("Pipfile.lock", json.dumps([]))],
)
def test_a_damaged_lock_of_another_tool_is_named(repository, name, text):
    root = repository({"pyproject.toml": PYPROJECT, name: text}).root
    with pytest.raises(InputError, match=name):
        load_spec(root, root / "pyproject.toml")


def test_imports_that_must_succeed(repository):
    code = """
import os, numpy, helpers
from sklearn.svm import SVC
from . import sibling
try:
    import apex
except ImportError:
    apex = None
if TYPE_CHECKING:
    import pandas
def plot():
    import cv2
"""
    others = {"lib/helpers.py": "print 'Python 2'", "tests/test_a.py": "import pytest", "docs/conf.py": "import sphinx"}
    found = Code(repository({"train.py": code, **others})).third_party_imports(known=["numpy"])
    assert [(str(each.origin), each.package) for each in found] == [
        ("train.py:12", "opencv-python-headless"),
        ("train.py:3", "scikit-learn"),
    ]


def test_what_a_setup_py_always_adds_to_its_list(repository):
    script = "from setuptools import setup\nR = ['a']\nR += ['b']\nR.append('c')\nif X: R.append('d')\n"
    root = repository({"setup.py": script + "setup(**{'install_requires': R})"}).root
    assert [item.name for item in load_spec(root, root / "setup.py").pip] == ["a", "b", "c"]


def test_a_lock_from_before_appended_lines_were_read_stays_fresh(repository):
    def load(middle):
        root = repository(
            {"setup.py": f"from setuptools import setup\nR = ['a']\n{middle}\nsetup(install_requires=R)"}
        ).root
        return load_spec(root, root / "setup.py")

    plain, appended = load(""), load("R += ['b']")
    assert plain.digest == appended.digest
    assert plain.wider_digest != appended.wider_digest


def test_pixis_gpu_environment_stands_in_for_a_default_without_torch(repository):
    pixi = "[feature.c.dependencies]\npytorch-cpu = '*'\n[feature.g.pypi-dependencies]\ntorch = '*'\neinops = '*'\n"
    root = repository({"pixi.toml": pixi + "[environments]\ncpu = ['c']\ngpu = ['g']\n"}).root
    assert [item.name for item in load_spec(root, root / "pixi.toml").pip] == ["einops"]
