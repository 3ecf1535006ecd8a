"""What is read of the user's own package."""

from dataclasses import replace

import pytest

from torchkiln.spec.readers.package_metadata import own_packages, require_known_versions
from torchkiln.system.errors import InputError

SETUP = "from setuptools import setup\nimport os; os.abort()\n"


@pytest.fixture
def described(project):
    def describe(files):
        for name, text in files.items():
            (project.root / name).parent.mkdir(parents=True, exist_ok=True)
            (project.root / name).write_text(text)
        return list(own_packages(project, None))

    return describe


@pytest.mark.parametrize(
    "files",
    [
        {
            "pyproject.toml": "[project]\nname='mine'\ndynamic=['version']\nscripts={go='mine.cli:main'}\n"
            "[tool.setuptools]\npackages.find.where=['lib']\ndynamic.version.attr='mine.about.VERSION'",
            "lib/mine/about.py": "VERSION = '1.2'",
        },
        {
            "pyproject.toml": "[project]\nname='mine'\ndynamic=['version']\nscripts={go='mine.cli:main'}\n"
            "[tool.hatch]\nversion.path='v.py'\nbuild.targets.wheel.packages=['lib/mine']",
            "v.py": '__version__: str = "1.2"',
        },
        {
            "pyproject.toml": "[tool.poetry]\nname='mine'\nversion='1.2'\nscripts={go='mine.cli:main'}\n"
            "packages=[{include='mine', from='lib'}]"
        },
        {
            "setup.py": SETUP + "setup(name='mine', version=read(), package_dir={'': 'lib'},"
            " entry_points=dict(console_scripts=['go = mine.cli:main']))",
            "lib/mine/__init__.py": "__version__ = '1.2'",
        },
        {
            "setup.py": SETUP + "setup(name='mine', version='1.2', package_dir={'mine': 'lib/mine'},"
            " entry_points='[console_scripts]\\ngo=mine.cli:main')"
        },
        {
            "setup.cfg": "[metadata]\nname = mine\nversion = file: V\n[options]\npackage_dir =\n  =lib\n"
            "[options.entry_points]\nconsole_scripts =\n  go = mine.cli:main",
            "V": "1.2\n",
        },
    ],
)
def test_each_way_of_declaring_it(described, files):
    [package] = described(files)
    assert (package.name, package.version, package.folders) == ("mine", "1.2", ("lib",))
    assert package.entry_points == {"console_scripts": {"go": "mine.cli:main"}}


@pytest.mark.parametrize("text", ["[tool.ruff]", "[project]\nname='a'\n[tool.uv]\npackage=false"])
def test_a_file_that_gives_no_package(described, text):
    assert described({"pyproject.toml": text}) == []


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("[", "broken TOML"),
        ("name=5", "wrong shape"),
        ("name='a'\nscripts={'../x'='a:b'}", r"entry point \.\./x .*pyproject.toml:3"),
        ("name='a'\nscripts={bad='a:b; import os'}", "entry point bad"),
    ],
)
def test_a_package_that_cannot_be_installed_is_refused(described, rest, cause):
    with pytest.raises(InputError, match=cause):
        described({"pyproject.toml": f"[project]\n{rest}"})


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": "[project]\nname='a'\ndynamic=['version']"},
        {"setup.py": SETUP + "setup(name='a', version=compute())"},
        {"setup.cfg": "[metadata]\nname = a\nversion = attr: a.V"},
    ],
)
def test_a_computed_version_is_asked_for(described, project, files):
    described(files)
    with pytest.raises(InputError, match=rf"version of a is computed.*{next(iter(files))}:3"):
        require_known_versions(project, None)
    told = replace(project, settings=replace(project.settings, project_version="2.5"))
    require_known_versions(told, None)
    assert next(own_packages(told, None)).version == "2.5"


@pytest.mark.parametrize(
    ("argument", "file", "version"),
    [
        ("version=find('lib', 'about.py')", "lib/about.py", "1.2"),
        ("version=v", "other_name/version.py", "1.2"),
        ("py_modules=[]", "notes.txt", "0"),
    ],
)
def test_a_version_that_can_be_found_is_not_asked_for(described, project, argument, file, version):
    files = {"setup.py": f"{SETUP}setup(name='a', {argument})", "other_name/__init__.py": ""}
    assert described(files | {file: "__version__ = '1.2'"})[0].version == version
    require_known_versions(project, None)
