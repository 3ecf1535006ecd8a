"""What a project declares is read as it is meant, or refused with its line."""

import json
import subprocess
from datetime import date, timedelta

import pytest

from torchkiln.image.packages.variables import activation_files
from torchkiln.net.mirrors import default_pip_index
from torchkiln.spec.discovery import find_spec
from torchkiln.spec.loader import load_spec
from torchkiln.spec.model import NO_DEFAULT_GROUPS, applies
from torchkiln.spec.rewrite import drop_site_tags
from torchkiln.system.errors import InputError

LAB = "https://lab.example/simple"
SETUP = "from setuptools import setup\n"
PROJECT = '[project]\nname = "mine"\ndependencies = ["labtool"]\n'
POETRY_SOURCE = f'[[tool.poetry.source]]\nname = "lab"\nurl = "{LAB}"\n'
UV_LOCK = f'[[package]]\nname = "labtool"\nversion = "1.0"\nsource = {{ registry = "{LAB}" }}\n'


@pytest.fixture
def read(tmp_path):
    """Read the first of the files as locking does, which raises the spec's first refusal."""

    def load(files, **options):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        spec = load_spec(tmp_path, tmp_path / next(iter(files)), **options)
        for refusal in spec.refusals:
            raise refusal
        return drop_site_tags(spec, lambda name, version: False)

    return load


def names(spec):
    return [item.name for item in spec.pip]


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("r.txt", "--no-index\n-f wheels\nlabtool", 1),
        ("r.txt", f"labtool\n--index-url {LAB}", 2),
        ("r.txt", f"-i {LAB}\n--extra-index-url {default_pip_index()}", None),
        ("r.txt", f"--extra-index-url {LAB}", None),
        ("r.txt", "-i https://download.pytorch.org/whl/cu121", None),
        ("env.yml", f"dependencies:\n- pip:\n  - -i {LAB}", 3),
        ("pyproject.toml", f'{PROJECT}[[tool.uv.index]]\nurl = "{LAB}"\ndefault = true', 5),
        ("pyproject.toml", f"{PROJECT}[tool.uv]\nno-index = true", 5),
        ("pyproject.toml", f'{PROJECT}[[tool.pdm.source]]\nname = "pypi"\nurl = "{LAB}"', 6),
        ("pyproject.toml", PROJECT + POETRY_SOURCE, 6),
        ("pyproject.toml", f'{PROJECT}{POETRY_SOURCE}[[tool.poetry.source]]\nname = "PyPI"', None),
        ("pyproject.toml", f'{PROJECT}{POETRY_SOURCE}priority = "supplemental"', None),
        ("Pipfile", f'[[source]]\nurl = "{LAB}"\n[packages]', 2),
        ("pixi.toml", f'[pypi-options]\nindex-url = "{LAB}"', 2),
    ],
)
def test_the_line_that_turns_pypi_off(read, name, text, line):
    origin = read({name: text}).without_pypi
    assert (origin and origin.line) == line


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": f'{PROJECT}[tool.uv]\nsources.labtool.index = "a"\nindex = [{{name = "a", url = "{LAB}"}}]'},
        {
            "pyproject.toml": '[tool.poetry.dependencies]\nlabtool = [{version = "*", source = "lab"}]\n'
            f'{POETRY_SOURCE}priority = "explicit"'
        },
        {"Pipfile": f'[[source]]\nname = "lab"\nurl = "{LAB}"\n[packages]\nLabTool = {{index = "lab"}}'},
        {"pixi.toml": f'[pypi-dependencies]\nfirst = {{index = "{LAB}"}}\nlabtool = {{index = "{LAB}"}}'},
        {"uv.lock": UV_LOCK},
        {"pyproject.toml": PROJECT, "uv.lock": UV_LOCK},
        {"poetry.lock": UV_LOCK.replace("registry", 'type = "legacy", url')},
        {"pylock.toml": f'lock-version = "1.0"\n[[packages]]\nname = "labtool"\nversion = "1"\nindex = "{LAB}"'},
        {
            "Pipfile.lock": json.dumps(
                {
                    "_meta": {"sources": [{"name": "lab", "url": LAB}]},
                    "default": {"labtool": {"version": "==1", "index": "lab"}},
                }
            )
        },
    ],
    ids=",".join,
)
def test_a_package_is_tied_to_its_index(read, files):
    assert {address.url for address in read(files).addresses if "labtool" in address.only} == {LAB}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("r.txt", "labtool @ file:///gone/labtool", r"which does not exist \(r.txt:1"),
        ("r.txt", "six\n-e /home/someone/labtool", r"on another machine \(r.txt:2"),
        ("r.txt", "six=1.0=py_0\nlabtool=1.0=dev_0", r"on another machine \(r.txt:2"),
        ("r.txt", "labtool==1.0+labfix", r"has labtool==1.0\+labfix \(r.txt:1"),
        ("r.txt", "a==1\n--hash=sha256:00", r"belongs to no requirement \(r.txt:2"),
        ("r.txt", "--no-binary :all:", r"cannot be compiled \(r.txt:1"),
        ("r.txt", "apex --config-settings=a=b", r"cannot be passed on .* \(r.txt:1"),
        ("setup.py", SETUP + "setup(install_requires=deps())", r"are computed.* \(setup.py:2"),
        ("setup.py", SETUP + "R = ['a']\nR += more()\nsetup(install_requires=R)", r"are computed.* \(setup.py:4"),
        ("setup.cfg", "[options]\ninstall_requires =\n  tqdm\neinops", r"setup.cfg:4"),
        ("setup.cfg", "[options]\ninstall_requires =\n  tqdm\neinops>=0.7", r"outside its list .*setup.cfg:4"),
        ("setup.cfg", "[options]\ninstall_requires =\n  tqdm\neinops==0.7", r"outside its list .*setup.cfg:4"),
        ("setup.cfg", "[options]\npython_requires = newest", r"not a range of versions \(setup.cfg:2"),
        ("env.yml", "dependencies:\n- a  # [np<120]", r"cannot be evaluated \(env.yml:2"),
        ("env.yml", "channels:\n- a  # [py<38]\ndependencies: []", r"selected by Python \(env.yml:2"),
        ("env.yml", "dependencies:\n- a[md5=" + "0" * 32 + "]", r"one exact file.* \(env.yml:2"),
        ("env.yml", "dependencies: []\nvariables:\n  HF_TOKEN: made-up", r"may be a secret.* \(env.yml:3"),
        ("env.yml", "dependencies: []\nvariables:\n  a;b: c", r"variable's name \(env.yml:3"),
        ("pixi.toml", '[activation]\nscripts = ["a.sh"]', r"activation scripts \(pixi.toml:2"),
        (
            "pyproject.toml",
            PROJECT + '[tool.uv.sources]\nlabtool = {index = "a"}',
            r"no address here \(pyproject.toml:3",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(read, name, text, cause):
    with pytest.raises(InputError, match=cause) as caught:
        read({name: text})
    assert caught.value.hint


def test_a_sites_tag_is_a_known_one_or_torchs_own(read):
    spec = read({"r.txt": "torch==2.4.1+heron.1\na==1+heron.2\nb==2+computecanada"})
    assert list(map(str, spec.pip)) == ["a==1", "b==2"]


def test_a_setup_py_that_computes_its_list_is_not_passed_over(project):
    (project.root / "setup.py").write_text(SETUP + "setup(install_requires=deps())")
    assert find_spec(project, None).name == "setup.py"


@pytest.mark.parametrize(
    "own", [{"pyproject.toml": PROJECT}, {"setup.py": SETUP + "setup(install_requires=['labtool'])"}], ids=",".join
)
def test_the_own_packages_requirements_join_the_specs(read, own):
    alone, both = read({"r.txt": "tqdm"}), read({"r.txt": "tqdm"} | own)
    assert names(both) == ["tqdm", "labtool"]
    assert (both.digest, both.wider_digest) == (alone.digest, alone.wider_digest)


@pytest.mark.parametrize("first", ["r.txt", "setup.py"])
def test_a_list_that_setup_py_reads_keeps_its_options(read, first):
    files = {
        "setup.py": SETUP + "setup(install_requires=parse('r.txt'))",
        "r.txt": f"-i {LAB}\na \\\n --hash=sha256:00",
    }
    spec = read({first: ""} | files)
    assert ([item.hashes for item in spec.pip], str(spec.without_pypi)) == ([("sha256:00",)], "r.txt:1")


def test_a_uv_toml_beside_the_spec(read):
    assert str(read({"pyproject.toml": PROJECT, "uv.toml": f'index-url = "{LAB}"'}).without_pypi) == "uv.toml:1"


def test_what_the_spec_takes_from_conda_stays_there(read):
    spec = read({"env.yml": "dependencies: [labtool]", "pyproject.toml": PROJECT.replace("labtool", "labtool>=2")})
    assert (names(spec), list(map(str, spec.constraints))) == ([], ["labtool>=2"])


@pytest.mark.parametrize(
    ("options", "groups", "expected"),
    [
        ("", [], ["pytest"]),
        ("", ["docs"], ["sphinx", "pytest"]),
        ("", [NO_DEFAULT_GROUPS], []),
        ('default-groups = ["docs"]', [], ["sphinx"]),
        ('default-groups = "all"', [], ["pytest", "sphinx"]),
        ("default-groups = []", [], []),
        ('dev-dependencies = ["ruff"]', [], ["pytest", "ruff"]),
    ],
)
def test_default_groups(read, options, groups, expected):
    text = f'{PROJECT}[dependency-groups]\ndev = ["pytest"]\ndocs = ["sphinx"]\n[tool.uv]\n{options}'
    assert names(read({"pyproject.toml": text}, groups=groups)) == ["labtool", *expected]


def test_a_persons_pin_on_a_gpu_library_holds_and_a_freezes_does_not(read):
    text = "torch==2.4.1\ntriton==2.1.0\nnvidia-nccl-cu12==2.23.4\n"
    assert names(read({"r.txt": text})) == ["triton", "nvidia-nccl-cu12"]
    assert names(read({"r.txt": text + "mpmath==1.3.0"})) == ["mpmath"]


def test_a_selector_on_python_becomes_a_marker(read):
    spec = read({"env.yml": "dependencies:\n- a  # [py<37]\n- pip:\n  - b  # [linux and py>=310]"})
    kept = [
        [applies(item.marker, python, spec.platform) for python in ("3.6", "3.11")] for item in spec.conda + spec.pip
    ]
    assert kept == [[True, False], [False, True]]


@pytest.mark.parametrize(
    ("written", "limit"),
    [('"2024-03-05T00:00:00Z"', date(2024, 3, 4)), ("2024-03-05", date(2024, 3, 5)), ('"1 week"', timedelta(days=7))],
)
def test_exclude_newer(read, written, limit):
    assert read({"pyproject.toml": f"{PROJECT}[tool.uv]\nexclude-newer = {written}"}).exclude_newer.limit == limit


def test_a_requirement_under_a_marker_in_the_extras(read):
    script = SETUP + """setup(install_requires=['a'], extras_require={':python_version<"3.11"': ['tomli']})"""
    assert list(map(str, read({"setup.py": script}).pip)) == ["a", 'tomli ; python_version < "3.11"']


def test_python_requires_in_quotes(read):
    [pin] = read({"setup.cfg": '[options]\nPython-Requires = ">=3.8,<3.10"\ninstall_requires = a'}).python
    assert str(pin) == "python<3.10,>=3.8 (setup.cfg:2)"


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("env.yml", "dependencies: []\nvariables:\n  My_Var: it's $HOME `id` $$", "it's $HOME `id` $$"),
        ("pixi.toml", '[activation.env]\nMy_Var = "${CONDA_PREFIX}/a $(id)"', "/opt/env/a $(id)"),
    ],
)
def test_a_shell_gets_each_variable_as_its_tool_would_set_it(read, name, text, value):
    [script] = activation_files(read({name: text}).variables, "").values()
    said = subprocess.check_output(["/bin/sh"], input=script + b'printf %s "$My_Var"', env={"CONDA_PREFIX": "/opt/env"})
    assert said.decode() == value
