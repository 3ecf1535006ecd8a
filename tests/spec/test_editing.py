"""What `add` and `remove` make of a file's text. Nothing is solved here."""

import codecs

import pytest

from torchkiln.spec.editing.editor import SpecEditor
from torchkiln.system.errors import InputError

REQUIREMENTS = "# Ours.\n-r more.txt\nnumpy==1.26  # for the old code\n\nPyYAML\n"
YAML = """name: x
dependencies:
    - python=3.10
    - pytorch=2.4  # tested

    - pip:
        - six  # old
        # - wandb
variables: {}
"""
PYPROJECT = """[project]
name = "x"
dependencies = [
    "numpy",  # arrays
    "six",
]

[project.optional-dependencies]
dev = ["pytest", "six"]
"""
POETRY = '[tool.poetry.dependencies]\npython = "^3.10"\nnumpy = {version = "^1.26", source = "lab"}  # ours\n\n[a]\n'
SETUP = "from setuptools import setup\nsetup(\n    author='Zoë', install_requires=[\n        'a',  # one\n    ],\n)\n"
FILES = {
    "requirements.txt": REQUIREMENTS,
    "no-line-end.txt": "numpy",
    "environment.yml": YAML,
    "conda-only.yml": "dependencies:\n- numpy  # last\n\n# The end.\n",
    "flow.yml": "dependencies: [numpy, {pip: [six]}]\n",
    "pyproject.toml": PYPROJECT,
    "poetry/pyproject.toml": POETRY,
    "Pipfile": '[packages]\nnumpy = "*"  # arrays\n\n[requires]\n',
    "pixi.toml": '[workspace]\n[dependencies]\nnumpy = "*"\n\n[pypi-dependencies]\nsix = "*"\n',
    "setup.py": SETUP,
    "one-line/setup.py": "import setuptools\nNEEDS = ['a', 'b']\nsetuptools.setup(install_requires=NEEDS)\n",
    "setup.cfg": "[options]\ninstall_requires =\n\tnumpy  # arrays\nzip_safe = no\n",
}


@pytest.fixture
def edit(project):
    """Apply steps such as `+six`, `c+ffmpeg` or `-six` to a file, and return the editor."""

    def apply(name, content, *steps):
        path = project.root / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        editor = SpecEditor(project, [path])
        for step in steps:
            conda, step = step.startswith("c"), step.removeprefix("c")
            (editor.add if step[0] == "+" else editor.remove)(step[1:], conda=conda)
        return editor

    return apply


@pytest.mark.parametrize("name", FILES)
def test_adding_and_removing_gives_the_file_back(edit, name):
    added = edit(name, FILES[name], "+einops>=0.7,<1", "+tqdm").files[0].text
    assert "einops" in added
    assert "tqdm" in added
    assert edit(name, added, "-Einops", "-tqdm").files[0].text == FILES[name]


@pytest.mark.parametrize(
    ("name", "step", "old", "new"),
    [
        ("requirements.txt", "+numpy>=2", "numpy==1.26", "numpy>=2"),
        ("requirements.txt", "+numpy", "", ""),
        ("requirements.txt", "+numpy>=2; python_version>'3.9'", "PyYAML\n", "PyYAML\nnumpy>=2; python_version>'3.9'\n"),
        ("requirements.txt", "-pyyaml", "PyYAML\n", ""),
        ("environment.yml", "+tqdm", "# old\n", "# old\n        - tqdm\n"),
        ("environment.yml", "c+ffmpeg=6", "# tested\n", "# tested\n    - ffmpeg=6\n"),
        ("environment.yml", "+torch==2.5.1", "pytorch=2.4", "pytorch==2.5.1"),
        (
            "environment.yml",
            "+a @ https://a.example/b #c",
            "# old\n",
            '# old\n        - "a @ https://a.example/b #c"\n',
        ),
        ("conda-only.yml", "+six", "# last\n", "# last\n- pip:\n    - six\n"),
        ("flow.yml", "+a>1,<2", "[six]", '[six, "a>1,<2"]'),
        ("pyproject.toml", "+numpy<2", '"numpy"', '"numpy<2"'),
        ("pyproject.toml", "+tqdm", '"six",\n', '"six",\n    "tqdm",\n'),
        ("pyproject.toml", "-six", '    "six",\n', ""),
        ("pyproject.toml", "-pytest", '"pytest", ', ""),
        ("poetry/pyproject.toml", "+numpy>=2", "^1.26", ">=2"),
        ("setup.py", "+b", "# one\n", "# one\n        'b',\n"),
        ("one-line/setup.py", "-a", "'a', ", ""),
        ("setup.cfg", "+six", "# arrays\n", "# arrays\n\tsix\n"),
    ],
)
def test_only_the_entry_changes(edit, name, step, old, new):
    assert edit(name, FILES[name], step).files[0].text == FILES[name].replace(old, new)


def test_a_line_with_hashes_goes_whole(edit):
    text = "a==1 \\\n    --hash=sha256:00 \\\n    --hash=sha256:11\nb\n"
    assert edit("requirements.txt", text, "-a").files[0].text == "b\n"


def test_conda_moves_a_package_within_the_file(edit):
    text = edit("environment.yml", YAML, "c+six").files[0].text
    assert "# tested\n    - six\n" in text
    assert "pip:" not in text


def test_conda_beside_a_spec_for_pip_goes_to_the_settings(edit, project):
    (project.root / "torchkiln.toml").write_text('flavor = "cpu"  # mine\n\n[env]\nA = "1"\n')
    editor = edit("requirements.txt", REQUIREMENTS, "c+ffmpeg")
    assert not editor.files[0].is_changed
    assert editor.settings.text == 'flavor = "cpu"  # mine\nconda = ["ffmpeg"]\n\n[env]\nA = "1"\n'


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("Ours", "Zoë's").encode("latin-1"),
        lambda text: text.replace("Ours", "あ").encode("shift-jis"),
    ],
)
def test_a_file_is_saved_as_it_was(edit, save):
    assert edit("requirements.txt", save(REQUIREMENTS), "+six").files[0].content == save(REQUIREMENTS + "six\n")


@pytest.mark.parametrize(
    ("name", "step", "words"),
    [
        ("requirements.txt", "-nmupy", "does not list nmupy"),
        ("requirements.txt", "+a\n--index-url x", "line break"),
        ("requirements.txt", "+--pre", "cannot be"),
        ("requirements.txt", "+numpy=1", "not a pip requirement"),
        ("pyproject.toml", "+git+https://a.example/b", "needs the package's name"),
    ],
)
def test_what_cannot_be_done_is_refused(edit, name, step, words):
    with pytest.raises(InputError, match=words):
        edit(name, FILES[name], step)


def test_a_pasted_no_break_space_is_a_space(edit):
    clean = edit("pyproject.toml", PYPROJECT, "+tqdm").files[0].text
    assert edit("pyproject.toml", PYPROJECT.replace("name = ", "name\u00a0= "), "+tqdm").files[0].text == clean


@pytest.mark.parametrize(
    ("old", "step", "new"),
    [
        ("a>=2 ; sys_platform=='linux'\n", "+a>=3", "a>=3 ; sys_platform=='linux'\n"),
        ("a>=2; sys_platform=='win32'\n", "+a>=3", "a>=2; sys_platform=='win32'\na>=3\n"),
        ("a; python_version<'3.9'\n", "+a", "a; python_version<'3.9'\na\n"),
        ("a\n-e ./libs/my_helper[dev]\n", "-my-helper", "a\n"),
    ],
)
def test_markers_and_folders(edit, old, step, new):
    assert edit("requirements.txt", old, step).files[0].text == new


def test_the_requirements_of_a_package_in_another_folder_are_not_edited(user):
    user.write("requirements.txt", "torch\n-e ./helper\n")
    user.write("helper/pyproject.toml", PYPROJECT)
    assert "does not list six" in user("remove", "six", code=2).stderr
