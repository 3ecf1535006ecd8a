import pytest

from torchkiln.spec.loader import load_spec
from torchkiln.spec.model import summarize
from torchkiln.system.errors import InputError
from torchkiln.system.source_folders import copy_sources


@pytest.fixture
def read(tmp_path):
    """Files have no telling names here: the content must say what they are."""

    def load(text, others=None, **options):
        for name, content in {"spec": text, **(others or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
        return load_spec(tmp_path, tmp_path / "spec", **options)

    return load


def listed(items):
    return [str(item) for item in items]


@pytest.mark.parametrize(
    ("text", "pip"),
    [
        ("Scikit_Learn >= 1.2 # why", ["scikit-learn>=1.2"]),
        ("a==1 \\\n  --hash=sha256:00 \\\n  --hash=sha256:11\nb", ["a==1", "b"]),
        ("--pre a", ["a"]),
        ("# platform: osx-arm64\na~=1.5", ["a~=1.5"]),
        ("a>=1.2.*", ["a>=1.2"]),
        ("sklearn==0.0\npkg-resources==0.0.0\npywin32==306", ["scikit-learn"]),
        ("scipy==1.11.2+computecanada\nxformers==0.0.23+cu118", ["scipy==1.11.2+computecanada", "xformers==0.0.23"]),
        ('a; sys_platform == "win32"\nb; python_version < "3.9"', ['b ; python_version < "3.9"']),
        ("git+https://h.example/r.git@v1#egg=Pkg[x]", ["pkg[x] @ git+https://h.example/r.git@v1"]),
        ("https://h.example/a_b-1.0-py3-none-any.whl", ["a-b @ https://h.example/a_b-1.0-py3-none-any.whl"]),
        ("a @ https://h.example/a.zip?raw=1&token=${T}", ["a @ https://h.example/a.zip?raw=1&token=${T}"]),
        ("a @ file:///C:/ci/a_123/work", ["a"]),
        ("Package    Version\n---------- -------\nsix        1.16.0\n", ["six==1.16.0"]),
        ("dependencies:\n- pip: [a]\n- pip\n- pip:\n  - b\n- pip:\n", ["a", "b"]),
        ("# Name  Version  Build  Channel\nsix  1.16.0  pypi_0  pypi\n", ["six==1.16.0"]),
    ],
)
def test_the_pip_side(read, text, pip):
    assert listed(read(text).pip) == pip


@pytest.mark.parametrize(
    ("text", "conda"),
    [
        ("dependencies:\n- NumPy = 1.26\n- scipy >=1.1, <2", ["numpy 1.26.*", "scipy >=1.1,<2"]),
        ("Dependencies:\n- numpy: 1.20", ["numpy 1.20.*"]),
        ("dependencies:\n- a # [win]\n- b # [not osx]\n- sel(osx): c\n- d # [sic]", ["b", "d"]),
        ("dependencies:\n- vc=14.2=h21ff451_1\n- libgcc=7=h1_0\n- six=1.16.0=pyhd3eb1b0_1", ["six ==1.16.0"]),
        ("dependencies: [libsndfile, cuda-nvcc, cuda-python]", ["libsndfile", "cuda-python"]),
        (
            "dependencies: [a=1=h_0, b=1=h_0, libc=1=h_0, libpng, libvips=8=h_0]",
            ["a ==1", "b ==1", "libpng", "libvips ==8"],
        ),
        ("numpy=1.26\nscipy\n", ["numpy 1.26.*", "scipy"]),
        ("@EXPLICIT\nhttps://h.example/conda-forge/noarch/six-1.16.0-pyh6_0.tar.bz2#00\n", ["six ==1.16.0"]),
    ],
)
def test_the_conda_side(read, text, conda):
    assert listed(read(text).conda) == conda


@pytest.mark.parametrize("written", ["python=3.10", "python==3.10", "python 3.10", "python: 3.10", "'python=3.10.*'"])
def test_python_3_10_is_not_3_1(read, written):
    assert read(f"dependencies:\n  - {written}\n").python[0].ranges == ("==3.10.*",)


def test_channels(read):
    mirror = "https://mirror.example/anaconda"
    names = f"[nvidia/label/cuda-12.1.0, {mirror}/pkgs/main/, Bioconda, {mirror}/cloud/conda-forge, {mirror}/lab]"
    spec = read(f"channels: {names}\ndependencies: []")
    assert [address.url for address in spec.addresses] == ["bioconda", "conda-forge", f"{mirror}/lab"]


def test_a_conda_lock_is_read_as_exact_pins(read):
    entry = "- {{name: {}, version: '{}', manager: {}, platform: {}, url: 'https://h.example/pytorch/x/{}'}}\n".format
    spec = read(
        "version: 1\npackage:\n"
        + entry("pytorch", "2.1.0", "conda", "linux-64", "pytorch-2.1.0-py3.10_cuda11.8_0.tar.bz2")
        + entry("numpy", "1.20", "conda", "linux-64", "numpy-1.20-py310_0.conda")
        + entry("numpy", "1.21", "conda", "osx-64", "numpy-1.21-py310_0.conda")
        + entry("einops", "0.7.0", "pip", "linux-64", "einops-0.7.0-py3-none-any.whl")
    )
    assert (listed(spec.conda), listed(spec.pip)) == (["numpy ==1.20"], ["einops==0.7.0"])
    assert (listed(spec.torch), spec.hints[0].variant) == (["torch==2.1.0 (spec:3)"], "cu118")


PYPROJECT = """
[project]
name = "mine"
dependencies = ["a", "g"]
[project.optional-dependencies]
Plots = ["b"]
all = ["mine[plots]", "c"]
[dependency-groups]
test = ["d"]
dev = [{include-group = "test"}, {include-group = "dev"}, "e"]
[tool.uv.sources]
g = { git = "https://h.example/g", tag = "v1" }
"""


def test_extras_and_groups(read):
    assert listed(read(PYPROJECT, alone=True).pip) == ["a", "g @ git+https://h.example/g@v1"]
    assert sorted(item.name for item in read(PYPROJECT, extras=["all"], groups=["dev"]).pip) == list("abcdeg")
    with pytest.raises(InputError, match="has no extra 'plot'"):
        read(PYPROJECT, extras=["plot"])


def test_poetry(read):
    spec = read(
        '[tool.poetry.dependencies]\npython = "^3.10"\ntorch = {version = "~2.1", source = "gpu"}\n'
        'a = "^0.3.1"\nb = {version = "*", optional = true}\n'
        '[[tool.poetry.source]]\nname = "gpu"\nurl = "https://h.example/cu118"\npriority = "explicit"\n'
    )
    assert listed(spec.python + spec.torch + spec.pip) == [
        "python<4,>=3.10 (spec:2)",
        "torch<2.2,>=2.1 (spec:3)",
        "a<0.4,>=0.3.1",
    ]
    assert not spec.of_kind("index")


def test_a_project_that_keeps_its_dependencies_elsewhere(read):
    dynamic = '[project]\nname="x"\ndynamic=["dependencies"]\n[tool.setuptools.dynamic]\ndependencies={file=["r.txt"]}'
    assert listed(read(dynamic, {"r.txt": "a\n-e .\n", "setup.py": "setup()"}).pip) == ["a"]
    script = "import os\nos.abort()\nNEEDS = ['b>1']\nsetup(install_requires=NEEDS, extras_require={'x': ['c']})"
    assert listed(read("-e .[x]", {"setup.py": script}).pip) == ["b>1", "c"]


@pytest.mark.parametrize(
    ("script", "pip", "whole"),
    [
        ("A = ['a']\nT = ['t']\nsetup(install_requires=A + ['b'], extras_require={'X': T, 'y': f()})", "abt", True),
        ("setup(install_requires=parse('needs/all.txt'), extras_require={'x': []})", "cd", True),
        ("A = ['a']\nA.append(f())\nsetup(install_requires=A, extras_require={'x': []})", "a", False),
        ("A = ['a']\nA += ['b']\nsetup(install_requires=A, extras_require={'x': []})", "ab", False),
        ("setup(install_requires=['a'], extras_require=computed())", "a", False),
    ],
)
def test_a_setup_script_is_followed_or_said_to_be_partly_read(read, script, pip, whole):
    files = {"setup.py": script, "needs/all.txt": "c\n-r more.txt", "needs/more.txt": "d"}
    spec = read("-e .[x]", files)
    assert (listed(spec.pip), "only part of" not in str(spec.notes)) == (list(pip), whole)


@pytest.mark.parametrize(
    "pyproject",
    [
        '[project]\ndynamic = ["version", "dependencies"]\n[tool.setuptools.dynamic]\nversion = {attr = "x.v"}',
        '[dependency-groups]\ndev = ["b"]',
    ],
)
def test_a_pyproject_that_leaves_the_dependencies_to_setup(read, pyproject):
    files = {"pyproject.toml": pyproject, "setup.py": "setup(install_requires=['a'])"}
    assert listed(read(pyproject, files, alone=True).pip) == listed(read("-e .", files).pip) == ["a"]


def test_uvs_and_poetrys_additions(read):
    spec = read(
        '[project]\ndependencies = ["torch", "lib"]\n[project.optional-dependencies]\ncpu = []\ngpu = []\n'
        '[tool.poetry.dependencies]\nlib = {git = "https://h.example/lib"}\n'
        '[tool.uv]\noverride-dependencies = ["torch==2.4.1"]\nexclude-newer = "2024-01-01"\n'
        'sources.torch = [{index = "c", extra = "cpu"}, {index = "g", extra = "gpu"}]\n'
        'index = [{name = "c", url = "https://h.example/cpu", explicit = true},'
        ' {name = "g", url = "https://h.example/cu124", explicit = true}]',
        extras=["gpu"],
    )
    assert listed(spec.pip) == ["lib @ git+https://h.example/lib"]
    assert ([hint.variant for hint in spec.hints], spec.torch[-1].ranges) == (["cu124"], ("==2.4.1",))
    assert str(spec.exclude_newer.limit) == "2024-01-01"


def test_a_path_in_an_include_may_start_at_the_project(read):
    files = {"needs/dev.txt": "-e .\n-e ops", "setup.py": "setup(install_requires=['a'])"}
    spec = read("-r needs/dev.txt", files | {"ops/setup.py": "setup(ext_modules=[CUDAExtension()])"})
    assert listed(spec.pip) == ["a", "./ops"]


def test_a_folder_to_build_is_part_of_the_digest(read):
    before = read("./vendor/ops", {"vendor/ops/setup.py": "1"})
    assert listed(before.pip) == ["./vendor/ops"]
    assert read("./vendor/ops", {"vendor/ops/build/lib.o": ""}).digest == before.digest
    assert read("./vendor/ops[train]").digest != before.digest
    assert read("./vendor/ops", {"vendor/ops/setup.py": "2"}).digest != before.digest


@pytest.mark.parametrize(
    "path", ["ops/build/__init__.py", "ops/build/table.csv", "build/version.py", "ops/.grid_cache/a"]
)
def test_a_source_file_counts_whatever_its_folder_is_called(read, tmp_path, path):
    before = read("./vendor", {"vendor/setup.py": "", f"vendor/{path}": "1", "vendor/__pycache__/a.pyc": ""})
    assert read("./vendor", {f"vendor/{path}": "2"}).digest != before.digest
    copy = copy_sources(tmp_path / "vendor", tmp_path / "copy")
    assert {str(file.relative_to(copy)) for file in copy.rglob("*") if file.is_file()} == {"setup.py", path}


def test_a_linked_folder_of_sources_counts_too(read, tmp_path):
    read("./vendor", {"vendor/setup.py": "", "common/a.py": "1"})
    (tmp_path / "vendor/common").symlink_to("../common")
    (tmp_path / "common/circle").symlink_to("../vendor")
    assert read("./vendor").digest != read("./vendor", {"common/a.py": "2"}).digest


@pytest.mark.parametrize(
    ("selector", "kept"),
    [
        *(
            (each, False)
            for each in ("win32", "osx-arm64", "win and x86_64", "not (linux or osx)", "linux and aarch64")
        ),
        *((each, True) for each in ("linux-64", "not win", "unix and (x86_64 or arm64)")),
    ],
)
def test_selectors_hold_in_every_list(read, selector, kept):
    lines = ["channels:", "- lab #S", "dependencies:", "- a #S", f"- sel({selector}): b", "- pip:", "  - c #S"]
    spec = read("\n".join(lines).replace("#S", f"# [{selector}]"))
    found = [spec.addresses[0].url, *listed(spec.conda), *listed(spec.pip)]
    assert found == (["lab", "a", "b", "c"] if kept else ["conda-forge"])
    assert ("dropped lab, a, b, c (spec:2,4,5,7): for another platform" in summarize(spec.notes)) != kept


def test_notes_are_grouped_by_reason(read):
    notes = summarize(read("torch\n" + "".join(f"nvidia-cublas-cu{n}\n" for n in range(30))).notes)
    assert len(notes) == 1
    assert "and 18 more (spec:2-31)" in notes[0]


@pytest.mark.parametrize(
    ("text", "others", "cause"),
    [
        ("a==1\nb=2", {}, r"'b=2' is not a pip requirement \(spec:2\)"),
        ("a\n--frobnicate", {}, r"unknown pip option --frobnicate \(spec:2\)"),
        ("dependencies:\n  - a\n - b", {}, r"broken YAML: .* \(spec:3\)"),
        ("dependencies:\n  - a\n\t- b", {}, r"broken YAML: .* \(spec:3\)"),
        ("name: x\ndependancies: [a]", {}, r"unknown key 'dependancies' \(spec:2\)"),
        ("dependencies:\n  - ray[tune]", {}, r"not a conda package \(spec:2\)"),
        ("dependencies: numpy", {}, r"expected a list here \(spec:1\)"),
        ("[project]\nname = x", {}, r"broken TOML: .* \(spec:2\)"),
        ('[project]\ndependencies = "a"', {}, "wrong shape"),
        ("torch @ git+https://h.example/pytorch", {}, r"the flavor supplies it \(spec:1\)"),
        ("\n", {}, "spec is empty"),
        ("```yaml\ndependencies: []\n```", {}, r"Markdown fence .* \(spec:1\)"),
        ("[workspace]\n[dependencies]\nnumpy = 1", {}, "wrong shape"),
        ("[[source]]\n[packages]\nnumpy = '*'", {}, "wrong shape"),
        ("./gone", {}, r"\./gone does not exist \(spec:1\)"),
        ("-r b", {"b": "-c spec"}, r"cycle: spec -> b -> spec \(b:1\)"),
        ("-r 0", {str(n): f"-r {n + 1}" for n in range(30)}, "too many includes"),
        ("-r 0", {str(n): f"-r {n + 1}\n" * 9 for n in range(9)} | {"9": ""}, "too many includes"),
        ("a: &a [x]\ndependencies: [" + "*a," * 200 + "]", {}, "over the YAML limits"),
        ("dependencies: " + "[" * 30 + "]" * 30, {}, "over the YAML limits"),
        ("#" * (5 << 20), {}, "over the limit of 4 MiB"),
        ("a\n" * 30_000, {}, "over the limit of 20000 entries"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_bad_input(read, text, others, cause):
    with pytest.raises(InputError, match=cause) as caught:
        read(text, others)
    assert caught.value.hint
